// Depthwise convolution with large filters and no stride, on the matrix cores, in all three directions.
//
// Filtering a row multiplies it by a band matrix. A channel tile is one channel and a unit 16 columns of it. If the
// channels come last, a channel tile is the two channels of a word and a unit 8 columns, so that no word is unpacked.

#include "conv/sparse_filter_mma.h"

constexpr int PAIR = CHANNELS_LAST ? 2 : 1, STRIP = 16 / PAIR, STRIPS = (COLUMNS + STRIP - 1) / STRIP;

// A window on a tensor, in shared memory as [channel tile][image][row][column][channel], with these distances between
// rows, images and channel tiles. Only ROWS × WIDE pixels from (TOP, LEFT) are moved; the rest are always padding, and
// stay zero. A thread moves VECTOR_PIXELS pixels of one channel, or eight channels of one pixel.
template <int HEIGHT, int WIDTH, int TOP, int LEFT, int ROWS, int WIDE, int VECTOR_PIXELS, int ROW, int IMAGE, int TILE_PITCH>
struct Patch {
    static constexpr int SIZE = CHANNEL_TILES * TILE_PITCH, MOVED = CHANNELS_LAST ? 8 : VECTOR_PIXELS;
    static constexpr int ITEMS = IMAGES * ROWS * WIDE * CHANNELS / MOVED, OWN = (ITEMS + THREADS - 1) / THREADS;

    T* tensor;
    int first_channel;
    T* shared;
    Words<T, MOVED> loaded[OWN];

    DEVICE T* at(int channel_tile, int image, int row, int column) const {
        return shared + channel_tile * TILE_PITCH + image * IMAGE + row * ROW + column * PAIR;
    }

    // Calls visit(index, whether it exists, in shared memory, in the tensor, whether inside) for a thread's items.
    template <class Visit> DEVICE void for_each_item(Corner corner, Visit visit) const {
        const Index origin = offset_of<HEIGHT, WIDTH>(corner.n, first_channel, corner.row, corner.column);
        UNROLL for (int i = 0; i < OWN; i++) {
            u32 item = threadIdx.x + i * THREADS;
            const bool exists = (i + 1) * THREADS <= ITEMS || item < ITEMS;
            const int vector = pop_digit(item, CHANNELS_LAST ? CHANNELS / 8 : 1);
            const int column = LEFT + pop_digit(item, WIDE / VECTOR_PIXELS) * VECTOR_PIXELS;
            const int row = TOP + pop_digit(item, ROWS);
            const int channel = CHANNELS_LAST ? 8 * vector : pop_digit(item, CHANNELS), image = pop_digit(item, IMAGES);
            visit(i, exists, at(channel / PAIR, image, row, column),
                  Place{origin, offset_of<HEIGHT, WIDTH>(image, channel, row, column)},
                  exists & is_inside<HEIGHT, WIDTH>(corner, image, row, column));
        }
    }

    DEVICE void load_global(Corner corner, bool wanted) {
        for_each_item(corner, [&](int i, bool, T*, Place from, bool inside) {
            from.read(loaded[i], tensor, wanted & inside);
        });
    }

    DEVICE void store_shared() const {
        for_each_item({}, [&](int i, bool exists, T* to, Place, bool) {
            if (!exists) return;
            if constexpr (CHANNELS_LAST) {
                UNROLL for (int w = 0; w < 4; w++) *(u32*)(to + w * TILE_PITCH) = loaded[i].words[w];
            } else {
                loaded[i].write(to);
            }
        });
    }

    DEVICE void write_back(Corner corner) const {
        for_each_item(corner, [&](int, bool, const T* from, Place to, bool inside) {
            Words<T, MOVED> moved;
            if constexpr (CHANNELS_LAST) {
                UNROLL for (int w = 0; w < 4; w++) moved.words[w] = *(const u32*)(from + w * TILE_PITCH);
            } else {
                moved.read(from);
            }
            if (inside) moved.write(to.in(tensor));
        });
    }
};

using Source = Patch<SOURCE_PATCH>;
using Target = Patch<TARGET_PATCH>;

// Neighbouring units are in different runs, and so in different banks. Units past the last have a strip of the
// target that stays zero.
struct Unit {
    int image, run, strip;
    bool exists;

    DEVICE Unit(u32 index) {
        exists = index < IMAGES * RUNS * STRIPS;
        run = pop_digit(index, RUNS), image = pop_digit(index, IMAGES), strip = pop_digit(index, STRIPS);
    }
    DEVICE T* in(const Target& target, int channel_tile, int row) const {
        return target.at(channel_tile, image, run * RUN_HEIGHT + row, (exists ? strip : STRIPS) * STRIP);
    }
    DEVICE T* in(const Source& source, int channel_tile, int row, int piece) const {
        return source.at(channel_tile, image, run * RUN_HEIGHT + row, (strip + piece) * STRIP);
    }
};

struct Filters {
    // A wave builds one matrix at a time in its own part of shared memory, eight elements from each lane.
    static DEVICE void read(const T* filters, T* shared, int channel_tile, Matrices& matrices) {
        const int line = threadIdx.x % 32 / 2, first = threadIdx.x % 2 * 8;
        const T* filter = filters + (channel_tile * PAIR + line % PAIR) * TAPS;
        T* matrix = shared + threadIdx.x / WAVE * MATRIX;
        UNROLL for (int r = 0; r < AxisH::taps; r++)
            UNROLL for (int piece = 0; piece < ROW_MATRICES; piece++) {
                Vec<T, 8> elements;
                UNROLL for (int i = 0; i < 8; i++) {
                    const u32 reach = piece * STRIP + (first + i) / PAIR - line / PAIR - AxisW::offset;
                    const u32 tap = reach / AxisW::dilation;
                    const bool term = (i % PAIR == line % PAIR) & (reach % AxisW::dilation == 0) &
                                      (tap < AxisW::taps);
                    elements[i] = load_or_zero(filter + r * AxisW::taps + AxisW::stored(tap), term);
                }
                wave_sync();
                store(matrix + line * LINE + first, elements);
                wave_sync();
                read_matrix(matrices[r][piece], matrix);
            }
    }

    // A weight's gradient is the sum of a diagonal, over the waves that share its channel tile.
    static DEVICE void write(const Sums& sums, int channel_tile, int member, Weight* filters) {
        constexpr int PITCH = 16 * ROW_MATRICES + 1;
        auto line = [](int channel_tile, int member, int index) {
            return (float*)dynamic_shared() + ((channel_tile * WAVES_PER_TILE + member) * 16 + index) * PITCH;
        };
        UNROLL for (int r = 0; r < AxisH::taps; r++) {
            UNROLL for (int piece = 0; piece < ROW_MATRICES; piece++)
                sums[r][piece].each_run([&](u32 target, u32 source, const auto& values) {
                    UNROLL for (int e = 0; e < Tile::RUN; e++)
                        line(channel_tile, member, target)[16 * piece + source + e] = values[e];
                });
            __syncthreads();
            for (int i = threadIdx.x; i < CHANNELS * AxisW::taps; i += THREADS) {
                const int channel = i / AxisW::taps, tap = i % AxisW::taps, in_pair = channel % PAIR;
                float total = 0;
                for (int other = 0; other < WAVES_PER_TILE; other++)
                    UNROLL for (int column = 0; column < STRIP; column++)
                        if (const u32 source = AxisW::source(column, tap); source < ROW_MATRICES * STRIP)
                            total += line(channel / PAIR, other, column * PAIR + in_pair)[source * PAIR + in_pair];
                filters[channel * TAPS + r * AxisW::taps + tap] = total;
            }
            __syncthreads();
        }
    }
};

KERNEL BOUNDS(THREADS, RESIDENT)
finfarm_conv_toeplitz(T* sources, Weight* filters, T* targets EPILOGUE_PARAMETERS) {
    run_jobs<Source, Target, Unit, Filters>(sources, filters, targets, {EPILOGUE_ARGUMENTS});
}
