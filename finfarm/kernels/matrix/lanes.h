// The lane layout of fragments and sums, for kernels that fill fragments word by word and permute their columns.
//
// A lane holds LANE_LINES of a fragment's 16 lines, with LINE_WORDS words of each. Of a tile's sums it holds the same
// rows, and LANE_COLUMNS columns. OWNERS lanes share a row, and a column's rank is its index among its owner's columns.

#include "matrix/tile.h"

DEVICE u32 lane() { return threadIdx.x % WAVE; }

#if HAS_MMA
constexpr u32 LANE_LINES = 2, WORD_STEP = 4;
DEVICE u32 lane_line(u32 h) { return lane() / 4 + 8 * h; }
DEVICE u32 depth_word(u32 j) { return lane() % 4 + j * WORD_STEP; }
DEVICE constexpr u32 word_index(bool is_b, u32 h, u32 j) { return is_b ? 2 * h + j : h + 2 * j; }
DEVICE constexpr u32 sum_index(u32 h, u32 rank) { return rank % 2 + 2 * h + rank / 2 * 4; }
DEVICE u32 owner_of(u32 column) { return column % 8 / 2; }
DEVICE u32 rank_of(u32 column) { return column % 2 + column / 8 * 2; }
#else
constexpr u32 LANE_LINES = 1, WORD_STEP = 1;
DEVICE u32 lane_line(u32) { return lane() % 16; }
DEVICE u32 depth_word(u32 j) { return lane() / 16 * FRAGMENT_WORDS % (FRAGMENT_BYTES / 4) + j * WORD_STEP; }
DEVICE constexpr u32 word_index(bool, u32, u32 j) { return j; }
DEVICE constexpr u32 sum_index(u32, u32 rank) { return rank; }
DEVICE u32 owner_of(u32 column) { return SUM_RUN == 1 ? column % 2 : column / SUMS; }
DEVICE u32 rank_of(u32 column) { return SUM_RUN == 1 ? column / 2 : column % SUMS; }
#endif

constexpr u32 LINE_WORDS = FRAGMENT_WORDS / LANE_LINES, LANE_COLUMNS = SUMS / LANE_LINES, OWNERS = 16 / LANE_COLUMNS;
DEVICE u32 owner() { return owner_of(sum_column(0)); }

// A fragment from word(h, j), the j-th word of this lane's h-th line.
template <bool IS_B, class Word> DEVICE Fragment gather_fragment(Word word) {
    Fragment fragment;
    UNROLL for (u32 h = 0; h < LANE_LINES; h++)
        UNROLL for (u32 j = 0; j < LINE_WORDS; j++) fragment[word_index(IS_B, h, j)] = word(h, j);
    return fragment;
}
