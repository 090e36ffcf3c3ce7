// The arithmetic of batch norm, apart from how it is spread over threads.
//
// A first pass adds up a few sums for each feature. From those, the output is affine in x and dy, and a second
// pass writes it. The sums are of x less a center near the mean, so that a large mean cancels nothing.

using T = ELEMENT;
using Index = INDEX;

constexpr bool MOMENTS = TRAINING || (BACKWARD && !SAVED);  // the mean and the variance must be computed
constexpr int GRADIENTS = MOMENTS ? 2 : 0;                  // where the sums of dy start
constexpr int SUMS = GRADIENTS + (BACKWARD ? 2 : 0);
constexpr int STREAMS = BACKWARD ? 2 : 1;  // x, and dy
constexpr float SHARE = 1.0 / (double(ROWS) * PLANE);

// Every kernel takes the same arguments; those that the problem lacks are null.
#define OPERANDS                                                                                            \
    const T *x, const T *dy, T *out, const float *scale, const float *bias, float *saved_mean,              \
        float *saved_inv_std, float *running_mean, float *running_var, float *dscale, float *dbias, float epsilon, \
        float momentum
#define GATHER_OPERANDS                                                                                     \
    Operands{x, dy, out, scale, bias, saved_mean, saved_inv_std, running_mean, running_var, dscale, dbias,  \
             epsilon, momentum}

struct Operands {
    const T *x, *dy;
    T* out;
    const float *scale, *bias;
    float *saved_mean, *saved_inv_std, *running_mean, *running_var, *dscale, *dbias;
    float epsilon, momentum;
};

// What is known of a feature before the first pass. It is fetched early, so that nothing waits for it later.
struct Given {
    T samples[3];  // of x, from scattered places
    float scale, bias, mean, inv_std, running_mean, running_var;

    // Unlike any one sample, their median is almost never an outlier.
    DEVICE float center() const {
        float a = samples[0], b = samples[1], c = samples[2];
        return MOMENTS ? greater(lesser(a, b), lesser(greater(a, b), c)) : INFERENCE ? running_mean : mean;
    }
};

// out = per_x · x + per_dy · dy + constant
struct Affine {
    float per_x, per_dy, constant;
};

DEVICE Given fetch(const Operands& o, Index feature) {
    Given given = {};
    if (MOMENTS) UNROLL for (int i = 0; i < 3; i++) {
        Index row = i64(ROWS) * (2 * i + 1) / 6, column = i64(PLANE) * (7 - 3 * i) / 10;
        given.samples[i] = o.x[(row * FEATURES + feature) * PLANE + column];
    }
    given.scale = o.scale[feature];
    if (BACKWARD && SAVED) given.mean = o.saved_mean[feature], given.inv_std = o.saved_inv_std[feature];
    if (!BACKWARD) given.bias = o.bias[feature];
    if (RUNNING || INFERENCE) given.running_mean = o.running_mean[feature], given.running_var = o.running_var[feature];
    return given;
}

DEVICE void accumulate(float* sums, float deviation, float dy) {
    if (MOMENTS) sums[0] += deviation, sums[1] += deviation * deviation;
    if (BACKWARD) sums[GRADIENTS] += dy, sums[GRADIENTS + 1] += dy * deviation;
}

// Turn a feature's sums into its affine form. Where `publish` is set, also write its own outputs.
DEVICE Affine conclude(const Operands& o, Index feature, const Given& given, const float* sums, bool publish) {
    float shift = MOMENTS ? sums[0] * SHARE : 0;
    float mean = given.center() + shift;
    float variance = MOMENTS ? greater(sums[1] * SHARE - shift * shift, 0.0f) : given.running_var;
    float inv_std = BACKWARD && SAVED ? given.inv_std : 1 / square_root(variance + o.epsilon);
    float gain = given.scale * inv_std;
    if (BACKWARD) {
        float dbias = sums[GRADIENTS], dscale = (sums[GRADIENTS + 1] - shift * dbias) * inv_std;
        if (publish) o.dbias[feature] = dbias, o.dscale[feature] = dscale;
        float per_x = -gain * inv_std * (dscale * SHARE);
        return {per_x, gain, -gain * (dbias * SHARE) - per_x * mean};
    }
    if (publish && SAVED) o.saved_mean[feature] = mean, o.saved_inv_std[feature] = inv_std;
    if (publish && RUNNING) {
        constexpr double COUNT = double(ROWS) * PLANE;
        constexpr float UNBIAS = COUNT > 1 ? COUNT / (COUNT - 1) : 1;
        o.running_mean[feature] = (1 - o.momentum) * given.running_mean + o.momentum * mean;
        o.running_var[feature] = (1 - o.momentum) * given.running_var + o.momentum * (variance * UNBIAS);
    }
    return {gain, 0, given.bias - gain * mean};
}
