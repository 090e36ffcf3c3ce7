// The instructions that the library and the activations are built on, on the CPU. nvidia.h says what each does.

#ifndef FINFARM_INSTRUCTIONS
#define FINFARM_INSTRUCTIONS
namespace finfarm {

DEVICE float flushed(float value) { return __builtin_fabsf(value) < 0x1p-126f ? 0 * value : value; }

DEVICE float fast_exp2(float value) { return flushed(__builtin_exp2f(value)); }
DEVICE float fast_log2(float value) { return __builtin_log2f(flushed(value)); }
DEVICE float fast_reciprocal(float value) { return flushed(1 / flushed(value)); }
DEVICE float fast_rsqrt(float value) { return float(1 / __builtin_sqrt(flushed(value))); }

#include "library/clang.h"

}  // namespace finfarm
#endif
