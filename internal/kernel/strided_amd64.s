#include "textflag.h"

// ROWS copies blocks of at least one vector. The last move of each may overlap the one before it.
#define ROWS(V, width) \
	SUBQ    $width, BX    \
	JZ      single        \
row:                          \
	XORQ    AX, AX        \
inner:                        \
	VMOVUPS (SI)(AX*1), V \
	VMOVUPS V, (DI)(AX*1) \
	ADDQ    $width, AX    \
	CMPQ    AX, BX        \
	JLT     inner         \
	VMOVUPS (SI)(BX*1), V \
	VMOVUPS V, (DI)(BX*1) \
	ADDQ    R8, DI        \
	ADDQ    R9, SI        \
	DECQ    CX            \
	JNZ     row           \
	JMP     done          \
single:                       \
	VMOVUPS (SI), V       \
	VMOVUPS V, (DI)       \
	ADDQ    R8, DI        \
	ADDQ    R9, SI        \
	DECQ    CX            \
	JNZ     single        \
done:                         \
	VZEROUPPER

// func rowsAVX512(dst, src unsafe.Pointer, block, count, dstStride, srcStride int)
TEXT ·rowsAVX512(SB), NOSPLIT, $0-48
	MOVQ dst+0(FP), DI
	MOVQ src+8(FP), SI
	MOVQ block+16(FP), BX
	MOVQ count+24(FP), CX
	MOVQ dstStride+32(FP), R8
	MOVQ srcStride+40(FP), R9
	ROWS(Z0, 64)
	RET

// func rowsAVX2(dst, src unsafe.Pointer, block, count, dstStride, srcStride int)
TEXT ·rowsAVX2(SB), NOSPLIT, $0-48
	MOVQ dst+0(FP), DI
	MOVQ src+8(FP), SI
	MOVQ block+16(FP), BX
	MOVQ count+24(FP), CX
	MOVQ dstStride+32(FP), R8
	MOVQ srcStride+40(FP), R9
	ROWS(Y0, 32)
	RET
