// Boxes of pixels in shared memory, for convolutions that load each pixel once and use it for every tap.
//
// A box has four axes: image, depth, height and width. A tile is a box of outputs, and a patch is the box of inputs
// that a tile reads. A chunk is 16 bytes of channels. Shared memory holds [chunk][pixel] or [pixel][chunk], so a tap
// is only a constant added to an address, and any eight neighbouring pixels lie in different banks.
//
// Strides are folded into the channels: the pixels of x in one cell of stride × stride count as one pixel with that
// many times the channels. This leaves a stride of 1, and gives a first layer's three channels a useful depth.

#include "block_order.h"
#include "buffer.h"
#include "matrix/lanes.h"

using In = ELEMENT;
using Out = RESULT;
using Offset = OFFSET;
constexpr int CHUNK = 16 / sizeof(In), THREADS = WAVES_DOWN * WAVES_ACROSS * WAVE;
using Chunk = Vec<u32, 4>;
#if HAS_ASYNC_COPY
constexpr bool ASYNC = true;
#else
constexpr bool ASYNC = false;
#endif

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

// COUNT chunks of a tile or a patch of `Tensor`, with room for SLOTS pixels. Padding is zero.
//
// If the tensor does not have whole chunks, a thread reads a run of pixels, one channel after another, and writes
// each pixel's chunk: the change of layout.
//
// With two LAYERS, the box holds two consecutive tiles. A word then has one channel of the same pixel in both, and a
// chunk's channels take two chunks of shared memory.
template <class Tensor, bool PATCH, int COUNT, u32 SLOTS> struct Box {
    static constexpr u32 PIXELS = PATCH ? PATCH_PIXELS : TILE_PIXELS, BITS = 8 * sizeof(In);
    static constexpr bool WHOLE_CHUNKS = Tensor::LAST && Tensor::RUN == CHUNK;
    // An asynchronous copy is fastest if its neighbours in the tensor are neighbours here too: [pixel][chunk], padded to
    // an odd number of chunks. With two chunks that would waste a third of the room.
    static constexpr bool BY_PIXEL = ASYNC && WHOLE_CHUNKS && COUNT != 2;
    // In [chunk][pixel], the chunks of a pixel are written together, so each begins in other banks.
    static constexpr int PLANE = ceil_div(SLOTS, 8) * 8 + (LAYERS == 1 ? greater(8 / COUNT, 1) : 1);
    static constexpr int PIXEL_STEP = BY_PIXEL ? COUNT | 1 : 1, CHUNK_STEP = BY_PIXEL ? 1 : PLANE;
    static constexpr int SIZE = (BY_PIXEL ? PIXEL_STEP : LAYERS * COUNT) * PLANE;
    static constexpr u32 RUN = Tensor::LAST ? 1 : Tensor::RUN, RUNS = SLOTS / RUN;
    using Bits = typename Word<RUN * BITS>::type;
    Chunk* chunks;

    DEVICE const In* at(int pixel, u32 channel) const {
        return (const In*)(chunks + channel * LAYERS / CHUNK * CHUNK_STEP + pixel * PIXEL_STEP) + channel * LAYERS % CHUNK;
    }

    static DEVICE Tensor locate(u32 group, u32 tile, u32 pixel) {
        Tensor found = Tensor::template of<PATCH>(group, tile, pixel);
        found.pixel.valid &= SLOTS == PIXELS || pixel < PIXELS;
        return found;
    }

    // The chunk of a run's nth pixel, from the run in each channel.
    static DEVICE Chunk chunk_of(const u32* runs, u32 nth) {
        Chunk chunk = {};
        UNROLL for (u32 c = 0; c < CHUNK; c++) chunk[c * BITS / 32] |= ((runs[c] >> nth * BITS) & ~0u >> (32 - BITS)) << c * BITS % 32;
        return chunk;
    }

#if HAS_ASYNC_COPY
    DEVICE void load_global(const In* tensor, u32 group, u32 tile, u32 first_channel) const {
        if constexpr (WHOLE_CHUNKS) copy(tensor, group, tile, first_channel);
        else gather(tensor, group, tile, first_channel);
    }
    DEVICE void store_shared() const {}

    DEVICE void copy(const In* tensor, u32 group, u32 tile, u32 first_channel) const {
        _Pragma("unroll 4") for (u32 i = threadIdx.x; i < SLOTS * COUNT; i += THREADS) {
            u32 pixel = i / COUNT, chunk = i % COUNT;
            Location location = locate(group, tile, pixel).template channel<COUNT * CHUNK>(first_channel + chunk * CHUNK);
            copy_async(chunks + chunk * CHUNK_STEP + pixel * PIXEL_STEP, tensor, location.offset, location.valid);
        }
    }

    // A thread issues about 32 loads before it waits for any.
    DEVICE void gather(const In* tensor, u32 group, u32 tile, u32 first_channel) const {
        constexpr u32 CHUNKS_PER_PASS = lesser(COUNT, 32 / CHUNK);
        constexpr u32 BATCH = lesser<u32>(32 / (CHUNKS_PER_PASS * CHUNK), ceil_div(RUNS, THREADS));
        _Pragma("unroll 1") for (u32 first = threadIdx.x; first < RUNS; first += BATCH * THREADS)
            _Pragma("unroll 1") for (u32 first_chunk = 0; first_chunk < COUNT; first_chunk += CHUNKS_PER_PASS) {
                u32 held[BATCH][CHUNKS_PER_PASS * CHUNK];
                UNROLL for (u32 b = 0; b < BATCH; b++) {
                    Tensor pixel = locate(group, tile, (first + b * THREADS) * RUN);
                    pixel.pixel.valid &= first + b * THREADS < RUNS;
                    UNROLL for (u32 c = 0; c < CHUNKS_PER_PASS * CHUNK; c++) {
                        Location location = pixel.template channel<COUNT * CHUNK>(first_channel + first_chunk * CHUNK + c);
                        held[b][c] = load_or_zero<Bits>(tensor, location.offset, location.valid);
                    }
                }
                UNROLL for (u32 b = 0; b < BATCH; b++)
                    UNROLL for (u32 i = 0; i < CHUNKS_PER_PASS * RUN; i++) {
                        Chunk chunk = chunk_of(held[b] + i / RUN * CHUNK, i % RUN);
                        u32 run = first + b * THREADS;
                        if (run < RUNS) store(chunks[(first_chunk + i / RUN) * PLANE + run * RUN + i % RUN].at, chunk);
                    }
            }
    }
#else
    // An item is one chunk of a run. Neighbouring threads take the items that are neighbours in the tensor.
    static constexpr u32 ITEMS = RUNS * COUNT, OWN = ceil_div(ITEMS, THREADS);
    using Item = Vec<u32, WHOLE_CHUNKS ? 4 : CHUNK>;
    Item loaded[OWN][LAYERS];

    template <class Visit> static DEVICE void for_each_item(Visit visit) {
        UNROLL for (u32 i = 0; i < OWN; i++) {
            const u32 item = i * THREADS + threadIdx.x % THREADS;
            visit(i, item < ITEMS, Tensor::LAST ? item / COUNT : item % RUNS * RUN, Tensor::LAST ? item % COUNT : item / RUNS);
        }
    }

    static DEVICE Item load_item(const In* tensor, const Tensor& pixel, u32 first_channel) {
        auto channel = [&](u32 c) { return pixel.template channel<COUNT * CHUNK>(first_channel + c); };
        Item item;
        if constexpr (WHOLE_CHUNKS) {
            item = load_or_zero<Chunk>(tensor, channel(0).offset, channel(0).valid);
        } else if constexpr (Tensor::CHANNELS == Tensor::REAL_CHANNELS) {  // one offset serves all of the channels
            UNROLL for (u32 c = 0; c < CHUNK; c++)
                item[c] = load_or_zero<Bits>(tensor, channel(0).offset, channel(Tensor::CHANNELS % CHUNK ? c : 0).valid,
                                             lesser(c, Tensor::CHANNELS - 1) * i64(Tensor::CHANNEL_STRIDE));
        } else {
            UNROLL for (u32 c = 0; c < CHUNK; c++) item[c] = load_or_zero<Bits>(tensor, channel(c).offset, channel(c).valid);
        }
        return item;
    }

    DEVICE void load_global(const In* tensor, u32 group, u32 tile, u32 first_channel) {
        for_each_item([&](u32 i, bool exists, u32 pixel, u32 chunk) {
            UNROLL for (u32 layer = 0; layer < LAYERS; layer++) {
                Tensor found = locate(group, tile + layer, pixel);
                found.pixel.valid &= exists && (TILES % LAYERS == 0 || tile + layer < TILES);
                loaded[i][layer] = load_item(tensor, found, first_channel + chunk * CHUNK);
            }
        });
    }

    // The layers' values of channel c, in the nth pixel of an item.
    static DEVICE u32 joined(const Item (&layers)[2], u32 c, u32 nth) {
        const u32 word = WHOLE_CHUNKS ? c / 2 : c;
        return join_halves(layers[0][word], layers[1][word], WHOLE_CHUNKS ? c % 2 : nth);
    }

    DEVICE void store_shared() const {
        for_each_item([&](u32 i, bool exists, u32 pixel, u32 chunk) {
            if (!exists) return;
            UNROLL for (u32 nth = 0; nth < RUN; nth++)
                UNROLL for (u32 part = 0; part < LAYERS; part++) {
                    const Item& item = loaded[i][0];
                    Chunk words;
                    if constexpr (LAYERS == 2) UNROLL for (u32 w = 0; w < 4; w++) words[w] = joined(loaded[i], 4 * part + w, nth);
                    else if constexpr (WHOLE_CHUNKS) words = item;
                    else words = chunk_of(item.at, nth);
                    store(chunks[(chunk * LAYERS + part) * CHUNK_STEP + (pixel + nth) * PIXEL_STEP].at, words);
                }
        });
    }
#endif
};

// Calls multiply() for every `step`-th round from `first` on, once load_global(round) and store_shared() have brought
// its operands. Asynchronous copies overlap with the compute unit's other blocks. Without them, the next round's
// loads wait in registers during the multiplication.
template <class Load, class Store, class Multiply>
DEVICE void for_each_round(u32 first, u32 end, u32 step, Load load_global, Store store_shared, Multiply multiply) {
#if !HAS_ASYNC_COPY
    load_global(first), copy_commit();
#endif
    _Pragma("unroll 1") for (u32 round = first; round < end; round += step) {
#if HAS_ASYNC_COPY
        load_global(round), copy_commit(), copy_wait<0>();
        __syncthreads();
#else
        store_shared();
        __syncthreads();
        if (round + step < end) load_global(round + step);
        copy_commit();
#endif
        multiply();
        __syncthreads();
    }
}

DEVICE u32 wave_down() { return threadIdx.x / WAVE / WAVES_ACROSS % WAVES_DOWN; }
DEVICE u32 wave_across() { return threadIdx.x / WAVE % WAVES_ACROSS; }
