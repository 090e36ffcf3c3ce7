// What the three directions of a stem share. A stem is a 2D convolution whose x has only a few channels.

#include "block_order.h"
#include "buffer.h"
#include "conv/words.h"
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
    auto weight = [&](Location found) -> u32 { return load_or_zero<Bits>(w, found.offset, found.valid); };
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

// A copy to shared memory has two phases. An asynchronous copy needs only the first; otherwise the data waits in
// registers between them.
enum Phase { LOAD_GLOBAL, STORE_SHARED };

// Copies a table of runs of RUN elements, with consecutive threads on consecutive columns. A thread keeps its column,
// so only the row's part of an address is recomputed.
template <int ROWS, u32 COLUMNS, int RUN> struct Table {
    static constexpr u32 WIDTH = lesser(COLUMNS, THREADS);
    static constexpr int BATCHED = THREADS / WIDTH;
    using Run = typename Raw<sizeof(In) * RUN>::type;

    // cell(row, column, copy) calls copy(to, tensor, offset, valid).
#if HAS_ASYNC_COPY
    template <class Cell> DEVICE void copy(Phase, Cell cell) const {
        auto start = [](In* to, const In* tensor, auto offset, bool valid) { copy_async((Run*)to, tensor, offset, valid); };
        int first = threadIdx.x % THREADS / WIDTH;
        if (first >= BATCHED) return;
        _Pragma("unroll 1") for (u32 column = threadIdx.x % WIDTH; column < COLUMNS; column += THREADS)
            _Pragma("unroll 20") for (int row = 0; row < ROWS; row += BATCHED)
                if (row + BATCHED <= ROWS || first + row < ROWS) cell(first + row, column, start);
    }
#else
    Words<In, RUN> loaded[ceil_div(COLUMNS, THREADS)][ceil_div(ROWS, BATCHED)];

    template <class Cell> DEVICE void copy(Phase phase, Cell cell) {
        const int first = threadIdx.x % THREADS / WIDTH;
        UNROLL for (u32 left = 0; left < COLUMNS; left += THREADS)
            UNROLL for (int top = 0; top < ROWS; top += BATCHED) {
                const u32 column = left + threadIdx.x % WIDTH;
                const bool exists = (first < lesser(BATCHED, ROWS - top)) & (column < COLUMNS);
                auto& run = loaded[left / THREADS][top / BATCHED];
                cell(top + first, column, [&](In* to, const In* tensor, auto offset, bool valid) {
                    if (phase == LOAD_GLOBAL) run.read(tensor, offset, exists & valid);
                    else if (exists) run.write(to);
                });
            }
    }
#endif
};

// Calls work(i, stage) for i from 0 to count - 1, while the loads of fill(phase, i, stage) run STAGES - 1 ahead of it.
// Without asynchronous copies, the registers are one of two stages, and shared memory has the other.
#if HAS_ASYNC_COPY
constexpr u32 SHARED_STAGES = STAGES;

template <class Fill, class Work> DEVICE void pipeline(int count, Fill fill, Work work) {
    _Pragma("unroll 1") for (int i = 1 - STAGES; i < count; i++) {
        copy_wait<STAGES - 2>();
        __syncthreads();
        if (i + STAGES - 1 < count) fill(LOAD_GLOBAL, i + STAGES - 1, u32(i + STAGES - 1) % STAGES);
        copy_commit();
        if (i >= 0) work(i, u32(i) % STAGES);
    }
}
#else
constexpr u32 SHARED_STAGES = 1;

template <class Fill, class Work> DEVICE void pipeline(int count, Fill fill, Work work) {
    fill(LOAD_GLOBAL, 0, 0), copy_commit();
    _Pragma("unroll 1") for (int i = 0; i < count; i++) {
        fill(STORE_SHARED, i, 0);
        __syncthreads();
        if (i + 1 < count) fill(LOAD_GLOBAL, i + 1, 0);
        copy_commit();
        work(i, 0);
        __syncthreads();
    }
}
#endif
