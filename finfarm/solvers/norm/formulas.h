// The arithmetic of batch norm and group norm, apart from how it is spread over threads.
//
// x is [IMAGES][ROWS][CHANNELS][PLANE] in every layout, and each GROUP channels of an image have one mean.
// A first pass adds up a few sums for each group. They give each channel's coefficients, with which a second
// pass writes the output. The sums are of x less a center near the mean, so that a large mean cancels nothing.
// IMAGES, ROWS and PLANE may be sizes of the dynamic form.
#include "activation.h"
#include "sizes.h"

using T = ELEMENT;
using Index = INDEX;

constexpr Index GROUPS = CHANNELS / GROUP;  // in an image

// The values of one mean. Doubles are slow on many chips, so only the compiler divides by one.
#if DYNAMIC
using Count = float;
#else
using Count = double;
#endif
DEVICE constexpr Count value_count(Sizes sizes) { return Count(ROWS) * GROUP * PLANE; }

constexpr bool MOMENTS = TRAINING || (BACKWARD && !SAVED);  // the mean and the variance must be computed
constexpr int GRADIENTS = MOMENTS ? 2 : 0;                  // where the sums of dz start
constexpr int SUMS = greater(GRADIENTS + (BACKWARD ? 2 : 0), 1);
static_assert(!(BACKWARD && ACTIVATED && MOMENTS), "the activation's input needs the statistics");

// Every kernel takes the same arguments; those that the problem lacks are null.
#define OPERANDS                                                                                             \
    const T *x, const T *dy, const T *residual, T *out, T *dresidual, const float *scale, const float *bias, \
        float *saved_mean, float *saved_inv_std, float *running_mean, float *running_var, float *dscale,     \
        float *dbias, float epsilon, float momentum, float slope
#define GATHER_OPERANDS                                                                                  \
    Operands{x, dy, residual, out, dresidual, scale, bias, saved_mean, saved_inv_std, running_mean,      \
             running_var, dscale, dbias, epsilon, momentum, slope, sizes}

struct Operands {
    const T *x, *dy, *residual;
    T *out, *dresidual;  // `out` is y or dx
    const float *scale, *bias;
    float *saved_mean, *saved_inv_std, *running_mean, *running_var, *dscale, *dbias;
    float epsilon, momentum, slope;
    EMPTY_IF_STATIC Sizes sizes;
};

// The activation's input is z = gain · x + shift + residual, and its gradient is dz.
// Forward writes y = activate(z). Backward writes dx = gain · dz + per_x · x + constant.
enum { GAIN, SHIFT, PER_X, CONSTANT };
constexpr int COEFFICIENTS = BACKWARD ? 4 : 2;
struct Coefficients {
    float of[4];

    DEVICE float z(float x, float residual) const {
        float normalised = of[GAIN] * x + of[SHIFT];
        return ADD ? normalised + residual : normalised;
    }
    DEVICE float dx(float x, float dz) const { return of[GAIN] * dz + (of[PER_X] * x + of[CONSTANT]); }
};

// SiLU is bound by the unit that computes exponentials and reciprocals, so two values share one reciprocal.
// The cap on the exponents keeps their product finite, and a NaN out of its neighbour.
template <int N> DEVICE Vec<float, N> activate_all(Vec<float, N> z, float slope) {
#if ACTIVATION_SILU
    if constexpr (N % 2 == 0) {
        auto denominator = [](float z) { return 1 + finfarm::fast_exp2(finfarm::minimum(-1.44269504f * z, 60)); };
        UNROLL for (int e = 0; e < N; e += 2) {
            float a = denominator(z[e]), b = denominator(z[e + 1]), both = finfarm::fast_reciprocal(a * b);
            z[e] *= b * both, z[e + 1] *= a * both;
        }
        return z;
    }
#endif
    UNROLL for (int e = 0; e < N; e++) z[e] = activate(z[e], slope);
    return z;
}

DEVICE void accumulate(float* sums, float deviation, float dz) {
    if (MOMENTS) sums[0] += deviation, sums[1] += deviation * deviation;
    if (BACKWARD) sums[GRADIENTS] += dz, sums[GRADIENTS + 1] += dz * deviation;
}

// One channel of one image. Its parameters are loaded before the first pass, so that nothing waits for them later.
struct Channel {
    Index index, group;  // the group is counted over all images
    T samples[3];        // of the group's x, from scattered places
    float scale, bias, mean, inv_std, running_mean, running_var;

    Channel() = default;
    DEVICE Channel(const Operands& o, Index image, Index channel)
        : index(channel), group(image * GROUPS + channel / GROUP) {
        const Sizes sizes = o.sizes;
        if (MOMENTS) UNROLL for (int i = 0; i < 3; i++) {
            Index row = image * ROWS + Index(i64(ROWS) * (2 * i + 1) / 6), column = i64(PLANE) * (7 - 3 * i) / 10;
            Index sampled = channel / GROUP * GROUP + Index(i64(GROUP) * (2 * i + 1) / 6);
            samples[i] = o.x[(row * CHANNELS + sampled) * PLANE + column];
        }
        scale = AFFINE ? o.scale[channel] : 1;
        bias = AFFINE && (!BACKWARD || ACTIVATED) ? o.bias[channel] : 0;
        if (BACKWARD && SAVED) mean = o.saved_mean[group], inv_std = o.saved_inv_std[group];
        if (RUNNING || INFERENCE) running_mean = o.running_mean[channel], running_var = o.running_var[channel];
    }

    // Unlike any one sample, their median is almost never an outlier.
    DEVICE float center() const {
        if (!MOMENTS) return INFERENCE ? running_mean : mean;
        float a = samples[0], b = samples[1], c = samples[2];
        return greater(lesser(a, b), lesser(greater(a, b), c));
    }

    DEVICE Coefficients forward(float mean, float inv_std) const {
        float gain = scale * inv_std;
        return {{gain, bias - gain * mean}};
    }

    // The coefficients, from the totals of the channel's group. In group norm's backward pass, those are of
    // scale · dz. If `writes` is set, the group's first channel also writes the group's outputs.
    DEVICE Coefficients finish(const Operands& o, const float* totals, bool writes) const {
        const Count count = value_count(o.sizes);
        const float inv_count = 1 / count;
        writes &= index % GROUP == 0;
        float offset = MOMENTS ? totals[0] * inv_count : 0, mean = center() + offset;
        float variance = MOMENTS ? greater(totals[1] * inv_count - offset * offset, 0.0f) : INFERENCE ? running_var : 0;
        float inv_std = BACKWARD && SAVED ? this->inv_std : 1 / square_root(variance + o.epsilon);
        Coefficients found = forward(mean, inv_std);
        if constexpr (BACKWARD) {
            float dbias = totals[GRADIENTS], dscale = totals[GRADIENTS + 1];
            dscale = (MOMENTS ? dscale - offset * dbias : dscale) * inv_std;
            if (writes && !GROUP_NORM) o.dbias[index] = dbias, o.dscale[index] = dscale;
            float factor = GROUP_NORM ? inv_std : found.of[GAIN];
            found.of[PER_X] = -factor * (inv_std * (dscale * inv_count));
            found.of[CONSTANT] = -factor * (dbias * inv_count) - found.of[PER_X] * mean;
        } else if (writes) {
            const float unbias = count > 1 ? count / (count - 1) : 1;
            if (SAVED) o.saved_mean[group] = mean, o.saved_inv_std[group] = inv_std;
            if (RUNNING) {
                o.running_mean[index] = (1 - o.momentum) * running_mean + o.momentum * mean;
                o.running_var[index] = (1 - o.momentum) * running_var + o.momentum * (variance * unbias);
            }
        }
        return found;
    }
};
