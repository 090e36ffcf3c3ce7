// The COUNT elements that start `by` elements into two adjacent vectors, where by < COUNT. Two aligned loads and this
// replace a vector load that would be misaligned. Registers cannot be indexed, so it shifts by each bit of `by` in turn.
template <class V, int COUNT> DEVICE Vec<V, COUNT> shifted(const Vec<V, COUNT>& low, const Vec<V, COUNT>& high, u32 by) {
    constexpr int WORDS = sizeof(low) / 4;
    const u32 bytes = by * sizeof(V);
    const auto first = bit_cast<Vec<u32, WORDS>>(low), second = bit_cast<Vec<u32, WORDS>>(high);
    u32 words[2 * WORDS];
    UNROLL for (int i = 0; i < WORDS; i++) words[i] = first[i], words[WORDS + i] = second[i];
    UNROLL for (int step = WORDS / 2; step; step /= 2)
        UNROLL for (int i = 0; i < WORDS + step; i++) words[i] = bytes / 4 & step ? words[i + step] : words[i];
    Vec<u32, WORDS> result;
    UNROLL for (int i = 0; i < WORDS; i++) result[i] = (u64(words[i + 1]) << 32 | words[i]) >> bytes % 4 * 8;
    return bit_cast<Vec<V, COUNT>>(result);
}
