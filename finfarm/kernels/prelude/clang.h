// The part of the dialect that clang builds alike for AMD GPUs and for the CPU.

struct half {
    unsigned short bits;
    half() = default;
    DEVICE half(float value) : bits(__builtin_bit_cast(unsigned short, _Float16(value))) {}
    DEVICE operator float() const { return __builtin_bit_cast(_Float16, bits); }
};

struct bfloat16 {
    unsigned short bits;
    bfloat16() = default;
    DEVICE bfloat16(float value) {
        unsigned word = __builtin_bit_cast(unsigned, value);
        bits = value != value ? 0x7fff : (word + 0x7fff + (word >> 16 & 1)) >> 16;  // ties go to even
    }
    DEVICE operator float() const { return __builtin_bit_cast(float, unsigned(bits) << 16); }
};

template <class V> DEVICE unsigned pack_pair(V, float low, float high) {
    return V(low).bits | unsigned(V(high).bits) << 16;
}

DEVICE float square_root(float value) { return __builtin_sqrtf(value); }
DEVICE double square_root(double value) { return __builtin_sqrt(value); }

DEVICE void await_earlier() {}
