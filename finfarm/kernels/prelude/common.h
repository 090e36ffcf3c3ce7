// The part of the dialect that is the same on every platform.
//
// half and bfloat16 are for storage: convert to float to compute. Every lane of a wave must reach a shuffle.

using i8 = signed char;
using u32 = unsigned;
using i64 = long long;
using u64 = unsigned long long;

#define KERNEL extern "C" __global__ void
#define UNROLL _Pragma("unroll")

template <class V> DEVICE constexpr V lesser(V a, V b) { return b < a ? b : a; }
template <class V> DEVICE constexpr V greater(V a, V b) { return a < b ? b : a; }
template <class V> DEVICE constexpr V magnitude(V a) { return a < 0 ? -a : a; }
DEVICE constexpr i64 ceil_div(i64 a, i64 b) { return (a + b - 1) / b; }

template <class To, class From> DEVICE To bit_cast(const From& from) {
    static_assert(sizeof(To) == sizeof(From));
    return *(const To*)&from;
}

// COUNT neighbours in memory, moved by as few instructions as their size allows.
template <class V, int COUNT> struct alignas(sizeof(V) * COUNT < 16 ? sizeof(V) * COUNT : 16) Vec {
    V at[COUNT];
    DEVICE V& operator[](int i) { return at[i]; }
    DEVICE const V& operator[](int i) const { return at[i]; }
};

template <int BYTES> struct Raw { using type = Vec<u32, BYTES / 4>; };
template <> struct Raw<2> { using type = unsigned short; };
template <> struct Raw<1> { using type = i8; };

// Vectors move as whole words, which keeps a compiler from splitting the access by element.
template <int COUNT, class V> DEVICE Vec<V, COUNT> load(const V* from) {
    return bit_cast<Vec<V, COUNT>>(*(const typename Raw<sizeof(V) * COUNT>::type*)from);
}
template <int COUNT, class V> DEVICE void store(V* to, const Vec<V, COUNT>& values) {
    using Words = typename Raw<sizeof(V) * COUNT>::type;
    *(Words*)to = bit_cast<Words>(values);
}

// Round floats to V, two at a time where the chip can.
template <class V, int COUNT> DEVICE Vec<V, COUNT> narrow(const Vec<float, COUNT>& values) {
    if constexpr (sizeof(V) == 2 && COUNT % 2 == 0) {
        Vec<u32, COUNT / 2> words;
        UNROLL for (int i = 0; i < COUNT / 2; i++) words[i] = pack_pair(V(), values[2 * i], values[2 * i + 1]);
        return bit_cast<Vec<V, COUNT>>(words);
    } else {
        Vec<V, COUNT> rounded;
        UNROLL for (int i = 0; i < COUNT; i++) rounded[i] = V(values[i]);
        return rounded;
    }
}

// The value of 4 or 8 bytes that `lane` holds, and the one that lane (this ^ mask) holds.
template <class V> DEVICE V shuffle(V value, int lane) {
    if constexpr (sizeof(V) == 8) {
        u64 bits = bit_cast<u64>(value), low = shuffle_word(u32(bits), lane);
        return bit_cast<V>(low | u64(shuffle_word(u32(bits >> 32), lane)) << 32);
    } else return bit_cast<V>(shuffle_word(bit_cast<u32>(value), lane));
}
template <class V> DEVICE V shuffle_xor(V value, int mask) {
    if constexpr (sizeof(V) == 8) {
        u64 bits = bit_cast<u64>(value), low = shuffle_xor_word(u32(bits), mask);
        return bit_cast<V>(low | u64(shuffle_xor_word(u32(bits >> 32), mask)) << 32);
    } else return bit_cast<V>(shuffle_xor_word(bit_cast<u32>(value), mask));
}

// The sum over the lanes that are equal modulo STRIDE, in each of them.
template <int STRIDE = 1, class V> DEVICE V wave_sum(V value) {
    UNROLL for (int mask = WAVE / 2; mask >= STRIDE; mask /= 2) value += shuffle_xor(value, mask);
    return value;
}
