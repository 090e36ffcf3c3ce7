// COUNT elements on their way from memory, kept as whole words until they are used. Taking the words apart
// any sooner would cost instructions, and would make the thread wait for the load.
template <class V, int COUNT> struct Words {
    static constexpr int PER_WORD = 4 / sizeof(V), WORDS = (COUNT + PER_WORD - 1) / PER_WORD;
    Vec<u32, WORDS> words;

    // Zeros unless `valid`, and then nothing is read.
    DEVICE void read(const V* from, bool valid = true) {
        words = {};
        if constexpr (COUNT < PER_WORD) {
            if (valid) words[0] = *(const typename Raw<sizeof(V) * COUNT>::type*)from;
        } else {
            if (valid) words = *(const Vec<u32, WORDS>*)from;
        }
    }

    DEVICE V operator[](int i) const {
        const u32 word = words[i / PER_WORD];
        if constexpr (PER_WORD == 1) return bit_cast<V>(word);
        else return bit_cast<V>(typename Raw<sizeof(V)>::type(word >> 8 * sizeof(V) * (i % PER_WORD)));
    }
};
