// Depthwise convolution in all three directions.
//
// A thread owns VEC channels and a strip of columns, and slides down RUN steps of rows. It keeps the filter
// and the unfinished rows in registers, so it reads and converts each source row once. A block is LANES
// threads along the channels times PARTS along the units (image, run, strip), and processes REPEAT such jobs.
//
// Channels-last rows are read in place. The rows of a small channels-first plane are too short for that, so
// the block moves whole planes, or a band of one, through shared memory in 16-byte words: the source's if
// STAGED is 1, and the target's as well if it is 2.
//
// In the dynamic form, the host works out how a block divides the image, and passes that with the sizes.

#include "conv/thread_layout.h"
#include "conv/window.h"

using AxisH = Axis<AXIS_H>;
constexpr int TAPS = AxisH::taps * AxisW::taps;
constexpr int WORD = 16 / sizeof(T);
#define SOURCE_ROW (SOURCE_W * SOURCE_PIXEL)
#define TARGET_ROW (TARGET_W * TARGET_PIXEL)

// Where a unit begins in the source or the target, which may be in the padding.
struct Corner {
    T* address;
    int row, column;
};

// Reads as a Segment does, from a staged row whose alignment is not known. It takes whole words with no branch, then
// shifts and masks them. They may lie up to MARGIN elements outside what was staged.
template <int COLUMNS, bool OF_SOURCE> struct ShiftedSegment {
    static constexpr int PER_WORD = 4 / sizeof(T), WORDS = ceil_div(COLUMNS, PER_WORD);
    Words<T, PER_WORD> pieces[WORDS];

    DEVICE void read(const T* from, int first, bool inside, Sizes sizes) {
        const int width = OF_SOURCE ? SOURCE_W : TARGET_W;
        const u32 at = inside & (first > -COLUMNS) & (first < width) ? (const char*)from - dynamic_shared() : 0;
        const u32* words = (const u32*)(dynamic_shared() + (at & ~3));
        UNROLL for (int w = 0; w < WORDS; w++) {
            u32 mask = 0;
            UNROLL for (int e = 0; e < PER_WORD; e++)
                if (u32(first + w * PER_WORD + e) < width) mask |= PER_WORD == 1 ? ~0u : 0xFFFFu << 16 * e;
            const u64 high = PER_WORD == 2 && 2 * w + 1 < COLUMNS ? words[w + 1] : 0;
            const u32 word = (high << 32 | words[w]) >> (PER_WORD == 2 ? at % 4 * 8 : 0);
            pieces[w].words[0] = word & mask & -u32(inside);
        }
    }

    DEVICE void widen(float (&values)[COLUMNS][1]) const {
        UNROLL for (int i = 0; i < COLUMNS; i++) values[i][0] = pieces[i / PER_WORD][i % PER_WORD];
    }
};

#if DYNAMIC && STAGED
using SourceRow = ShiftedSegment<SPAN, true>;
#else
using SourceRow = Window;
#endif
#if DYNAMIC && STAGED == 2
using GradientRow = ShiftedSegment<TARGETS, false>;
#else
using GradientRow = Strip;
#endif

using Filter = float[AxisH::taps][AxisW::taps][VEC];
using Rows = float[AxisH::up][TARGETS][VEC];

// Calls step(index, window) for each step, with its source rows. They are loaded AHEAD steps early.
template <class Step> DEVICE void slide(Sizes sizes, const Corner& source, Step step) {
    SIZED int STEPS = RUN + SLOTS - 1;  // a target row is finished SLOTS - 1 steps after it was begun
    SourceRow ahead[AHEAD][AxisH::down];
    auto load_global = [&](SourceRow (&rows)[AxisH::down], int index) {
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

// finish(piece, its distance from the target's corner) applies the epilogue.
template <class Finish>
DEVICE void convolve(Sizes sizes, const Corner& source, const Corner& target, const Filter& filter, Finish finish) {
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
            UNROLL for (int u = 0; u < AxisH::up; u++) {
                const int row = (step - age) * AxisH::up + u;
                if ((!DYNAMIC && RUNS * RUN * AxisH::up == TARGET_H) || target.row + row < TARGET_H)
                    Strip::write(
                        target.address + row * TARGET_ROW, target.column, sums[age][u],
                        [&](const auto& piece, Index distance) { return finish(piece, row * TARGET_ROW + distance); }, sizes);
            }
        }
    });
}

DEVICE void correlate(Sizes sizes, const Corner& source, const Corner& target, Filter& sums) {
    GradientRow ahead[AHEAD];
    auto load_global = [&](GradientRow& strip, int row) {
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

// `count` neighbouring elements of a tensor of `size`, copied to shared memory with the same alignment in a 16-byte word.
struct SharedCopy {
    T* tensor;
    Index size;
    T* shared;
    Index start;
    int count;

    DEVICE int lead() const { return start & (WORD - 1); }
    DEVICE T* at(Index offset) const { return shared + lead() + int(offset - start); }

    DEVICE void fetch() const {
        using Word = Vec<u32, 4>;
        const Index origin = start - lead();
        const T* from = tensor + origin;
        // A tensor's last word may not be whole.
        const int end = lead() + count, whole = size % WORD ? lesser<Index>(end, size - size % WORD - origin) : end;
#if HAS_ASYNC_COPY
        _Pragma("unroll 4") for (int i = int(threadIdx.x) * WORD; i < whole; i += THREADS * WORD)
            copy_async((Word*)(shared + i), (const Word*)(from + i));
#else  // the copies go through registers, four at a time
        constexpr int PITCH = THREADS * WORD;
        _Pragma("unroll 1") for (int i = int(threadIdx.x) * WORD; i < whole; i += 4 * PITCH) {
            Word words[4];
            UNROLL for (int k = 0; k < 4; k++) words[k] = load_or_zero((const Word*)(from + i + k * PITCH), i + k * PITCH < whole);
            copy_commit();
            UNROLL for (int k = 0; k < 4; k++) if (i + k * PITCH < whole) *(Word*)(shared + i + k * PITCH) = words[k];
        }
#endif
        if (int i = whole + threadIdx.x; size % WORD && i < end) shared[i] = from[i];
    }

    DEVICE void write_back() const {
        const T* from = at(start);
        T* to = tensor + start;
        const int head = lesser(count, int(-start & (WORD - 1))), tail = count - (count - head) % WORD;
        _Pragma("unroll 4") for (int i = head + int(threadIdx.x) * WORD; i < tail; i += THREADS * WORD)
            store(to + i, load<WORD>(from + i));
        if (int i = threadIdx.x; i < head) to[i] = from[i];
        if (int i = tail + threadIdx.x; i < count) to[i] = from[i];
    }
};

// The rows from `first`, `rows` of them, in each of `planes` planes: whole planes, unless there is one band.
DEVICE SharedCopy band(Sizes sizes, T* tensor, int height, int width, T* shared, Index plane, int planes, int first, int rows) {
    const int top = BANDS == 1 ? 0 : lesser(greater(first, 0), height);
    const int bottom = BANDS == 1 ? planes * height : lesser(greater(first + rows, 0), height);
    return {tensor, Index(N) * C * height * width, shared, (plane * height + top) * width, (bottom - top) * width};
}

KERNEL BOUNDS(THREADS, RESIDENT)
finfarm_conv_depthwise(T* sources, Weight* filters, T* targets EPILOGUE_PARAMETERS SIZE_PARAMETERS) {
    const Sizes sizes{SIZE_ARGUMENTS};
    SIZED Index SOURCE_PLANE = Index(SOURCE_H) * SOURCE_W, TARGET_PLANE = Index(TARGET_H) * TARGET_W;
    const Epilogue epilogue{EPILOGUE_ARGUMENTS};
    const int lane = channel_index(sizes), part = pixel_index(sizes);
    const int first_channel = blockIdx.x % CHUNKS * (LANES * VEC), split = blockIdx.x / CHUNKS;
    const int channels = lesser(LANES * VEC, C - first_channel), channel = first_channel + lane * VEC;
    const bool working = part < PARTS && lane * VEC < channels;
    T* shared = (T*)dynamic_shared() + MARGIN;

    Filter filter = {};
    await_earlier();
#if !WEIGHT_GRADIENT
    // A thread's filters are far from its neighbour's, so the block fetches them together.
    const SharedCopy weights{filters, Index(C) * TAPS, shared + FILTER_AT, Index(first_channel) * TAPS, channels * TAPS};
    weights.fetch();
    const auto channel_bias = epilogue.load_bias<VEC>(channel);
#endif

    _Pragma("unroll 1") for (int iteration = 0; iteration < REPEAT; iteration++) {
        const u32 job = split * REPEAT + iteration, unit = job * PARTS + part;
        if (job * PARTS >= u32(N) * RUNS * STRIPS) break;
        const int strip = unit % STRIPS, run = unit / STRIPS % RUNS, n = STAGED ? job / BANDS : unit / STRIPS / RUNS;
        Corner source{sources, run * RUN * AxisH::down + CORNER_H, strip * STRIP * AxisW::down + CORNER_W};
        Corner target{targets, run * RUN * AxisH::up, strip * TARGETS};
        const Index source_at = (Index(n) * C + (CHANNELS_LAST ? 0 : channel)) * SOURCE_PLANE +
                                (CHANNELS_LAST ? channel : 0) + source.row * SOURCE_ROW + source.column * SOURCE_PIXEL;
        const Index target_at = (Index(n) * C + (CHANNELS_LAST ? 0 : channel)) * TARGET_PLANE +
                                (CHANNELS_LAST ? channel : 0) + target.row * TARGET_ROW + target.column * TARGET_PIXEL;
#if STAGED
        const Index plane = Index(n) * C + first_channel;
        const int top = job % BANDS * BAND;  // in steps
        const auto source_band = band(sizes, sources, SOURCE_H, SOURCE_W, shared, plane, channels,
                                      top * AxisH::down + CORNER_H, (BAND - RUN) * AxisH::down + RUN_ROWS);
        const auto target_band =
            band(sizes, targets, TARGET_H, TARGET_W, shared + TARGET_AT, plane, channels, top * AxisH::up, BAND * AxisH::up);
        source_band.fetch();
        if (STAGED == 2 && WEIGHT_GRADIENT) target_band.fetch();
        source.address = source_band.at(source_at);
        target.address = STAGED == 2 ? target_band.at(target_at) : targets + target_at;
#else
        source.address += source_at;
        target.address += target_at;
#endif
        if (STAGED || (iteration == 0 && !WEIGHT_GRADIENT)) {
            copy_commit();
            copy_wait<0>();
            __syncthreads();
        }
        if (working && n < N) {
#if WEIGHT_GRADIENT
            correlate(sizes, source, target, filter);
#else
            const T* own = weights.at(Index(channel) * TAPS);
            UNROLL for (int i = 0; i < TAPS; i++) {
                Words<T, VEC> piece;
                piece.read(own + i * VEC);
                UNROLL for (int j = 0; j < VEC; j++) {
                    const int tap = (i * VEC + j) % TAPS;
                    filter[tap / AxisW::taps][tap % AxisW::taps][(i * VEC + j) / TAPS] = piece[j];
                }
            }
            convolve(sizes, source, target, filter, [&](const Vec<float, TARGET_PIECE>& piece, Index distance) {
#if FUSED
                return epilogue.apply(piece, {channel_bias, epilogue.load_residual<TARGET_PIECE>(target_at + distance)});
#else
                return piece;
#endif
            });
#endif
        }
#if STAGED
        if (STAGED == 2 || REPEAT > 1) __syncthreads();
        if (STAGED == 2 && !WEIGHT_GRADIENT) target_band.write_back();
#endif
    }
#if WEIGHT_GRADIENT
    filters += (Index(split) * C + first_channel) * TAPS;
    UNROLL for (int r = 0; r < AxisH::taps; r++)
        reduce_parts(filter[r], [&](int lane, int s, int v, float total) {
            if (lane * VEC < channels) filters[(lane * VEC + v) * TAPS + r * AxisW::taps + s] = total;
        }, sizes);
#endif
}
