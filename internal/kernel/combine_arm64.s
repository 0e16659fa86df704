#include "go_asm.h"
#include "textflag.h"

// Go's assembler lacks most vector arithmetic, so these are the instructions' encodings
// for 128-bit registers. An integer one takes its lanes' size, and a floating one DOUBLE.
#define xADD 0x4e208400
#define xMUL 0x4e209c00
#define xSMIN 0x4e206c00
#define xUMIN 0x6e206c00
#define xSMAX 0x4e206400
#define xUMAX 0x6e206400
#define xAND 0x4e201c00
#define xORR 0x4ea01c00
#define xEOR 0x6e201c00
#define xFADD 0x4e20d400
#define xFMUL 0x6e20dc00
#define xFMIN 0x4ea0f400
#define xFMAX 0x4e20f400
#define LANES16 (1<<22)
#define LANES32 (2<<22)
#define LANES64 (3<<22)
#define DOUBLE (1<<22)

// OP sets register d to n op m.
#define OP(op, d, n, m) WORD $((op) | (m)<<16 | (n)<<5 | (d))

// Each step works on V0 to V3, from a, and V4 to V7, from b. V16 and V17 hold the factors.
#define FOUR(op, d, n, m, step) OP(op, d, n, m); OP(op, d+1, n+1, m+step); OP(op, d+2, n+2, m+2*step); OP(op, d+3, n+3, m+3*step)
#define ONE(op) FOUR(op, 0, 0, 4, 1)
#define SCALED(mul, add) FOUR(mul, 4, 4, 16, 0); ONE(add)
#define COMPLEX(swap, mul, add) swap(V4, V20); swap(V5, V21); swap(V6, V22); swap(V7, V23); FOUR(mul, 4, 4, 16, 0); FOUR(mul, 20, 20, 17, 0); FOUR(add, 4, 4, 20, 1); ONE(add)
#define SWAP32(from, to) VREV64 from.S4, to.S4
#define SWAP64(from, to) VEXT $8, from.B16, from.B16, to.B16

#define CASE(op, type, loop, skip, body) \
	CMP    $(op*16+type), R0                        \
	BNE    skip                                     \
loop:                                                   \
	VLD1.P 64(R2), [V0.B16, V1.B16, V2.B16, V3.B16] \
	VLD1.P 64(R3), [V4.B16, V5.B16, V6.B16, V7.B16] \
	body                                            \
	VST1.P [V0.B16, V1.B16, V2.B16, V3.B16], 64(R1) \
	SUB    $64, R4                                  \
	CBNZ   R4, loop                                 \
	ADD    R8, R1                                   \
	ADD    R8, R2                                   \
	ADD    R9, R3                                   \
	MOVD   R6, R4                                   \
	SUB    $1, R7                                   \
	CBNZ   R7, loop                                 \
	B      done                                     \
skip:

// func combineNEON(kernel int, dst, a, b *byte, rows *Rows, factors *[2][16]byte) bool
TEXT ·combineNEON(SB), NOSPLIT, $0-49
	MOVD kernel+0(FP), R0
	MOVD dst+8(FP), R1
	MOVD a+16(FP), R2
	MOVD b+24(FP), R3
	MOVD rows+32(FP), R10
	MOVD Rows_Block(R10), R6
	MOVD Rows_Count(R10), R7
	MOVD Rows_DstStride(R10), R8
	MOVD Rows_SrcStride(R10), R9
	SUB  R6, R8                  // from the end of a block to the next
	SUB  R6, R9
	MOVD R6, R4
	MOVD factors+40(FP), R5
	VLD1 (R5), [V16.B16, V17.B16]
	CASE(const_Sum, const_Float64, sumF64, sumF64End, ONE(xFADD|DOUBLE))
	CASE(const_Sum, const_Float32, sumF32, sumF32End, ONE(xFADD))
	CASE(const_Sum, const_Int64, sum64, sum64End, ONE(xADD|LANES64))
	CASE(const_Sum, const_Int32, sum32, sum32End, ONE(xADD|LANES32))
	CASE(const_Sum, const_Int16, sum16, sum16End, ONE(xADD|LANES16))
	CASE(const_Sum, const_Int8, sum8, sum8End, ONE(xADD))
	CASE(const_ScaledSum, const_Float64, scaleF64, scaleF64End, SCALED(xFMUL|DOUBLE, xFADD|DOUBLE))
	CASE(const_ScaledSum, const_Float32, scaleF32, scaleF32End, SCALED(xFMUL, xFADD))
	CASE(const_ScaledSum, const_Int32, scale32, scale32End, SCALED(xMUL|LANES32, xADD|LANES32))
	CASE(const_ScaledSum, const_Complex128, scaleC128, scaleC128End, COMPLEX(SWAP64, xFMUL|DOUBLE, xFADD|DOUBLE))
	CASE(const_ScaledSum, const_Complex64, scaleC64, scaleC64End, COMPLEX(SWAP32, xFMUL, xFADD))
	CASE(const_Product, const_Float64, mulF64, mulF64End, ONE(xFMUL|DOUBLE))
	CASE(const_Product, const_Float32, mulF32, mulF32End, ONE(xFMUL))
	CASE(const_Product, const_Int32, mul32, mul32End, ONE(xMUL|LANES32))
	CASE(const_Product, const_Int16, mul16, mul16End, ONE(xMUL|LANES16))
	CASE(const_Min, const_Float64, minF64, minF64End, ONE(xFMIN|DOUBLE))
	CASE(const_Min, const_Float32, minF32, minF32End, ONE(xFMIN))
	CASE(const_Min, const_Int32, min32, min32End, ONE(xSMIN|LANES32))
	CASE(const_Min, const_Int16, min16, min16End, ONE(xSMIN|LANES16))
	CASE(const_Min, const_Int8, min8, min8End, ONE(xSMIN))
	CASE(const_Min, const_Uint32, minU32, minU32End, ONE(xUMIN|LANES32))
	CASE(const_Min, const_Uint16, minU16, minU16End, ONE(xUMIN|LANES16))
	CASE(const_Min, const_Uint8, minU8, minU8End, ONE(xUMIN))
	CASE(const_Max, const_Float64, maxF64, maxF64End, ONE(xFMAX|DOUBLE))
	CASE(const_Max, const_Float32, maxF32, maxF32End, ONE(xFMAX))
	CASE(const_Max, const_Int32, max32, max32End, ONE(xSMAX|LANES32))
	CASE(const_Max, const_Int16, max16, max16End, ONE(xSMAX|LANES16))
	CASE(const_Max, const_Int8, max8, max8End, ONE(xSMAX))
	CASE(const_Max, const_Uint32, maxU32, maxU32End, ONE(xUMAX|LANES32))
	CASE(const_Max, const_Uint16, maxU16, maxU16End, ONE(xUMAX|LANES16))
	CASE(const_Max, const_Uint8, maxU8, maxU8End, ONE(xUMAX))
	CASE(const_And, const_Int8, and, andEnd, ONE(xAND))
	CASE(const_Or, const_Int8, or, orEnd, ONE(xORR))
	CASE(const_Xor, const_Int8, xor, xorEnd, ONE(xEOR))

done:
	CMP  $0, R7
	CSET EQ, R0
	MOVB R0, ret+48(FP)
	RET
