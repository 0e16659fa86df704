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

DATA iota<>+0(SB)/8, $0x0706050403020100
DATA iota<>+8(SB)/8, $0x0f0e0d0c0b0a0908
DATA iota<>+16(SB)/8, $0x1716151413121110
DATA iota<>+24(SB)/8, $0x1f1e1d1c1b1a1918
DATA iota<>+32(SB)/8, $0x2726252423222120
DATA iota<>+40(SB)/8, $0x2f2e2d2c2b2a2928
DATA iota<>+48(SB)/8, $0x3736353433323130
DATA iota<>+56(SB)/8, $0x3f3e3d3c3b3a3938
GLOBL iota<>(SB), RODATA|NOPTR, $64

// Bytes outside the masks are neither read nor written.

// func shuffleAVX512(dst, src unsafe.Pointer, dstMask, srcMask uint64, steps, dstStep, srcStep int)
TEXT ·shuffleAVX512(SB), NOSPLIT, $0-56
	MOVQ          dst+0(FP), DI
	MOVQ          src+8(FP), SI
	MOVQ          dstMask+16(FP), AX
	MOVQ          srcMask+24(FP), BX
	MOVQ          steps+32(FP), CX
	MOVQ          dstStep+40(FP), R8
	MOVQ          srcStep+48(FP), R9
	KMOVQ         AX, K1
	KMOVQ         BX, K2
	VMOVDQU8      iota<>(SB), Z1
	VPCOMPRESSB.Z Z1, K2, Z2
	VPEXPANDB.Z   Z2, K1, Z1         // for each byte of the destination, that of the source
	PCALIGN       $32

loop:
	VMOVDQU8.Z (SI), K2, Z0
	VPERMB     Z0, Z1, Z0
	VMOVDQU8   Z0, K1, (DI)
	ADDQ       R8, DI
	ADDQ       R9, SI
	DECQ       CX
	JNZ        loop
	VZEROUPPER
	RET
