// Kernels that are right on ordinary values, unless `fault` is 0. The test reads the faults' names from the enum.

enum Fault {
    none, no_bounds_check, copies_guard, clamps, through_fp16, fp16_products, truncates, rounds_twice, saturates, flushes,
    stops_at_zero, skips_zeros, scales_by_largest, hides_nan, hides_infinity, spreads_nan, wants_alignment, caches_in_workspace,
    caches_by_first, caches_in_global, adds_to_output, tires, reads_after, reads_before, signs_only,
    fixed_epsilon, fixed_momentum, one_pass, biased,
};

using T = ELEMENT;

DEVICE float operand(T value, int fault) {
    float v = value;
    if (fault == clamps) return v > 1 ? 1 : v < -1 ? -1 : v;
    if (fault == flushes) return magnitude(v) < 1e-20f ? 0 : v;
    if (fault == signs_only) return v < 0 ? -1 : 1;
    return fault == through_fp16 ? float(half(v)) : v;
}

DEVICE T result(float sum, int fault) {
    if (fault == truncates) return bit_cast<float>(bit_cast<u32>(sum) & 0xFFFF0000);
    if (fault == rounds_twice && magnitude(sum) > 1e-3f && magnitude(sum) < 6e4f) return T(float(half(sum)));
    if (fault == saturates && sum - sum == 0) return greater(lesser(sum, 65504.0f), -65504.0f);
    return (fault == hides_nan && sum != sum) || (fault == hides_infinity && sum == sum && sum - sum != 0) ? 0 : sum;
}

struct Cache { u32 filled; T w[C * C]; };
__device__ Cache global_cache;
__device__ int calls;

// A 1×1 convolution of one image, in one block. A thread has a pixel.
KERNEL BOUNDS(64, 1) pointwise(const T* x, const T* w, T* y, Cache* workspace, int fault) {
    int pixel = threadIdx.x;
    Cache* cache = fault == caches_in_global ? &global_cache : workspace;
    if (pixel == 0) {
        bool kept = fault == caches_in_workspace || fault == caches_in_global;
        if (fault == caches_by_first) kept = float(cache->w[0]) == float(w[0]) && float(cache->w[2]) == float(w[2]);
        if (!kept || cache->filled != 1) for (int i = 0; i < C * C; i++) cache->w[i] = w[i];
        cache->filled = 1, calls++;
    }
    __syncthreads();
    if (fault == copies_guard && pixel == 0) y[C * PLANE] = x[C * PLANE];
    if (fault == reads_after) (void)*((volatile i8*)(x + C * PLANE) + 8000);
    if (fault == reads_before) (void)*((volatile i8*)w - 1);
    if (fault == wants_alignment) x = (const T*)(u64(x) / 64 * 64);
    if (pixel >= PLANE + (fault == no_bounds_check)) return;
    float largest = 0;
    for (int i = 0; i < C * C; i++) largest = greater(largest, magnitude(float(cache->w[i])));
    for (int k = 0; k < C; k++) {
        float sum = 0, old = y[k * PLANE + pixel];
        for (int c = 0; c < C; c++) {
            float a = operand(x[c * PLANE + pixel], fault), b = cache->w[k * C + c];
            if (fault == stops_at_zero && a == 0) break;
            if (fault == skips_zeros && b == 0) continue;
            sum += fault == fp16_products ? float(half(a * b)) : a * b;
        }
        if (fault == scales_by_largest) sum *= largest / largest;
        if (fault == spreads_nan) sum += 0 * float(x[0]);
        if (fault == adds_to_output && old == old) sum += old;
        y[k * PLANE + pixel] = fault == tires && calls > 2 ? T(0) : result(sum, fault);
    }
}

// Training, with a thread for each channel. It adds in float64, so only the fault counts.
KERNEL BOUNDS(64, 1) batch_norm(const T* x, const float* scale, const float* bias, T* y, float* running_mean,
                                float* running_var, float epsilon, float momentum, int images, int plane, int fault) {
    int c = threadIdx.x, count = images * plane;
    if (c >= C) return;
    if (fault == fixed_epsilon) epsilon = 1e-5f;
    if (fault == fixed_momentum) momentum = 0.1f;
    auto at = [&](int i) { return (i / plane * C + c) * plane + i % plane; };
    double mean = 0, variance = 0, squares = 0;
    for (int i = 0; i < count; i++) mean += float(x[at(i)]), squares += double(x[at(i)]) * float(x[at(i)]);
    mean /= count;
    for (int i = 0; i < count; i++) variance += (float(x[at(i)]) - mean) * (float(x[at(i)]) - mean) / count;
    if (fault == one_pass) variance = float(squares / count) - float(mean) * float(mean);
    for (int i = 0; i < count; i++)
        y[at(i)] = float((float(x[at(i)]) - mean) / square_root(variance + epsilon) * scale[c] + bias[c]);
    running_mean[c] = (1.0 - momentum) * running_mean[c] + momentum * mean;
    running_var[c] = (1.0 - momentum) * running_var[c] + momentum * variance * count / (count - (fault != biased));
}
