// The activations of operations/epilogue.py, in fp32. The build's macros come from `Epilogue.macros`.
//
// activate(z, slope) and activation_derivative(z, slope) are the identity and 1 where there is no activation.
// Only leaky_relu reads `slope`. Neither branches, and NaN and the kinks give what they do in PyTorch.

#ifndef FINFARM_ACTIVATION
#define FINFARM_ACTIVATION
#include "library/PLATFORM.h"
#include "library/polynomial.h"

namespace finfarm {

DEVICE float sigmoid(float z) { return fast_reciprocal(1 + fast_exp2(-1.44269504f * z)); }

// The normal distribution's Φ(z). The polynomial is a minimax fit to log2 Φ(−|z|), and falls without bound.
DEVICE float normal_cdf(float z) {
    float tail = fast_exp2(polynomial(absolute(z), -1.0f, -1.15111053f, -0.459148258f, -0.0527094007f, 0.00740375277f,
                                      -0.000412589143f, -6.94546325e-05f, 1.49313282e-05f, -8.46813691e-07f));
    return z < 0 ? tail : 1 - tail;
}
DEVICE float normal_density(float z) { return fast_exp2(-0.72134752f * z * z - 1.32574806f); }

}  // namespace finfarm

#if ACTIVATION_RELU
DEVICE float activate(float z, float = 0) { return finfarm::max_or_nan(z, 0); }
DEVICE float activation_derivative(float z, float = 0) { return z <= 0 ? 0.0f : 1.0f; }

#elif ACTIVATION_RELU6
DEVICE float activate(float z, float = 0) { return finfarm::min_or_nan(finfarm::max_or_nan(z, 0), 6); }
DEVICE float activation_derivative(float z, float = 0) { return z <= 0 || z >= 6 ? 0.0f : 1.0f; }

#elif ACTIVATION_LEAKY_RELU
DEVICE float activate(float z, float slope) { return z > 0 ? z : slope * z; }
DEVICE float activation_derivative(float z, float slope) { return z > 0 ? 1 : slope; }

#elif ACTIVATION_SILU
DEVICE float activate(float z, float = 0) { return z * finfarm::sigmoid(z); }
DEVICE float activation_derivative(float z, float = 0) {
    float gate = finfarm::sigmoid(z);
    return gate + gate * (z - z * gate);
}

#elif ACTIVATION_GELU
DEVICE float activate(float z, float = 0) { return z * finfarm::normal_cdf(z); }
DEVICE float activation_derivative(float z, float = 0) { return finfarm::normal_cdf(z) + z * finfarm::normal_density(z); }

#elif ACTIVATION_HARDSWISH
DEVICE float activate(float z, float = 0) { return z * finfarm::saturate((z + 3) * (1.0f / 6)); }
DEVICE float activation_derivative(float z, float = 0) { return z <= -3 ? 0 : z < 3 ? z * (1.0f / 3) + 0.5f : 1; }

#else
DEVICE float activate(float z, float = 0) { return z; }
DEVICE float activation_derivative(float, float = 0) { return 1; }
#endif
#endif
