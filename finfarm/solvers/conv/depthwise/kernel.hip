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
// Where that form stages both sides, forward and in backward data, its blocks are FLAT.

#include "conv/depthwise/sliding.h"

constexpr int WORD = 16 / sizeof(T);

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

// The dynamic form's staged rows follow two margins. This writes the first one's zeros, which a barrier must follow.
DEVICE T* behind_margins() {
    T* shared = (T*)dynamic_shared();
    _Pragma("unroll 1") for (u32 i = threadIdx.x; i < MARGIN; i += THREADS) shared[i] = T(0.0f);
    return shared + 2 * MARGIN;
}

#if FLAT
// No shape of block suits every plane, so here a block takes BLOCK_RUNS consecutive runs, whatever their planes, with
// a thread for each strip. Its source and its target are then each one stretch of whole rows.
KERNEL BOUNDS(THREADS, RESIDENT)
finfarm_conv_depthwise(T* sources, Weight* filters, T* targets EPILOGUE_PARAMETERS SIZE_PARAMETERS) {
    const Sizes sizes{SIZE_ARGUMENTS};
    const Epilogue epilogue{EPILOGUE_ARGUMENTS};
    const u32 planes = N * C, first = blockIdx.x * BLOCK_RUNS, last = lesser(first + BLOCK_RUNS, planes * RUNS) - 1;
    auto stretch = [&](T* tensor, T* shared, int height, int width, int step, int corner, int rows) {
        auto offset = [&](u32 run, int below) {
            return Index(run / RUNS * height + lesser(greater(int(run % RUNS) * step + corner + below, 0), height)) * width;
        };
        return SharedCopy{tensor, Index(planes * height * width), shared, offset(first, 0), offset(last, rows) - offset(first, 0)};
    };
    T* shared = behind_margins();
    const auto source_rows = stretch(sources, shared, SOURCE_H, SOURCE_W, RUN * AxisH::down, CORNER_H, RUN_ROWS);
    const u32 own = first + threadIdx.x / STRIPS;
    const int plane = own / RUNS, run = own % RUNS, strip = threadIdx.x % STRIPS, channel = u32(plane) % C;
    await_earlier();
    // These loads come first, or the compiler would put them behind the wait for the rows.
    Words<T, 1> taps[TAPS];
    UNROLL for (int i = 0; i < TAPS; i++) taps[i].read(filters + channel * TAPS + i);
    const auto channel_bias = epilogue.load_bias<1>(channel);
    source_rows.fetch();
    copy_commit();

    const auto target_rows = stretch(targets, shared + TARGET_AT, TARGET_H, TARGET_W, RUN * AxisH::up, 0, RUN * AxisH::up);
    Source source{{}, run * RUN * AxisH::down + CORNER_H, strip * STRIP * AxisW::down + CORNER_W};
    Target target{{}, run * RUN * AxisH::up, strip * TARGETS};
    const Index target_at = (plane * TARGET_H + target.row) * TARGET_W + target.column;
    source.start_at(source_rows.at((plane * SOURCE_H + source.row) * SOURCE_W + source.column));
    target.start_at(target_rows.at(target_at));
    copy_wait<0>();
    __syncthreads();

    Filter filter;
    UNROLL for (int i = 0; i < TAPS; i++) filter[i / AxisW::taps][i % AxisW::taps][0] = taps[i][0];
    // What lies outside the image goes to the second margin, which takes no branch.
    auto convolve_in_pieces = [&](auto piece) {
        constexpr int PIECE = sizeof(piece) / sizeof(float);
        convolve(sizes, source, filter, [&](int row, const auto& sums) {
            const int columns = row < TARGET_H - target.row ? TARGET_W - target.column : 0;
            const u32 bytes = (target.address + row * TARGET_W) * sizeof(T);
            UNROLL for (int t = 0; t < TARGETS; t += PIECE) {
                UNROLL for (int i = 0; i < PIECE; i++) piece[i] = sums[t + i][0];
#if FUSED
                const Index at = t < columns ? target_at + row * TARGET_W + t : 0;
                piece = epilogue.apply(piece, {channel_bias, epilogue.load_residual<PIECE>(at)});
#endif
                store((T*)(dynamic_shared() + (t < columns ? bytes : MARGIN * u32(sizeof(T)))) + t, narrow<T>(piece));
            }
        });
    };
    constexpr int PAIR = sizeof(T) == 2 && TARGETS % 2 == 0 ? 2 : 1;  // rows of even length are written in words
    if (own <= last && TARGET_W % PAIR == 0) convolve_in_pieces(Vec<float, PAIR>{});
    else if (own <= last) convolve_in_pieces(Vec<float, 1>{});
    __syncthreads();
    target_rows.write_back();
}
#else
#include "conv/thread_layout.h"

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
    T* shared = behind_margins();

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
        Source source{{}, run * RUN * AxisH::down + CORNER_H, strip * STRIP * AxisW::down + CORNER_W};
        Target target{{}, run * RUN * AxisH::up, strip * TARGETS};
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
        source.start_at(source_band.at(source_at));
        target.start_at(STAGED == 2 ? target_band.at(target_at) : targets + target_at);
#else
        source.start_at(sources + source_at);
        target.start_at(targets + target_at);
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
            convolve(sizes, source, filter, [&](int row, const auto& sums) {
                auto finish = [&](const Vec<float, TARGET_PIECE>& piece, Index distance) {
#if FUSED
                    const Index at = target_at + (row * TARGET_ROW + distance);
                    return epilogue.apply(piece, {channel_bias, epilogue.load_residual<TARGET_PIECE>(at)});
#else
                    return piece;
#endif
                };
                if ((!DYNAMIC && RUNS * RUN * AxisH::up == TARGET_H) || target.row + row < TARGET_H)
                    Strip::write(target.address + row * TARGET_ROW, target.column, sums, finish, sizes);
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
#endif
