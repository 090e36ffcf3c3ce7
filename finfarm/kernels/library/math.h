// C's and CUDA's maths functions on AMD and the CPU. NVRTC has its own.
//
// Each is a template, so that a kernel's own function of the same name is no redefinition, and is preferred.

#include "library/elementary.h"
#include "library/ranking.h"

#define FUNCTION template <int = 0> DEVICE
#define UNARY(name, of_float, of_double)                     \
    FUNCTION float name##f(float x) { return of_float(x); }  \
    FUNCTION float name(float x) { return of_float(x); }     \
    FUNCTION double name(double x) { return of_double(x); }
#define BINARY(name, of_float, of_double)                                \
    FUNCTION float name##f(float x, float y) { return of_float(x, y); }  \
    FUNCTION float name(float x, float y) { return of_float(x, y); }     \
    FUNCTION double name(double x, double y) { return of_double(x, y); } \
    FUNCTION double name(float x, double y) { return of_double(x, y); }  \
    FUNCTION double name(double x, float y) { return of_double(x, y); }  \
    FUNCTION float name(float x, int y) { return of_float(x, y); }       \
    FUNCTION double name(double x, int y) { return of_double(x, y); }

// functions: exp expf exp2 exp2f expm1 expm1f log logf log2 log2f log10 log10f log1p log1pf
UNARY(exp, __builtin_expf, finfarm::exp_of)
UNARY(exp2, __builtin_exp2f, finfarm::exp2_of)
UNARY(expm1, finfarm::expm1_of, finfarm::expm1_of)
UNARY(log, __builtin_logf, finfarm::log_of)
UNARY(log2, __builtin_log2f, finfarm::log2_of)
UNARY(log10, __builtin_log10f, finfarm::log10_of)
UNARY(log1p, finfarm::log1p_of, finfarm::log1p_of)

// functions: tanh tanhf erf erff sin sinf cos cosf sqrt sqrtf rsqrt rsqrtf pow powf
UNARY(tanh, finfarm::tanh_of, finfarm::tanh_of)
UNARY(erf, finfarm::erf_of, finfarm::erf_of)
UNARY(sin, finfarm::sin_of, finfarm::sin_of)
UNARY(cos, finfarm::cos_of, finfarm::cos_of)
UNARY(sqrt, __builtin_sqrtf, __builtin_sqrt)
UNARY(rsqrt, finfarm::rsqrt_of, finfarm::rsqrt_of)
BINARY(pow, finfarm::pow_of, finfarm::pow_of)

// functions: fabs fabsf floor floorf ceil ceilf trunc truncf rint rintf round roundf
UNARY(fabs, __builtin_fabsf, __builtin_fabs)
UNARY(floor, __builtin_floorf, __builtin_floor)
UNARY(ceil, __builtin_ceilf, __builtin_ceil)
UNARY(trunc, __builtin_truncf, __builtin_trunc)
UNARY(rint, __builtin_rintf, __builtin_rint)
UNARY(round, __builtin_roundf, __builtin_round)

// functions: fmin fminf fmax fmaxf fmod fmodf copysign copysignf fma fmaf isnan isinf isfinite
BINARY(fmin, __builtin_fminf, __builtin_fmin)
BINARY(fmax, __builtin_fmaxf, __builtin_fmax)
BINARY(fmod, __builtin_fmodf, __builtin_fmod)
BINARY(copysign, __builtin_copysignf, __builtin_copysign)
FUNCTION float fmaf(float x, float y, float z) { return __builtin_fmaf(x, y, z); }
FUNCTION float fma(float x, float y, float z) { return __builtin_fmaf(x, y, z); }
FUNCTION double fma(double x, double y, double z) { return __builtin_fma(x, y, z); }
FUNCTION bool isnan(double x) { return __builtin_isnan(x); }
FUNCTION bool isinf(double x) { return __builtin_isinf(x); }
FUNCTION bool isfinite(double x) { return __builtin_isfinite(x); }

// functions: __expf __logf __log2f __powf __sinf __cosf __fdividef __frcp_rn __saturatef
FUNCTION float __expf(float x) { return finfarm::fast_exp2(x * float(finfarm::LOG2_OF_E)); }
FUNCTION float __logf(float x) { return finfarm::fast_log2(x) * float(finfarm::LN2_HIGH); }
FUNCTION float __log2f(float x) { return finfarm::fast_log2(x); }
FUNCTION float __powf(float x, float y) { return finfarm::fast_exp2(y * finfarm::fast_log2(x)); }
FUNCTION float __sinf(float x) { return __builtin_sinf(x); }
FUNCTION float __cosf(float x) { return __builtin_cosf(x); }
FUNCTION float __fdividef(float x, float y) { return x * finfarm::fast_reciprocal(y); }
FUNCTION float __frcp_rn(float x) { return 1 / x; }
FUNCTION float __saturatef(float x) { return finfarm::saturate(x); }

// These take any mix of numbers, and give the type of their sum. Like fmin and fmax, they pass over a NaN.
// The empty pack ranks them below a kernel's own templates.
// functions: min max abs
template <class A, class B, class... None, finfarm::Empty<sizeof...(None)> = 0>
DEVICE constexpr auto min(A a, B b, None...) -> decltype(+a + +b) {
    decltype(+a + +b) x = a, y = b;
    if constexpr (__is_same(decltype(x), float)) return __builtin_fminf(x, y);
    else if constexpr (__is_same(decltype(x), double)) return __builtin_fmin(x, y);
    else return lesser(x, y);
}
template <class A, class B, class... None, finfarm::Empty<sizeof...(None)> = 0>
DEVICE constexpr auto max(A a, B b, None...) -> decltype(+a + +b) {
    decltype(+a + +b) x = a, y = b;
    if constexpr (__is_same(decltype(x), float)) return __builtin_fmaxf(x, y);
    else if constexpr (__is_same(decltype(x), double)) return __builtin_fmax(x, y);
    else return greater(x, y);
}
template <class A, class... None, finfarm::Empty<sizeof...(None)> = 0>
DEVICE constexpr auto abs(A a, None...) -> decltype(+a) {
    if constexpr (__is_floating_point(decltype(+a))) return __builtin_elementwise_abs(+a);
    else return a < 0 ? -a : a;
}

#undef FUNCTION
#undef UNARY
#undef BINARY
