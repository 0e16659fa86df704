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
