// CUDA's atomics and bit operations on AMD and the CPU.

#include "library/ranking.h"

// Relaxed and device-wide. Each returns the old value.
// functions: atomicAdd atomicSub atomicMin atomicMax atomicAnd atomicOr atomicXor atomicExch atomicCAS
#define ATOMIC(name, builtin)                                                                   \
    template <class V, class Given, class... None, finfarm::Empty<sizeof...(None)> = 0>         \
    DEVICE V name(V* address, Given value, None...) {                                           \
        return __scoped_atomic_##builtin(address, V(value), __ATOMIC_RELAXED, __MEMORY_SCOPE_DEVICE); \
    }
ATOMIC(atomicAdd, fetch_add)
ATOMIC(atomicSub, fetch_sub)
ATOMIC(atomicMin, fetch_min)
ATOMIC(atomicMax, fetch_max)
ATOMIC(atomicAnd, fetch_and)
ATOMIC(atomicOr, fetch_or)
ATOMIC(atomicXor, fetch_xor)
ATOMIC(atomicExch, exchange_n)
#undef ATOMIC

template <class V, class Expected, class Given> DEVICE V atomicCAS(V* address, Expected expected, Given value) {
    V old = expected;
    __scoped_atomic_compare_exchange_n(address, &old, V(value), false, __ATOMIC_RELAXED, __ATOMIC_RELAXED,
                                       __MEMORY_SCOPE_DEVICE);
    return old;
}

#define FUNCTION template <int = 0> DEVICE

// functions: __ldg __threadfence_block __trap
template <class V, int = 0> DEVICE V __ldg(const V* address) { return *address; }
FUNCTION void __threadfence_block() { __scoped_atomic_thread_fence(__ATOMIC_SEQ_CST, __MEMORY_SCOPE_WRKGRP); }
FUNCTION void __trap() { __builtin_trap(); }

// functions: __float_as_int __float_as_uint __int_as_float __uint_as_float __double_as_longlong __longlong_as_double
FUNCTION int __float_as_int(float x) { return __builtin_bit_cast(int, x); }
FUNCTION u32 __float_as_uint(float x) { return __builtin_bit_cast(u32, x); }
FUNCTION float __int_as_float(int x) { return __builtin_bit_cast(float, x); }
FUNCTION float __uint_as_float(u32 x) { return __builtin_bit_cast(float, x); }
FUNCTION i64 __double_as_longlong(double x) { return __builtin_bit_cast(i64, x); }
FUNCTION double __longlong_as_double(i64 x) { return __builtin_bit_cast(double, x); }

// functions: __popc __popcll __clz __ffs __ffsll __brev __mulhi __umulhi __float2int_rn __fmaf_rn
FUNCTION int __popc(u32 x) { return __builtin_popcount(x); }
FUNCTION int __popcll(u64 x) { return __builtin_popcountll(x); }
FUNCTION int __clz(int x) { return x ? __builtin_clz(x) : 32; }
FUNCTION int __ffs(int x) { return __builtin_ffs(x); }
FUNCTION int __ffsll(i64 x) { return __builtin_ffsll(x); }
FUNCTION u32 __brev(u32 x) { return __builtin_bitreverse32(x); }
FUNCTION int __mulhi(int x, int y) { return i64(x) * y >> 32; }
FUNCTION u32 __umulhi(u32 x, u32 y) { return u64(x) * y >> 32; }
FUNCTION int __float2int_rn(float x) { return __builtin_rintf(x); }
FUNCTION float __fmaf_rn(float x, float y, float z) { return __builtin_fmaf(x, y, z); }
#undef FUNCTION
