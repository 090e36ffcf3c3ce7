// A thread's window on a row of the source, and its strip of a row of the target.

#include "sizes.h"
#include "conv/axis.h"
#include "conv/epilogue.h"

// COLUMNS neighbouring pixels of a row of the source or the target, each with CHANNELS channels, moved PIECE elements
// at a time. Neighbouring pixels lie PIXEL elements apart. A piece is wholly inside the row or wholly outside.
template <int COLUMNS, bool OF_SOURCE, int CHANNELS, int PIECE, Index PIXEL> struct Segment {
    static constexpr int PIECES = COLUMNS * CHANNELS / PIECE;
    Words<T, PIECE> pieces[PIECES];

    static DEVICE constexpr int width(Sizes sizes) { return OF_SOURCE ? SOURCE_W : TARGET_W; }

    // `from` points at column `first`. What lies outside the row, and all of a row that is not `inside`, is 0.
    DEVICE void read(const T* from, int first, bool inside, Sizes sizes = {}) {
        UNROLL for (int p = 0; p < PIECES; p++) {
            const int column = p * PIECE / CHANNELS;
            pieces[p] = {};
            if (inside & (u32(first + column) < width(sizes))) pieces[p].read(from + column * PIXEL);
        }
    }

    DEVICE void widen(float (&values)[COLUMNS][CHANNELS]) const {
        UNROLL for (int i = 0; i < COLUMNS * CHANNELS; i++)
            values[i / CHANNELS][i % CHANNELS] = pieces[i / PIECE][i % PIECE];
    }

    // finish(piece, its distance from `to`) applies the epilogue.
    template <class Finish>
    static DEVICE void write(T* to, int first, const float (&values)[COLUMNS][CHANNELS], Finish finish, Sizes sizes = {}) {
        UNROLL for (int p = 0; p < PIECES; p++) {
            const int column = p * PIECE / CHANNELS;
            Vec<float, PIECE> piece;
            UNROLL for (int i = 0; i < PIECE; i++) piece[i] = values[column + i / CHANNELS][i % CHANNELS];
            if ((!DYNAMIC && width(sizes) % COLUMNS == 0) || first + column < width(sizes))
                store(to + column * PIXEL, narrow<T>(finish(piece, column * PIXEL)));
        }
    }
};

using AxisW = Axis<AXIS_W>;
constexpr int TARGETS = STRIP * AxisW::up;  // columns of a strip, of which a row has STRIPS
using Window = Segment<SPAN, true, VEC, SOURCE_PIECE, SOURCE_PIXEL>;
using Strip = Segment<TARGETS, false, TARGET_VEC, TARGET_PIECE, TARGET_PIXEL>;

// Calls product(target column, window column, tap) for every term of one filter row. Where one strip covers
// the row, the padding is known at compile time and its terms are skipped.
template <class Product> DEVICE void for_each_term(Product product, Sizes sizes = {}) {
    UNROLL for (int tap = 0; tap < AxisW::taps; tap++)
        UNROLL for (int target = 0; target < TARGETS; target++) {
            const int source = AxisW::source(target, tap);
            if (source >= 0 && (DYNAMIC || STRIPS > 1 || u32(CORNER_W + source) < SOURCE_W))
                product(target, source, AxisW::stored(tap));
        }
}
