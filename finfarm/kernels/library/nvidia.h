// The instructions that the library and the activations are built on, on NVIDIA.

#ifndef FINFARM_INSTRUCTIONS
#define FINFARM_INSTRUCTIONS
namespace finfarm {

// One instruction each, good to 2 ulp. Subnormal arguments and results count as zero.
DEVICE float fast_exp2(float value) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(value));
    return value;
}
DEVICE float fast_reciprocal(float value) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(value));
    return value;
}

DEVICE float absolute(float value) { return fabsf(value); }
DEVICE float saturate(float value) { return __saturatef(value); }  // into [0, 1]; NaN gives 0

// The greater and the lesser of two floats, passing over a NaN.
DEVICE float maximum(float a, float b) { return fmaxf(a, b); }
DEVICE float minimum(float a, float b) { return fminf(a, b); }

// The greater and the lesser of two floats, or NaN if either is.
#if __CUDA_ARCH__ >= 800
DEVICE float max_or_nan(float a, float b) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
}
DEVICE float min_or_nan(float a, float b) {
    asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
}
#else
DEVICE float max_or_nan(float a, float b) { return a != a || a > b ? a : b; }
DEVICE float min_or_nan(float a, float b) { return a != a || a < b ? a : b; }
#endif

}  // namespace finfarm
#endif
