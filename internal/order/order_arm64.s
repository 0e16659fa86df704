#include "textflag.h"

TEXT ·Fence(SB), NOSPLIT, $0-0
	DMB $0xb // ISH
	RET

TEXT ·LoadFence(SB), NOSPLIT, $0-0
	DMB $0x9 // ISHLD
	RET

// YIELD does nothing on cores without hardware threads; ISB waits a little.
TEXT ·Pause(SB), NOSPLIT, $0-0
	ISB $0xf
	RET

TEXT ·PrefetchWrite(SB), NOSPLIT, $0-8
	MOVD p+0(FP), R0
	PRFM (R0), PSTL1KEEP
	RET

TEXT ·PrefetchLines(SB), NOSPLIT, $0-25
	MOVD  b_base+0(FP), R0
	MOVD  b_len+8(FP), R1
	MOVBU write+24(FP), R2
	CBNZ  R2, own

share:
	PRFM (R0), PLDL1KEEP
	ADD  $64, R0
	SUBS $64, R1
	BGT  share
	RET

own:
	PRFM (R0), PSTL1KEEP
	ADD  $64, R0
	SUBS $64, R1
	BGT  own
	RET
