#include "go_asm.h"
#include "textflag.h"

DATA signs<>+0(SB)/8, $0x8000000000000000
DATA signs<>+8(SB)/8, $0x8000000080000000
GLOBL signs<>(SB), RODATA|NOPTR, $16

// CASE is the loop of one kernel, whose body leaves its result in A. The pointers
// are past the ends of their blocks, CX counts up to zero, and R8 counts the blocks down.
#define CASE(op, type, loop, skip, body) \
	CMPQ    AX, $(op*16+type) \
	JNE     skip              \
	PCALIGN $32               \
loop:                             \
	VMOVUPS (SI)(CX*1), A     \
	VMOVUPS (DX)(CX*1), B     \
	body                      \
	VMOVUPS A, (DI)(CX*1)     \
	ADDQ    $WIDTH, CX        \
	JNZ     loop              \
	ADDQ    R10, DI           \
	ADDQ    R10, SI           \
	ADDQ    R11, DX           \
	MOVQ    R9, CX            \
	DECQ    R8                \
	JNZ     loop              \
	JMP     done              \
skip:

#define ONE(op) op B, A, A
#define SCALED(mul, add) mul FACTOR, B, B; add B, A, A
#define COMPLEX(swap, lanes, mul, add) swap $lanes, B, T; mul FACTOR, B, B; mul CROSS, T, T; add T, B, B; add B, A, A

// The instruction returns its second operand for a NaN or for two zeros. Both orders
// together give Go's result, and the maximum is the negated minimum of the negations.
#define LEAST(op) op B, A, T; op A, B, A; VORPS T, A, A
#define GREATEST(op, sign) VXORPS sign, A, A; VXORPS sign, B, B; LEAST(op); VXORPS sign, A, A

#define BEGIN(broadcast) \
	MOVQ         Rows_Count(R9), R8    \
	MOVQ         Rows_DstStride(R9), R10 \
	MOVQ         Rows_SrcStride(R9), R11 \
	MOVQ         Rows_Block(R9), CX    \
	ADDQ         CX, DI                \
	ADDQ         CX, SI                \
	ADDQ         CX, DX                \
	NEGQ         CX                    \
	MOVQ         CX, R9                \
	broadcast    (BX), FACTOR          \
	broadcast    16(BX), CROSS         \
	VBROADCASTSD signs<>+0(SB), SIGN64 \
	VBROADCASTSD signs<>+8(SB), SIGN32

#define WIDTH 32
#define A Y0
#define B Y1
#define T Y2
#define FACTOR Y3
#define CROSS Y4
#define SIGN64 Y5
#define SIGN32 Y6

// func combineAVX2(kernel int, dst, a, b *byte, rows *Rows, factors *[2][16]byte) bool
TEXT ·combineAVX2(SB), NOSPLIT, $0-49
	MOVQ kernel+0(FP), AX
	MOVQ dst+8(FP), DI
	MOVQ a+16(FP), SI
	MOVQ b+24(FP), DX
	MOVQ rows+32(FP), R9
	MOVQ factors+40(FP), BX
	BEGIN(VBROADCASTF128)
#include "combine_amd64.h"

done:
	TESTQ R8, R8
	SETEQ ret+48(FP)
	VZEROUPPER
	RET

#undef WIDTH
#undef A
#undef B
#undef T
#undef FACTOR
#undef CROSS
#undef SIGN64
#undef SIGN32

#define WIDTH 64
#define A Z0
#define B Z1
#define T Z2
#define FACTOR Z3
#define CROSS Z4
#define SIGN64 Z5
#define SIGN32 Z6

// func combineAVX512(kernel int, dst, a, b *byte, rows *Rows, factors *[2][16]byte) bool
TEXT ·combineAVX512(SB), NOSPLIT, $0-49
	MOVQ kernel+0(FP), AX
	MOVQ dst+8(FP), DI
	MOVQ a+16(FP), SI
	MOVQ b+24(FP), DX
	MOVQ rows+32(FP), R9
	MOVQ factors+40(FP), BX
	BEGIN(VBROADCASTF32X4)
#include "combine_amd64.h"
	CASE(const_ScaledSum, const_Int64, scale64, scale64End, SCALED(VPMULLQ, VPADDQ))
	CASE(const_Product, const_Int64, mul64, mul64End, ONE(VPMULLQ))
	CASE(const_Min, const_Int64, min64, min64End, ONE(VPMINSQ))
	CASE(const_Min, const_Uint64, minU64, minU64End, ONE(VPMINUQ))
	CASE(const_Max, const_Int64, max64, max64End, ONE(VPMAXSQ))
	CASE(const_Max, const_Uint64, maxU64, maxU64End, ONE(VPMAXUQ))

done:
	TESTQ R8, R8
	SETEQ ret+48(FP)
	VZEROUPPER
	RET
