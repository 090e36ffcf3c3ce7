// What the three directions of a stem share. A stem is a 2D convolution whose x has only a few channels.

#include "matrix/lanes.h"

using In = ELEMENT;
using Bits = unsigned short;
constexpr u32 THREADS = WAVES * WAVE, DEPTH = FRAGMENT_BYTES / sizeof(In);

// An image of x is PLANES planes, with PIXEL elements to a pixel.
constexpr int PIXEL = X_LAST ? GROUP_C : 1, PLANES = GROUP_C / PIXEL, X_ROW = IMAGE_W * PIXEL;
constexpr int X_IMAGE = PLANES * IMAGE_H * X_ROW, Y_IMAGE = GROUP_K * OUT_H * OUT_W;

DEVICE u32 wave() { return threadIdx.x / WAVE % WAVES; }

// Offsets are signed, which lets a compiler move their constant parts into the instructions.
DEVICE int y_offset(int k, int row, int column) {
    return Y_LAST ? (row * OUT_W + column) * GROUP_K + k : (k * OUT_H + row) * OUT_W + column;
}

// An element's offset in a tensor, and whether it is there.
struct Location { int offset; bool valid; };

// The weight for the element that lies `along` elements into a row of the filter, in one of x's planes.
DEVICE Location weight_location(u32 k, u32 plane, u32 row, u32 along) {
    u32 c = plane + along % PIXEL, tap = row * FILTER_W + along / PIXEL;
    u32 within = W_LAST ? tap * GROUP_C + c : c * (FILTER_H * FILTER_W) + tap;
    return {int(k * (GROUP_C * FILTER_H * FILTER_W) + within), k < GROUP_K && row < FILTER_H && along < FILTER_W * PIXEL};
}

// Stores COUNT fragments of weights as [fragment][lane]. locate(fragment, line, depth) finds each weight.
template <u32 COUNT, bool IS_B, class Locate> DEVICE void stage_weights(Fragment* to, const In* w, Locate locate) {
    constexpr u32 BATCHED = lesser<u32>(ceil_div(COUNT, WAVES), 16 / FRAGMENT_WORDS);  // loads in flight at once
    auto weight = [&](Location found) -> u32 { return load_or_zero((const Bits*)w + found.offset, found.valid); };
    _Pragma("unroll 1") for (u32 first = wave(); first < COUNT; first += BATCHED * WAVES) {
        Fragment held[BATCHED];
        UNROLL for (u32 i = 0; i < BATCHED; i++)
            held[i] = gather_fragment<IS_B>([&](u32 h, u32 j) {
                u32 f = first + i * WAVES, line = lane_line(h), depth = 2 * depth_word(j);
                return weight(locate(f, line, depth)) | weight(locate(f, line, depth + 1)) << 16;
            });
        UNROLL for (u32 i = 0; i < BATCHED; i++)
            if (first + i * WAVES < COUNT) store(to[(first + i * WAVES) * WAVE + lane()].at, held[i]);
    }
}

template <int COUNT> DEVICE void copy_run(In* to, const In* from, bool valid) {
    using Run = typename Raw<sizeof(In) * COUNT>::type;
    copy_async((Run*)to, (const Run*)from, valid);
}

// Calls copy(row, column) for each cell of a table, with consecutive threads on consecutive columns. A thread
// keeps its column, so only the row's part of an address is recomputed.
template <int ROWS, u32 COLUMNS, class Copy> DEVICE void for_each_cell(Copy copy) {
    constexpr u32 WIDTH = lesser(COLUMNS, THREADS);
    constexpr int BATCHED = THREADS / WIDTH;
    int first = threadIdx.x % THREADS / WIDTH;
    if (first >= BATCHED) return;
    _Pragma("unroll 1") for (u32 column = threadIdx.x % WIDTH; column < COLUMNS; column += THREADS)
        _Pragma("unroll 20") for (int row = 0; row < ROWS; row += BATCHED)
            if (row + BATCHED <= ROWS || first + row < ROWS) copy(first + row, column);
}

// Calls work(i, stage) for i from 0 to count - 1, while fill(i, stage) runs STAGES - 1 ahead of it.
template <class Fill, class Work> DEVICE void pipeline(int count, Fill fill, Work work) {
    _Pragma("unroll 1") for (int i = 1 - STAGES; i < count; i++) {
        copy_wait<STAGES - 2>();
        __syncthreads();
        if (i + STAGES - 1 < count) fill(i + STAGES - 1, u32(i + STAGES - 1) % STAGES);
        copy_commit();
        if (i >= 0) work(i, u32(i) % STAGES);
    }
}
