// Accumulators holds a wave's DOWN × ACROSS tiles of sums, and `accumulate` adds a product to any one tile.

template <class In> struct SumOf { using type = float; };
template <> struct SumOf<i8> { using type = int; };

// gfx90a's MFMA reads fp16 subnormals (under 6.1e-5) as zero, and gradients are often that small. With
// KEEP_SUBNORMALS_A or _B, that operand's subnormals are scaled by 2¹⁰, which makes them normal, and multiplied in a
// second instruction. Unlike a conversion to bf16, this loses no precision.
#if KEEP_SUBNORMALS_A || KEEP_SUBNORMALS_B
DEVICE Fragment scaled_subnormals(Fragment fragment) {
    using Bits = unsigned short __attribute__((ext_vector_type(2)));
    using Pair = _Float16 __attribute__((ext_vector_type(2)));
    UNROLL for (int i = 0; i < FRAGMENT_WORDS; i++) {
        const Bits bits = __builtin_bit_cast(Bits, fragment[i]);
        const Bits is_subnormal = __builtin_elementwise_sub_sat(Bits(1), bits & 0x7c00);
        fragment[i] = __builtin_bit_cast(u32, __builtin_bit_cast(Pair, Bits(bits * is_subnormal)) * _Float16(1024));
    }
    return fragment;
}

DEVICE void multiply_subnormals(Vec<float, SUMS>& scaled, const Fragment& a, const Fragment& b) {
#if KEEP_SUBNORMALS_A
    multiply_add(half(), scaled, scaled_subnormals(a), b);
#else
    multiply_add(half(), scaled, a, scaled_subnormals(b));
#endif
}

DEVICE Vec<float, SUMS> with_subnormals(Vec<float, SUMS> sums, const Vec<float, SUMS>& scaled) {
    UNROLL for (int i = 0; i < SUMS; i++) sums[i] += scaled[i] * (1.0f / 1024);
    return sums;
}

DEVICE void accumulate(half, Vec<float, SUMS>& sums, const Fragment& a, const Fragment& b) {
    Vec<float, SUMS> scaled = {};
    multiply_subnormals(scaled, a, b);
    multiply_add(half(), sums, a, b);
    sums = with_subnormals(sums, scaled);
}

// Where the registers allow, the subnormals' sums stay apart until they are read.
template <class In, int DOWN, int ACROSS> struct Accumulators {
    static constexpr bool APART = DOWN * ACROSS * SUMS <= 64;
    Vec<float, SUMS> sums[DOWN][ACROSS] = {}, scaled[APART ? DOWN : 1][APART ? ACROSS : 1] = {};

    DEVICE void add_to(int i, int j, const Fragment& a, const Fragment& b) {
        if constexpr (APART) multiply_add(In(), sums[i][j], a, b), multiply_subnormals(scaled[i][j], a, b);
        else accumulate(In(), sums[i][j], a, b);
    }
    DEVICE Vec<float, SUMS> total(int i, int j) const {
        if constexpr (APART) return with_subnormals(sums[i][j], scaled[i][j]);
        else return sums[i][j];
    }
};
#else
template <class In, class Sums> DEVICE void accumulate(In, Sums& sums, const Fragment& a, const Fragment& b) {
    multiply_add(In(), sums, a, b);
}

template <class In, int DOWN, int ACROSS> struct Accumulators {
    using Sums = Vec<typename SumOf<In>::type, SUMS>;
    Sums sums[DOWN][ACROSS] = {};

    DEVICE void add_to(int i, int j, const Fragment& a, const Fragment& b) { multiply_add(In(), sums[i][j], a, b); }
    DEVICE const Sums& total(int i, int j) const { return sums[i][j]; }
};
#endif
