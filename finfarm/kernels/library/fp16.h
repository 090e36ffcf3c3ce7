// The common part of cuda_fp16.h and cuda_bf16.h, and of HIP's versions.
//
// Arithmetic on one half is done in fp32 and rounded when it is stored. A half2 uses the chip's packed instructions.

#ifndef __CUDA_ARCH__
#include "library/vectors.h"
#endif

// types: __half __nv_bfloat16 nv_bfloat16 __hip_bfloat16 hip_bfloat16 half2 __half2
using __half = half;
using __nv_bfloat16 = bfloat16;
using nv_bfloat16 = bfloat16;
using __hip_bfloat16 = bfloat16;
using hip_bfloat16 = bfloat16;
struct alignas(4) half2 { half x, y; };
using __half2 = half2;

#define FUNCTION template <int = 0> DEVICE

// functions: __float2half __float2half_rn __half2float __float2bfloat16 __float2bfloat16_rn __bfloat162float
FUNCTION half __float2half(float x) { return x; }
FUNCTION half __float2half_rn(float x) { return x; }
FUNCTION float __half2float(half x) { return x; }
FUNCTION bfloat16 __float2bfloat16(float x) { return x; }
FUNCTION bfloat16 __float2bfloat16_rn(float x) { return x; }
FUNCTION float __bfloat162float(bfloat16 x) { return x; }

// functions: make_half2 __halves2half2 __half2half2 __floats2half2_rn __float2half2_rn __float22half2_rn
// functions: __half22float2 __low2float __high2float __low2half __high2half
FUNCTION half2 make_half2(half x, half y) { return {x, y}; }
FUNCTION half2 __halves2half2(half x, half y) { return {x, y}; }
FUNCTION half2 __half2half2(half x) { return {x, x}; }
FUNCTION half2 __floats2half2_rn(float x, float y) { return bit_cast<half2>(pack_pair(half(), x, y)); }
FUNCTION half2 __float2half2_rn(float x) { return __floats2half2_rn(x, x); }
FUNCTION half2 __float22half2_rn(float2 pair) { return __floats2half2_rn(pair.x, pair.y); }
FUNCTION float2 __half22float2(half2 pair) { return {pair.x, pair.y}; }
FUNCTION float __low2float(half2 pair) { return pair.x; }
FUNCTION float __high2float(half2 pair) { return pair.y; }
FUNCTION half __low2half(half2 pair) { return pair.x; }
FUNCTION half __high2half(half2 pair) { return pair.y; }

#ifdef __CUDA_ARCH__
#define PACKED(symbol, instruction, a, b)                                                        \
    u32 word;                                                                                    \
    asm(instruction ".f16x2 %0, %1, %2;" : "=r"(word) : "r"(bit_cast<u32>(a)), "r"(bit_cast<u32>(b))); \
    return bit_cast<half2>(word)
#else
using finfarm_halves = _Float16 __attribute__((ext_vector_type(2)));
#define PACKED(symbol, instruction, a, b) \
    return bit_cast<half2>(bit_cast<finfarm_halves>(a) symbol bit_cast<finfarm_halves>(b))
#endif

// functions: __hadd __hsub __hmul __hdiv __hfma __hadd2 __hsub2 __hmul2 __hfma2
#define ARITHMETIC(name, symbol, instruction)                                                  \
    FUNCTION half name(half a, half b) { return a symbol b; }                                  \
    FUNCTION half2 name##2(half2 a, half2 b) { PACKED(symbol, instruction, a, b); }            \
    FUNCTION half2 operator symbol(half2 a, half2 b) { return name##2(a, b); }                 \
    FUNCTION half2& operator symbol##=(half2& a, half2 b) { return a = a symbol b; }           \
    FUNCTION half& operator symbol##=(half& a, float b) { return a = a symbol b; }             \
    FUNCTION bfloat16& operator symbol##=(bfloat16& a, float b) { return a = a symbol b; }
ARITHMETIC(__hadd, +, "add")
ARITHMETIC(__hsub, -, "sub")
ARITHMETIC(__hmul, *, "mul")
FUNCTION half __hdiv(half a, half b) { return a / b; }
FUNCTION half& operator/=(half& a, float b) { return a = a / b; }
FUNCTION bfloat16& operator/=(bfloat16& a, float b) { return a = a / b; }
FUNCTION half __hfma(half a, half b, half c) { return a * b + c; }

FUNCTION half2 __hfma2(half2 a, half2 b, half2 c) {
#ifdef __CUDA_ARCH__
    u32 word = bit_cast<u32>(c);
    asm("fma.rn.f16x2 %0, %1, %2, %0;" : "+r"(word) : "r"(bit_cast<u32>(a)), "r"(bit_cast<u32>(b)));
    return bit_cast<half2>(word);
#elif ON_CPU
    return {__hfma(a.x, b.x, c.x), __hfma(a.y, b.y, c.y)};
#else
    return bit_cast<half2>(bit_cast<finfarm_halves>(a) * bit_cast<finfarm_halves>(b) + bit_cast<finfarm_halves>(c));
#endif
}

#undef FUNCTION
#undef PACKED
#undef ARITHMETIC
