// Boxes of pixels in shared memory, for convolutions that load each pixel once and use it for every tap.
//
// A box has four axes: image, depth, height and width. A tile is a box of outputs, and a patch is the box of inputs
// that a tile reads. Shared memory holds [chunk][pixel], where a chunk is 16 bytes of channels, so a tap is only
// a constant added to an address, and any eight neighbouring pixels lie in different banks.
//
// Strides are folded into the channels: the pixels of x in one cell of stride × stride count as one pixel with that
// many times the channels. This leaves a stride of 1, and gives a first layer's three channels a useful depth.

#include "matrix/tile.h"

using In = ELEMENT;
using Out = RESULT;
using Offset = OFFSET;
constexpr int CHUNK = 16 / sizeof(In), THREADS = WAVES_DOWN * WAVES_ACROSS * WAVE;
using Chunk = Vec<u32, 4>;

// One axis. The folded filter has `taps`, and the real one begins `shift` into it. A patch begins `lead` before
// its tile, and the first tap reads `skew` into the patch.
struct Span { int x, y, filter, stride, shift, taps, dilation, lead, skew, tile, patch; };
DEVICE constexpr Span span(int axis) {
    return axis == 0 ? Span{SPAN_0} : axis == 1 ? Span{SPAN_1} : axis == 2 ? Span{SPAN_2} : Span{SPAN_3};
}
constexpr u32 TAPS = span(1).taps * span(2).taps * span(3).taps;
constexpr u32 TILE_PIXELS = span(0).tile * span(1).tile * span(2).tile * span(3).tile;
constexpr u32 PATCH_PIXELS = span(0).patch * span(1).patch * span(2).patch * span(3).patch;

// The tiles cover dx in backward data, else y or dy.
DEVICE constexpr u32 tiles(int axis) {
    return ceil_div(BACKWARD_DATA ? ceil_div(span(axis).x, span(axis).stride) : span(axis).y, span(axis).tile);
}
constexpr u32 TILES = tiles(0) * tiles(1) * tiles(2) * tiles(3);

struct Coordinates { int at[4]; };

// Splits an index by axis, the last fastest, where an axis has size(axis) places.
template <class Size> DEVICE Coordinates split(u32 index, Size size) {
    Coordinates coordinates;
    UNROLL for (int axis = 3; axis > 0; axis--) coordinates.at[axis] = index % size(axis), index /= size(axis);
    coordinates.at[0] = size(0) == 1 ? 0 : index;
    return coordinates;
}
template <bool PATCH> DEVICE Coordinates in_box(u32 pixel) {
    return split(pixel, [](int axis) { return u32(PATCH ? span(axis).patch : span(axis).tile); });
}
DEVICE Coordinates in_filter(u32 tap) { return split(tap, [](int axis) { return u32(span(axis).taps); }); }
DEVICE Coordinates in_cell(u32 index) { return split(index, [](int axis) { return u32(span(axis).stride); }); }

// The patch's pixel that a tile's pixel reads at the first tap, and how much further on it reads at another.
// Pixels past the tile's end read the same as its first pixel.
DEVICE int patch_pixel(u32 pixel) {
    Coordinates coordinates = in_box<false>(pixel < TILE_PIXELS ? pixel : 0);
    int index = 0;
    UNROLL for (int axis = 0; axis < 4; axis++) index = index * span(axis).patch + coordinates.at[axis] + span(axis).skew;
    return index;
}
DEVICE int tap_distance(u32 tap) {
    Coordinates coordinates = in_filter(tap);
    int index = 0;
    UNROLL for (int axis = 1; axis < 4; axis++) index = index * span(axis).patch + coordinates.at[axis] * span(axis).dilation;
    return index;
}

// An element's offset in a tensor, and whether it is there.
struct Location { Offset offset; bool valid; };

// One group's part of x, folded, or of y. RUN elements move at once: channels if LAST, else pixels of a row.
template <bool IS_X> struct Side {
    static constexpr bool LAST = IS_X ? X_LAST : Y_LAST;
    static constexpr int RUN = IS_X ? X_RUN : Y_RUN;
    static DEVICE constexpr int real(int axis) { return IS_X ? span(axis).x : span(axis).y; }
    static DEVICE constexpr int fold(int axis) { return IS_X ? span(axis).stride : 1; }
    static DEVICE constexpr int size(int axis) { return ceil_div(real(axis), fold(axis)); }
    static constexpr u32 REAL_CHANNELS = IS_X ? GROUP_C : GROUP_K;
    static constexpr u32 CHANNELS = REAL_CHANNELS * fold(1) * fold(2) * fold(3);
    static constexpr Offset PLANE = Offset(real(1)) * real(2) * real(3), WIDTH = GROUPS * REAL_CHANNELS;
    static constexpr Offset PIXEL_STRIDE = LAST ? WIDTH : 1, CHANNEL_STRIDE = LAST ? 1 : PLANE;

    Coordinates coordinates;
    Location pixel = {0, true};

    // A pixel of the tile with this index, or of its patch.
    template <bool PATCH> static DEVICE Side of(u32 group, u32 tile, u32 index) {
        Coordinates corner = split(tile, [](int axis) { return tiles(axis); });
        Side side = {in_box<PATCH>(index)};
        UNROLL for (int axis = 0; axis < 4; axis++) {
            int at = side.coordinates.at[axis] += corner.at[axis] * span(axis).tile - (PATCH ? span(axis).lead : 0);
            bool whole = !(PATCH && axis) && size(axis) % span(axis).tile == 0;
            side.pixel.valid &= whole || u32(at) < u32(size(axis));
            if (axis) side.pixel.offset = side.pixel.offset * real(axis) + at * fold(axis);
        }
        side.pixel.offset = side.coordinates.at[0] * (PLANE * WIDTH) + side.pixel.offset * PIXEL_STRIDE +
                            Offset(group * REAL_CHANNELS) * CHANNEL_STRIDE;
        return side;
    }

    // Channels come in blocks of BLOCK, so the last block may run past them.
    template <int BLOCK> DEVICE Location channel(u32 index) const {
        bool valid = pixel.valid && (CHANNELS % BLOCK == 0 || index < CHANNELS);
        if (CHANNELS == REAL_CHANNELS) return {pixel.offset + Offset(index) * CHANNEL_STRIDE, valid};
        Coordinates cell = in_cell(index / REAL_CHANNELS);
        Offset within = 0;
        UNROLL for (int axis = 1; axis < 4; axis++) {
            within = within * real(axis) + cell.at[axis];
            valid &= real(axis) % fold(axis) == 0 || coordinates.at[axis] * fold(axis) + cell.at[axis] < real(axis);
        }
        return {pixel.offset + within * PIXEL_STRIDE + Offset(index % REAL_CHANNELS) * CHANNEL_STRIDE, valid};
    }
};

// The element of w for one of y's channels, a folded tap and a folded channel of x.
DEVICE Location filter_location(u32 group, u32 k, u32 tap, u32 channel) {
    constexpr Offset SIZE = span(1).filter * span(2).filter * span(3).filter;
    Coordinates folded = in_filter(tap), cell = in_cell(channel / GROUP_C);
    bool valid = k < GROUP_K && tap < TAPS && channel < Side<true>::CHANNELS;
    Offset position = 0, c = channel % GROUP_C;
    UNROLL for (int axis = 1; axis < 4; axis++) {
        int at = folded.at[axis] * span(axis).stride + cell.at[axis] - span(axis).shift;
        valid &= u32(at) < u32(span(axis).filter);
        position = position * span(axis).filter + at;
    }
    Offset within = W_LAST ? position * GROUP_C + c : c * SIZE + position;
    return {Offset(group * GROUP_K + k) * (SIZE * GROUP_C) + within, valid};
}

template <int BITS> struct Word { using type = u32; };
template <> struct Word<16> { using type = unsigned short; };
template <> struct Word<8> { using type = unsigned char; };

// Without asynchronous copies, the next loads wait in registers during a multiplication, if there is room for them
// and their addresses beside the sums and the fragments.
template <class Sums> DEVICE constexpr bool prefetches(int held_bytes) {
#if HAS_ASYNC_COPY
    return false;
#else
    return (sizeof(Sums) + 2 * (sizeof(typename Sums::A) + sizeof(typename Sums::B)) + 2 * held_bytes) / 4 <= 240;
#endif
}

// COUNT chunks of a tile or a patch of `Tensor`, with room for SLOTS pixels. Padding is zero.
template <class Tensor, bool PATCH, int COUNT, u32 SLOTS> struct Box {
    static constexpr u32 PIXELS = PATCH ? PATCH_PIXELS : TILE_PIXELS;
    // The chunks of a pixel are written together, so each begins in other banks.
    static constexpr int PITCH = ceil_div(SLOTS, 8) * 8 + greater(8 / COUNT, 1), SIZE = COUNT * PITCH;
    Chunk* chunks;

    DEVICE const In* at(int pixel, u32 channel) const {
        return (const In*)(chunks + channel / CHUNK * PITCH + pixel) + channel % CHUNK;
    }

    DEVICE void fill(const In* tensor, u32 group, u32 tile, u32 first_channel) const {
        if constexpr (WHOLE_CHUNKS) copy(tensor, group, tile, first_channel);
        else gather(tensor, group, tile, first_channel);
    }

    // `fill` in two halves, with the chunks in registers between them.
    static constexpr bool WHOLE_CHUNKS = Tensor::LAST && Tensor::RUN == CHUNK;
    using Held = Vec<Chunk, ceil_div(SLOTS * COUNT, THREADS)>;

    DEVICE void fetch(Held& held, const In* tensor, u32 group, u32 tile, u32 first_channel) const {
        UNROLL for (u32 first = 0; first < SLOTS * COUNT; first += THREADS) {
            u32 i = first + threadIdx.x % THREADS;
            Location location = locate(group, tile, i / COUNT).template channel<COUNT * CHUNK>(first_channel + i % COUNT * CHUNK);
            held[first / THREADS] = load_or_zero((const Chunk*)(tensor + location.offset), location.valid && i < SLOTS * COUNT);
        }
    }

    DEVICE void store_shared(const Held& held) const {
        UNROLL for (u32 first = 0; first < SLOTS * COUNT; first += THREADS)
            if (u32 i = first + threadIdx.x % THREADS; i < SLOTS * COUNT)
                store(chunks[i % COUNT * PITCH + i / COUNT].at, held[first / THREADS]);
    }

  private:
    static DEVICE Tensor locate(u32 group, u32 tile, u32 pixel) {
        Tensor found = Tensor::template of<PATCH>(group, tile, pixel);
        found.pixel.valid &= SLOTS == PIXELS || pixel < PIXELS;
        return found;
    }

    DEVICE void copy(const In* tensor, u32 group, u32 tile, u32 first_channel) const {
        _Pragma("unroll 4") for (u32 i = threadIdx.x; i < SLOTS * COUNT; i += THREADS) {
            u32 pixel = i / COUNT, chunk = i % COUNT;
            Location location = locate(group, tile, pixel).template channel<COUNT * CHUNK>(first_channel + chunk * CHUNK);
            copy_async(chunks + chunk * PITCH + pixel, (const Chunk*)(tensor + location.offset), location.valid);
        }
    }

    // A thread reads a few pixels, one channel after another, and writes whole chunks: the change of layout.
    // It issues about 32 loads before it waits for any.
    DEVICE void gather(const In* tensor, u32 group, u32 tile, u32 first_channel) const {
        constexpr u32 RUN = Tensor::LAST ? 1 : Tensor::RUN, RUNS = SLOTS / RUN, CHUNKS_PER_PASS = lesser(COUNT, 32 / CHUNK);
        constexpr u32 BATCH = lesser<u32>(32 / (CHUNKS_PER_PASS * CHUNK), ceil_div(RUNS, THREADS)), BITS = 8 * sizeof(In);
        using Bits = typename Word<RUN * BITS>::type;
        _Pragma("unroll 1") for (u32 first = threadIdx.x; first < RUNS; first += BATCH * THREADS)
            _Pragma("unroll 1") for (u32 first_chunk = 0; first_chunk < COUNT; first_chunk += CHUNKS_PER_PASS) {
                u32 held[BATCH][CHUNKS_PER_PASS * CHUNK];
                UNROLL for (u32 b = 0; b < BATCH; b++) {
                    Tensor pixel = locate(group, tile, (first + b * THREADS) * RUN);
                    pixel.pixel.valid &= first + b * THREADS < RUNS;
                    UNROLL for (u32 c = 0; c < CHUNKS_PER_PASS * CHUNK; c++) {
                        Location location = pixel.template channel<COUNT * CHUNK>(first_channel + first_chunk * CHUNK + c);
                        held[b][c] = load_or_zero((const Bits*)(tensor + location.offset), location.valid);
                    }
                }
                UNROLL for (u32 b = 0; b < BATCH; b++)
                    UNROLL for (u32 i = 0; i < CHUNKS_PER_PASS * RUN; i++) {
                        Chunk chunk = {};
                        UNROLL for (u32 c = 0; c < CHUNK; c++) {
                            u32 value = (held[b][i / RUN * CHUNK + c] >> i % RUN * BITS) & ~0u >> (32 - BITS);
                            chunk[c * BITS / 32] |= value << c * BITS % 32;
                        }
                        u32 run = first + b * THREADS;
                        if (run < RUNS) store(chunks[(first_chunk + i / RUN) * PITCH + run * RUN + i % RUN].at, chunk);
                    }
            }
    }
};

DEVICE u32 wave_down() { return threadIdx.x / WAVE / WAVES_ACROSS % WAVES_DOWN; }
DEVICE u32 wave_across() { return threadIdx.x / WAVE % WAVES_ACROSS; }
