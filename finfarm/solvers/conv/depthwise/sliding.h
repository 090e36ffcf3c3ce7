// One thread's work: it slides its window down a run of rows, and convolves or correlates.

#include "conv/window.h"

using AxisH = Axis<AXIS_H>;
constexpr int TAPS = AxisH::taps * AxisW::taps;
#define SOURCE_ROW (SOURCE_W * SOURCE_PIXEL)
#define TARGET_ROW (TARGET_W * TARGET_PIXEL)

// Reads as a Segment does, from a staged row whose alignment is not known. It takes whole words with no branch, then
// shifts and masks them. They may lie up to MARGIN elements outside what was staged. Shared memory starts with that
// many zeros, which stand in for the rows of the padding.
template <int COLUMNS, bool OF_SOURCE> struct ShiftedSegment {
    static constexpr int PER_WORD = 4 / sizeof(T), WORDS = ceil_div(COLUMNS, PER_WORD);
    Words<T, PER_WORD> pieces[WORDS];

    // `from` counts elements of shared memory.
    DEVICE void read(int from, int first, bool inside, Sizes sizes) {
        const int width = OF_SOURCE ? SOURCE_W : TARGET_W;
        const u32 at = inside & (u32(first + COLUMNS) < width + COLUMNS) ? from * sizeof(T) : 0;
        const u32* words = (const u32*)(dynamic_shared() + (at & ~3));
        UNROLL for (int w = 0; w < WORDS; w++) {
            u32 mask = 0;
            UNROLL for (int e = 0; e < PER_WORD; e++)
                if (u32(first + w * PER_WORD + e) < width) mask |= PER_WORD == 1 ? ~0u : 0xFFFFu << 16 * e;
            const u64 high = PER_WORD == 2 && 2 * w + 1 < COLUMNS ? words[w + 1] : 0;
            pieces[w].words[0] = (high << 32 | words[w]) >> (PER_WORD == 2 ? at * 8 % 32 : 0) & mask;
        }
    }

    DEVICE void widen(float (&values)[COLUMNS][1]) const {
        UNROLL for (int i = 0; i < COLUMNS; i++) values[i][0] = pieces[i / PER_WORD][i % PER_WORD];
    }
};

// Where a unit begins in the source or the target, which may be in the padding, and the Row that reads from there.
template <class Segment> struct Corner {
    using Row = Segment;
    T* address;
    int row, column;

    DEVICE void start_at(T* first) { address = first; }
};
template <int COLUMNS, bool OF_SOURCE> struct ShiftedCorner {
    using Row = ShiftedSegment<COLUMNS, OF_SOURCE>;
    int address, row, column;

    DEVICE void start_at(T* first) { address = first - (T*)dynamic_shared(); }
};

#if DYNAMIC && STAGED
using Source = ShiftedCorner<SPAN, true>;
#else
using Source = Corner<Window>;
#endif
#if DYNAMIC && STAGED == 2
using Target = ShiftedCorner<TARGETS, false>;
#else
using Target = Corner<Strip>;
#endif

using Filter = float[AxisH::taps][AxisW::taps][VEC];
using Rows = float[AxisH::up][TARGETS][VEC];

// Calls step(index, window) for each step, with its source rows. They are loaded AHEAD steps early.
template <class Step> DEVICE void slide(Sizes sizes, const Source& source, Step step) {
    SIZED int STEPS = RUN + SLOTS - 1;  // a target row is finished SLOTS - 1 steps after it was begun
    Source::Row ahead[AHEAD][AxisH::down];
    auto load_global = [&](Source::Row (&rows)[AxisH::down], int index) {
        UNROLL for (int i = 0; i < AxisH::down; i++) {
            const int row = index * AxisH::down + i;
            const bool inside = row < RUN_ROWS && u32(source.row + row) < SOURCE_H;
            rows[i].read(source.address + row * SOURCE_ROW, source.column, inside, sizes);
        }
    };
    UNROLL for (int a = 0; a < AHEAD; a++) load_global(ahead[a], a);
    _Pragma("unroll 1") for (int first = 0; first < STEPS; first += UNROLLED)
        UNROLL for (int a = 0; a < UNROLLED; a++) {
            float window[AxisH::down][SPAN][VEC];
            UNROLL for (int i = 0; i < AxisH::down; i++) ahead[a % AHEAD][i].widen(window[i]);
            load_global(ahead[a % AHEAD], first + a + AHEAD);
            step(first + a, a % AHEAD, window);
        }
}

// Calls product(target row, window row, filter row) for the terms added `age` steps after a target row was begun.
template <class Product> DEVICE void for_each_row(int age, Product product) {
    UNROLL for (int target = 0; target < AxisH::up; target++)
        UNROLL for (int tap = 0; tap < AxisH::taps; tap++) {
            const int source = AxisH::source(target, tap);
            if (source >= 0 && source / AxisH::down == age) product(target, source % AxisH::down, AxisH::stored(tap));
        }
}

// Calls write(row of the run, its sums) for each target row, even one past the image's last.
template <class Write> DEVICE void convolve(Sizes sizes, const Source& source, const Filter& filter, Write write) {
    Rows sums[SLOTS] = {};  // by age; each moves up a slot with its next multiply-add, so moving is free
    slide(sizes, source, [&](int step, int, const auto& window) {
        UNROLL for (int age = SLOTS - 1; age >= 0; age--) {
            if (u32(step - age) >= RUN) continue;
            UNROLL for (int u = 0; u < AxisH::up; u++)
                UNROLL for (int t = 0; t < TARGETS; t++)
                    UNROLL for (int v = 0; v < VEC; v++) sums[age][u][t][v] = age ? sums[age - 1][u][t][v] : 0;
            for_each_row(age, [&](int u, int i, int r) {
                for_each_term([&](int t, int j, int s) {
                    UNROLL for (int v = 0; v < VEC; v++) sums[age][u][t][v] += filter[r][s][v] * window[i][j][v];
                });
            });
            if (age < SLOTS - 1) continue;
            UNROLL for (int u = 0; u < AxisH::up; u++) write((step - age) * AxisH::up + u, sums[age][u]);
        }
    });
}

DEVICE void correlate(Sizes sizes, const Source& source, const Target& target, Filter& sums) {
    Target::Row ahead[AHEAD];
    auto load_global = [&](Target::Row& strip, int row) {
        strip.read(target.address + row * TARGET_ROW, target.column, row < RUN && target.row + row < TARGET_H, sizes);
    };
    UNROLL for (int a = 0; a < AHEAD; a++) load_global(ahead[a], a);
    float dy[SLOTS][TARGETS][VEC] = {};  // by age
    slide(sizes, source, [&](int step, int a, const auto& window) {
        UNROLL for (int age = SLOTS - 1; age > 0; age--)
            UNROLL for (int t = 0; t < TARGETS; t++)
                UNROLL for (int v = 0; v < VEC; v++) dy[age][t][v] = dy[age - 1][t][v];
        ahead[a].widen(dy[0]);
        load_global(ahead[a], step + AHEAD);
        UNROLL for (int age = 0; age < SLOTS; age++) {
            if (u32(step - age) >= RUN) continue;
            for_each_row(age, [&](int, int i, int r) {
                for_each_term([&](int t, int j, int s) {
                    UNROLL for (int v = 0; v < VEC; v++) sums[r][s][v] += dy[age][t][v] * window[i][j][v];
                });
            });
        }
    });
}
