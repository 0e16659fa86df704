#include "textflag.h"

// The last move of each block may overlap the one before it.

// func rowsNEON(dst, src unsafe.Pointer, block, count, dstStride, srcStride int)
TEXT ·rowsNEON(SB), NOSPLIT, $0-48
	MOVD dst+0(FP), R0
	MOVD src+8(FP), R1
	MOVD block+16(FP), R2
	MOVD count+24(FP), R3
	MOVD dstStride+32(FP), R4
	MOVD srcStride+40(FP), R5
	SUB  $32, R2

row:
	MOVD R0, R6
	MOVD R1, R7
	ADD  R2, R0, R8
	ADD  R2, R1, R9

inner:
	VLD1.P 32(R7), [V0.B16, V1.B16]
	VST1.P [V0.B16, V1.B16], 32(R6)
	CMP    R8, R6
	BLO    inner
	VLD1   (R9), [V0.B16, V1.B16]
	VST1   [V0.B16, V1.B16], (R8)
	ADD    R4, R0
	ADD    R5, R1
	SUB    $1, R3
	CBNZ   R3, row
	RET
