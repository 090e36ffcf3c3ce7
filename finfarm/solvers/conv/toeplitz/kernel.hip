// Depthwise convolution with large filters and no stride, on the matrix cores, in all three directions.
//
// Filtering a row multiplies it by a band matrix. A slab is one channel and a unit 16 columns of it. If the
// channels come last, a slab is the two channels of a word and a unit 8 columns, so that no word is taken apart.

#include "conv/sparse_filter_mma.h"

constexpr int PAIR = CHANNELS_LAST ? 2 : 1, STRIP = 16 / PAIR, STRIPS = (COLUMNS + STRIP - 1) / STRIP;

// A window on a tensor, in shared memory as [slab][image][row][column][channel], with these distances between
// rows, images and slabs. Only ROWS × WIDE pixels from (TOP, LEFT) are moved; the rest are always padding, and
// stay zero. A thread moves GRAIN pixels of one channel, or eight channels of one pixel.
template <int HEIGHT, int WIDTH, int TOP, int LEFT, int ROWS, int WIDE, int GRAIN, int ROW, int IMAGE, int SLAB>
struct Patch {
    static constexpr int SIZE = SLABS * SLAB, MOVED = CHANNELS_LAST ? 8 : GRAIN;
    static constexpr int ITEMS = IMAGES * ROWS * WIDE * CHANNELS / MOVED, OWN = (ITEMS + THREADS - 1) / THREADS;

    T* tensor;
    int first_channel;
    T* shared;
    Words<T, MOVED> loaded[OWN];

    DEVICE T* at(int slab, int image, int row, int column) const {
        return shared + slab * SLAB + image * IMAGE + row * ROW + column * PAIR;
    }

    // Calls visit(index, whether it exists, in shared memory, in the tensor, whether inside) for a thread's items.
    template <class Visit> DEVICE void for_each_item(Corner corner, Visit visit) const {
        T* origin = tensor + offset_of<HEIGHT, WIDTH>(corner.n, first_channel, corner.row, corner.column);
        UNROLL for (int i = 0; i < OWN; i++) {
            u32 item = threadIdx.x + i * THREADS;
            const bool exists = (i + 1) * THREADS <= ITEMS || item < ITEMS;
            const int octet = take(item, CHANNELS_LAST ? CHANNELS / 8 : 1);
            const int column = LEFT + take(item, WIDE / GRAIN) * GRAIN, row = TOP + take(item, ROWS);
            const int channel = CHANNELS_LAST ? 8 * octet : take(item, CHANNELS), image = take(item, IMAGES);
            visit(i, exists, at(channel / PAIR, image, row, column),
                  origin + offset_of<HEIGHT, WIDTH>(image, channel, row, column),
                  exists & is_inside<HEIGHT, WIDTH>(corner, image, row, column));
        }
    }

    DEVICE void request(Corner corner, bool wanted) {
        for_each_item(corner, [&](int i, bool, T*, const T* from, bool inside) {
            loaded[i].read(from, wanted & inside);
        });
    }

    DEVICE void deliver() const {
        for_each_item({}, [&](int i, bool exists, T* to, T*, bool) {
            if (!exists) return;
            if constexpr (CHANNELS_LAST) {
                UNROLL for (int w = 0; w < 4; w++) *(u32*)(to + w * SLAB) = loaded[i].words[w];
            } else {
                loaded[i].write(to);
            }
        });
    }

    DEVICE void write_back(Corner corner) const {
        for_each_item(corner, [&](int, bool, const T* from, T* to, bool inside) {
            Words<T, MOVED> moved;
            if constexpr (CHANNELS_LAST) {
                UNROLL for (int w = 0; w < 4; w++) moved.words[w] = *(const u32*)(from + w * SLAB);
            } else {
                moved.read(from);
            }
            if (inside) moved.write(to);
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
        run = take(index, RUNS), image = take(index, IMAGES), strip = take(index, STRIPS);
    }
    DEVICE T* in(const Target& target, int slab, int row) const {
        return target.at(slab, image, run * RUN_HEIGHT + row, (exists ? strip : STRIPS) * STRIP);
    }
    DEVICE T* in(const Source& source, int slab, int row, int piece) const {
        return source.at(slab, image, run * RUN_HEIGHT + row, (strip + piece) * STRIP);
    }
};

struct Filters {
    // A wave builds one matrix at a time in a place of its own, eight elements from each lane.
    static DEVICE void read(const T* filters, T* shared, int slab, Matrices& matrices) {
        const int line = threadIdx.x % 32 / 2, first = threadIdx.x % 2 * 8;
        const T* filter = filters + (slab * PAIR + line % PAIR) * TAPS;
        T* matrix = shared + threadIdx.x / WAVE * MATRIX;
        UNROLL for (int r = 0; r < Down::taps; r++)
            UNROLL for (int piece = 0; piece < ROW_MATRICES; piece++) {
                Vec<T, 8> elements;
                UNROLL for (int i = 0; i < 8; i++) {
                    const u32 reach = piece * STRIP + (first + i) / PAIR - line / PAIR - Across::offset;
                    const u32 tap = reach / Across::dilation;
                    const bool term = (i % PAIR == line % PAIR) & (reach % Across::dilation == 0) &
                                      (tap < Across::taps);
                    elements[i] = load_or_zero(filter + r * Across::taps + Across::stored(tap), term);
                }
                wave_sync();
                store(matrix + line * LINE + first, elements);
                wave_sync();
                read_matrix(matrices[r][piece], matrix);
            }
    }

    // A weight's gradient is the sum of a diagonal, over the waves that share its slab.
    static DEVICE void write(const Sums& sums, int slab, int member, Weight* filters) {
        constexpr int PITCH = 16 * ROW_MATRICES + 1;
        auto line = [](int slab, int member, int index) {
            return (float*)dynamic_shared() + ((slab * TEAM + member) * 16 + index) * PITCH;
        };
        UNROLL for (int r = 0; r < Down::taps; r++) {
            UNROLL for (int piece = 0; piece < ROW_MATRICES; piece++)
                sums[r][piece].each_run([&](u32 target, u32 source, const auto& values) {
                    UNROLL for (int e = 0; e < Tile::RUN; e++)
                        line(slab, member, target)[16 * piece + source + e] = values[e];
                });
            __syncthreads();
            for (int i = threadIdx.x; i < CHANNELS * Across::taps; i += THREADS) {
                const int channel = i / Across::taps, tap = i % Across::taps, twin = channel % PAIR;
                float total = 0;
                for (int other = 0; other < TEAM; other++)
                    UNROLL for (int column = 0; column < STRIP; column++)
                        if (const u32 source = Across::source(column, tap); source < ROW_MATRICES * STRIP)
                            total += line(channel / PAIR, other, column * PAIR + twin)[source * PAIR + twin];
                filters[channel * TAPS + r * Across::taps + tap] = total;
            }
            __syncthreads();
        }
    }
};

KERNEL BOUNDS(THREADS, RESIDENT)
finfarm_conv_toeplitz(T* sources, Weight* filters, T* targets) {
    run_jobs<Source, Target, Unit, Filters>(sources, filters, targets);
}
