// A plain norm in float64, a thread for each group, with one of many faults chosen at run time.
#include "activation.h"

#define IS(name) (fault == name)
using T = ELEMENT;

KERNEL planted(const T* x, const T* dy, const T* residual, T* out, T* dresidual, const float* scale, const float* bias,
               float* saved_mean, float* saved_inv_std, float* running_mean, float* running_var, float* dscale,
               float* dbias, float epsilon, float momentum, float slope, int images, int rows, int groups, int group,
               int plane, int inference, int fault) {
    enum { FAULTS };
    const int g = threadIdx.x, count = rows * group * plane;
    if (g >= groups) return;
    if (IS(FIXED_EPSILON)) epsilon = 1e-5f;
    if (IS(FLOORED_EPSILON)) epsilon = greater(epsilon, 1e-6f);
    if (IS(FIXED_MOMENTUM)) momentum = 0.1f;
    if (IS(FIXED_SLOPE)) slope = 0.01f;

    double dscales[8] = {}, dbiases[8] = {};
    for (int image = 0; image < images; image++) {
        auto member = [&](int j) { return j / plane % group; };
        auto at = [&](int j) { return (((image * rows + j / plane / group) * groups + g) * group + member(j)) * plane + j % plane; };
        auto x_at = [&](int j) {
            float value = x[at(j)];
            if (IS(CLAMPS_X)) value = lesser(greater(value, -4096.0f), 4096.0f);
            if (IS(FLUSHES_X) && magnitude(value) < 1e-7f) value = 0;
            return IS(DROPS_NAN) && value != value ? 0.0 : double(value);
        };
        auto scale_at = [&](int j) {
            float value = scale ? scale[g * group + member(j)] : 1;
            return IS(TAKES_ZERO_SCALE_FOR_ONE) && value == 0 ? 1 : value;
        };

        double mean = 0, variance = 0;
        int counted = 0;
        for (int j = 0; j < count; j++) mean += x_at(j), counted += !(IS(SKIPS_ZEROS) && x_at(j) == 0);
        mean /= greater(counted, 1);
        for (int j = 0; j < count; j++) variance += (x_at(j) - mean) * (x_at(j) - mean) / count;
        if (inference) mean = running_mean[g], variance = running_var[g];
        if (IS(DROPS_NAN_VARIANCE) && !(variance > 0)) variance = 0;
        double inv_std = 1 / square_root(variance + epsilon);
        int statistic = image * groups + g;
        if (dy && saved_mean) {
            if (IS(READS_FIRST_IMAGE)) statistic = g;
            mean = saved_mean[statistic], inv_std = saved_inv_std[statistic];
        } else if (saved_mean) saved_mean[statistic] = mean, saved_inv_std[statistic] = inv_std;
        if (running_mean && !inference) {
            double unbiased = IS(BIASED_VARIANCE) ? variance : variance * count / (count - 1);
            running_mean[g] = (1 - momentum) * running_mean[g] + momentum * mean;
            running_var[g] = (1 - momentum) * running_var[g] + momentum * unbiased;
        }

        auto normal = [&](int j) { return (x_at(j) - mean) * inv_std; };
        auto z = [&](int j) {
            float value = scale_at(j) * normal(j) + (bias ? bias[g * group + member(j)] : 0);
            if (IS(ROUNDS_TWICE)) value = T(value);
            if (IS(FLUSHES_Z) && magnitude(value) < 1e-7f) value = 0;
            return value + (residual && !IS(IGNORES_RESIDUAL) ? float(residual[at(j)]) : 0);
        };
        auto write = [&](int j, float value) {
            if (IS(SATURATES) && value - value == 0) value = lesser(greater(value, -65504.0f), 65504.0f);
            if (IS(DROPS_INFINITY) && magnitude(value) > 3.4e38f) value = 0;
            out[at(j)] = value;
        };
        if (!dy) {
            for (int j = 0; j < count; j++) write(j, IS(RELU_DROPS_NAN) && !(z(j) > 0) ? 0 : activate(z(j), slope));
            continue;
        }

        auto dz = [&](int j) {
            float derivative = IS(PASSES_AT_THE_KINK) && z(j) == 0 ? 1 : activation_derivative(z(j), slope);
            return double(float(dy[at(j)]) * derivative);
        };
        double offset = 0, tilt = 0;
        for (int j = 0; j < count; j++) {
            offset += scale_at(j) * dz(j), tilt += scale_at(j) * dz(j) * normal(j);
            dbiases[member(j)] += dz(j), dscales[member(j)] += dz(j) * normal(j);
        }
        if (IS(DROPS_OFFSET)) offset = 0;
        if (IS(DROPS_TILT)) tilt = 0;
        for (int j = 0; j < count; j++) {
            double dx = inv_std * (scale_at(j) * dz(j) - (offset + normal(j) * tilt) / count);
            write(j, IS(SKIPS_BALANCED_DY) && offset == 0 ? 0 : dx);
            if (dresidual) dresidual[at(j)] = IS(UNMASKED_DRESIDUAL) ? float(dy[at(j)]) : dz(j);
        }
    }
    if (dy) for (int c = 0; c < group; c++) dscale[g * group + c] = dscales[c], dbias[g * group + c] = dbiases[c];
}
