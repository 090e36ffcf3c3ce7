#ifndef FINFARM_CONV_WORDS
#define FINFARM_CONV_WORDS

#include "buffer.h"

// COUNT loaded elements, kept as packed words until they are used. Unpacking them earlier would cost instructions,
// and would make the thread wait for the load.
template <class V, int COUNT> struct Words {
    static constexpr int PER_WORD = 4 / sizeof(V), WORDS = (COUNT + PER_WORD - 1) / PER_WORD;
    using Packed = typename Raw<sizeof(V) * COUNT>::type;
    Vec<u32, WORDS> words;

    // Gives zeros if `valid` is false, which is allowed only for global memory.
    DEVICE void read(const V* from, bool valid = true) {
        if constexpr (COUNT < PER_WORD) words[0] = load_or_zero((const Packed*)from, valid);
        else words = load_or_zero((const Vec<u32, WORDS>*)from, valid);
    }

    // The same, as a load of buffer.h.
    template <class Offset> DEVICE void read(const V* tensor, Offset offset, bool valid, i64 ahead = 0) {
        if constexpr (COUNT < PER_WORD) words[0] = load_or_zero<Packed>(tensor, offset, valid, ahead);
        else words = load_or_zero<Vec<u32, WORDS>>(tensor, offset, valid, ahead);
    }

    DEVICE void write(V* to) const {
        if constexpr (COUNT < PER_WORD) *(Packed*)to = words[0];
        else *(Vec<u32, WORDS>*)to = words;
    }

    DEVICE V operator[](int i) const {
        const u32 word = words[i / PER_WORD];
        if constexpr (PER_WORD == 1) return bit_cast<V>(word);
        else return bit_cast<V>(typename Raw<sizeof(V)>::type(word >> 8 * sizeof(V) * (i % PER_WORD)));
    }
};
#endif
