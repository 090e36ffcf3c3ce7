// The epilogue's activations and their derivatives in float64, chosen at run time. No solver uses these.

enum Activation { IDENTITY, RELU, RELU6, LEAKY_RELU, SILU, GELU, HARDSWISH };  // as buffers.activation_code has them

DEVICE double clamp(double z, double low, double high) { return z < low ? low : z > high ? high : z; }  // keeps NaN
DEVICE double sigmoid(double z) { return 1 / (1 + exp(-z)); }
DEVICE double normal_cdf(double z) { return (1 + erf(z * 0.7071067811865476)) / 2; }

DEVICE double activate(int kind, double z, double slope) {
    switch (kind) {
    case RELU: return z < 0 ? 0 : z;
    case RELU6: return clamp(z, 0, 6);
    case LEAKY_RELU: return z > 0 ? z : slope * z;
    case SILU: return z * sigmoid(z);
    case GELU: return z * normal_cdf(z);
    case HARDSWISH: return z * clamp(z + 3, 0, 6) / 6;
    default: return z;
    }
}

DEVICE double derivative(int kind, double z, double slope) {
    switch (kind) {
    case RELU: return z <= 0 ? 0 : 1;
    case RELU6: return z <= 0 || z >= 6 ? 0 : 1;
    case LEAKY_RELU: return z > 0 ? 1 : slope;
    case SILU: return sigmoid(z) * (1 + z * sigmoid(-z));
    case GELU: return normal_cdf(z) + z * exp(-z * z / 2) * 0.3989422804014327;
    case HARDSWISH: return z <= -3 ? 0 : z < 3 ? z / 3 + 0.5 : 1;
    default: return 1;
    }
}
