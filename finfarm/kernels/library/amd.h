// The instructions that the library and the activations are built on, on AMD. nvidia.h says what each does.

#ifndef FINFARM_INSTRUCTIONS
#define FINFARM_INSTRUCTIONS
namespace finfarm {

DEVICE float fast_exp2(float value) { return __builtin_amdgcn_exp2f(value); }
DEVICE float fast_log2(float value) { return __builtin_amdgcn_logf(value); }
DEVICE float fast_reciprocal(float value) { return __builtin_amdgcn_rcpf(value); }
DEVICE float fast_rsqrt(float value) { return __builtin_amdgcn_rsqf(value); }

#include "library/clang.h"

}  // namespace finfarm
#endif
