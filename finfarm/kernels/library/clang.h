// The part of amd.h and cpu.h that clang builds alike for both.

DEVICE float absolute(float value) { return __builtin_fabsf(value); }
DEVICE float saturate(float value) { return __builtin_fminf(__builtin_fmaxf(value, 0), 1); }
DEVICE float maximum(float a, float b) { return __builtin_fmaxf(a, b); }
DEVICE float minimum(float a, float b) { return __builtin_fminf(a, b); }
DEVICE float max_or_nan(float a, float b) { return a != a || a > b ? a : b; }
DEVICE float min_or_nan(float a, float b) { return a != a || a < b ? a : b; }
