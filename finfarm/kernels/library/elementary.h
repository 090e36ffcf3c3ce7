// The elementary functions that neither AMD's chips nor LLVM supply. The CPU runs the same code, and so tests it.
//
// Those of floats are minimax polynomials. Those of doubles are plain series: short and accurate, but not fast.

#include "library/PLATFORM.h"
#include "library/polynomial.h"

namespace finfarm {

constexpr double LN2_HIGH = 0x1.62e42fefa39efp-1, LN2_LOW = 0x1.abc9e3b39803fp-56, LOG2_OF_E = 0x1.71547652b82fep0;
constexpr double INFINITE = __builtin_inf(), NOT_A_NUMBER = __builtin_nan("");

DEVICE float rsqrt_of(float x) {
    bool subnormal = x < 0x1p-126f;
    return fast_rsqrt(x * (subnormal ? 0x1p24f : 1)) * (subnormal ? 0x1p12f : 1);
}
DEVICE double rsqrt_of(double x) { return 1 / __builtin_sqrt(x); }

DEVICE float tanh_of(float x) {
    float a = absolute(x), square = a * a;
    float small = polynomial(square, -0.333332837f, 0.133314908f, -0.0537434779f, 0.0206505191f, -0.0057169646f);
    float large = 1 - 2 * fast_reciprocal(fast_exp2(float(2 * LOG2_OF_E) * a) + 1);
    return __builtin_copysignf(a < 0.625f ? a + a * (square * small) : large, x);
}

DEVICE float erf_of(float x) {
    float a = min_or_nan(absolute(x), 4);
    float small = polynomial(a * a, 0.128379166f, -0.37612626f, 0.112836003f, -0.0268544443f, 0.00518953335f,
                             -0.00080208201f, 7.88904217e-05f);
    float log2_of_erfc = polynomial(a, -0.000510179962f, -1.62597561f, -0.920764208f, -0.148652181f, 0.0314587429f,
                                    -0.00424103299f, 0.000267734198f);
    return __builtin_copysignf(a < 1 ? a + a * small : 1 - fast_exp2(log2_of_erfc), x);
}

// e^x − 1 for |x| < 0.7.
DEVICE double expm1_series(double x) {
    double sum = 1;
    UNROLL for (int k = 17; k > 2; k--) sum = 1 + x * (1.0 / k) * sum;
    return x + x * x / 2 * sum;
}

DEVICE double exp_of(double x) {
    double twos = __builtin_rint(__builtin_fmin(__builtin_fmax(x, -750), 750) * LOG2_OF_E);
    double rest = __builtin_fma(twos, -LN2_HIGH, x) - twos * LN2_LOW;
    return x < -750 ? 0 : x > 750 ? INFINITE : __builtin_ldexp(1 + expm1_series(rest), int(twos));
}
DEVICE double exp2_of(double x) {
    double twos = __builtin_rint(__builtin_fmin(__builtin_fmax(x, -1100), 1100));
    return x < -1100 ? 0 : x > 1100 ? INFINITE : __builtin_ldexp(1 + expm1_series((x - twos) * LN2_HIGH), int(twos));
}
DEVICE double expm1_of(double x) { return __builtin_fabs(x) < 0.7 ? expm1_series(x) : exp_of(x) - 1; }

// The logarithm in the base where that of 2 is `of_two` and that of e is `of_e`.
DEVICE double logarithm(double x, double of_two, double of_e) {
    if (!(x > 0 && x < INFINITE)) return x == 0 ? -INFINITE : x > 0 ? x : NOT_A_NUMBER;
    int twos;
    double fraction = __builtin_frexp(x, &twos);
    if (fraction < 0.7071) fraction *= 2, twos--;
    double ratio = (fraction - 1) / (fraction + 1), sum = 0;  // log(fraction) = 2 atanh(ratio)
    UNROLL for (int k = 21; k > 1; k -= 2) sum = ratio * ratio * (1.0 / k + sum);
    return twos * of_two + 2 * (ratio + ratio * sum) * of_e;
}
DEVICE double log_of(double x) { return logarithm(x, LN2_HIGH, 1); }
DEVICE double log2_of(double x) { return logarithm(x, 1, LOG2_OF_E); }
DEVICE double log10_of(double x) { return logarithm(x, 0.3010299956639812, 0.4342944819032518); }
DEVICE double log1p_of(double x) {
    double sum = 1 + x;  // the quotient makes up for its rounding
    return sum == 1 || sum == INFINITE ? x : log_of(sum) * (x / (sum - 1));
}

DEVICE double tanh_of(double x) {
    double a = __builtin_fabs(x), grown = expm1_of(2 * a);
    return __builtin_copysign(a > 20 ? 1 : grown / (grown + 2), x);
}

// erf(x) = 2x / √π × e^(−x²) × Σ (2x²)^k / (1 × 3 × … × (2k + 1))
DEVICE double erf_of(double x) {
    if (__builtin_fabs(x) > 6) return __builtin_copysign(1, x);
    double square = x * x, sum = 1, term = 1;
    for (int odd = 3; term > 0x1p-56 * sum; odd += 2) sum += term *= 2 * square / odd;
    return x * (1.1283791670955126 * sum * exp_of(-square));
}

// sin(x + quarter_turns × π / 2). The reduction is accurate for |x| < 2^40.
DEVICE double sine(double x, int quarter_turns) {
    double turns = __builtin_rint(x * 0.6366197723675814);
    double rest = __builtin_fma(turns, -0x1.921fb54442d18p0, x);
    rest = __builtin_fma(turns, -0x1.1a62633145c07p-54, rest) + turns * 0x1.f1976b7ed8fbcp-110;
    double quadrant = turns + quarter_turns - 4 * __builtin_floor((turns + quarter_turns) / 4);
    bool cosine = quadrant == 1 || quadrant == 3;
    double sum = 1;
    UNROLL for (int k = 18; k > 0; k -= 2) sum = 1 - rest * rest * sum * (cosine ? 1.0 / (k * (k - 1)) : 1.0 / (k * (k + 1)));
    return (cosine ? sum : rest * sum) * (quadrant >= 2 ? -1 : 1);
}
DEVICE double sin_of(double x) { return sine(x, 0); }
DEVICE double cos_of(double x) { return sine(x, 1); }

// Small whole powers are products, so that they are exact where they can be, and cheap where y is a constant.
DEVICE double pow_of(double x, double y) {
    bool whole = y == __builtin_rint(y), odd = whole && y / 2 != __builtin_rint(y / 2);
    if (whole && y >= 0 && y < 16) {
        double product = 1;
        UNROLL for (int bit = 1; bit < 16; bit *= 2, x *= x) product *= int(y) & bit ? x : 1;
        return product;
    }
    if (x < 0 && x > -INFINITE && !whole) return NOT_A_NUMBER;
    double size = x == 1 || (x == -1 && whole) ? 1 : exp2_of(y * log2_of(__builtin_fabs(x)));
    return odd ? __builtin_copysign(size, x) : size;
}

}  // namespace finfarm
