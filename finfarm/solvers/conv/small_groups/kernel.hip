// Convolution with 2 to 16 channels in a group, on the matrix cores, in all three directions.
//
// A channel tile is sixteen channels, and a unit is one column of them. Each tap is a block-diagonal matrix.

#include "conv/sparse_filter_mma.h"

constexpr int VECTORS = CHANNELS / 8;
constexpr int PIXEL = CHANNELS + 8;  // an odd number of 16-byte words: neighbouring pixels are in different banks

// A window of ROWS × WIDE pixels on a tensor, in shared memory with the channels last. Each row has one more
// pixel, which stays zero. A thread moves eight channels of VECTOR_PIXELS pixels, and transposes them if the tensor
// is channels-first.
template <int HEIGHT, int WIDTH, int ROWS, int WIDE, int VECTOR_PIXELS> struct Patch {
    static constexpr int ROW = (WIDE + 1) * PIXEL, SIZE = IMAGES * ROWS * ROW;
    static constexpr int ITEMS = IMAGES * ROWS * (WIDE / VECTOR_PIXELS) * VECTORS, OWN = (ITEMS + THREADS - 1) / THREADS;
    static constexpr int NEIGHBOURS = CHANNELS_LAST ? VECTORS : gcd(VECTOR_PIXELS, VECTORS);  // on adjacent threads
    static constexpr Index PLANE = Index(HEIGHT) * WIDTH;

    T* tensor;
    int first_channel;
    T* shared;
    Words<T, CHANNELS_LAST ? 8 : VECTOR_PIXELS> loaded[OWN][CHANNELS_LAST ? 1 : 8];

    DEVICE T* at(int image, int row, u32 column) const {
        return shared + (image * ROWS + row) * ROW + lesser<u32>(column, WIDE) * PIXEL;
    }

    // Calls visit(index, whether it exists, in shared memory, in the tensor, whether inside) for a thread's items.
    template <class Visit> DEVICE void for_each_item(Corner corner, Visit visit) const {
        const Index origin = offset_of<HEIGHT, WIDTH>(corner.n, first_channel, corner.row, corner.column);
        UNROLL for (int i = 0; i < OWN; i++) {
            u32 item = threadIdx.x + i * THREADS;
            const bool exists = (i + 1) * THREADS <= ITEMS || item < ITEMS;
            const int near = pop_digit(item, NEIGHBOURS), column = pop_digit(item, WIDE / VECTOR_PIXELS) * VECTOR_PIXELS, row = pop_digit(item, ROWS);
            const int channel = (near + pop_digit(item, VECTORS / NEIGHBOURS) * NEIGHBOURS) * 8, image = pop_digit(item, IMAGES);
            visit(i, exists, at(image, row, column) + channel,
                  Place{origin, offset_of<HEIGHT, WIDTH>(image, channel, row, column)},
                  exists & is_inside<HEIGHT, WIDTH>(corner, image, row, column));
        }
    }

    DEVICE void load_global(Corner corner, bool wanted) {
        for_each_item(corner, [&](int i, bool, T*, Place from, bool inside) {
            UNROLL for (int c = 0; c < (CHANNELS_LAST ? 1 : 8); c++)
                from.read(loaded[i][c], tensor, wanted & inside, c * i64(PLANE));
        });
    }

    DEVICE void store_shared() const {
        for_each_item({}, [&](int i, bool exists, T* to, Place, bool) {
            UNROLL for (int p = 0; p < VECTOR_PIXELS; p++) {
                Vec<u32, 4> vector;
                UNROLL for (int w = 0; w < 4; w++) {
                    if constexpr (CHANNELS_LAST) vector[w] = loaded[i][0].words[w];
                    else vector[w] = join_halves(loaded[i][2 * w].words[p / 2], loaded[i][2 * w + 1].words[p / 2], p % 2);
                }
                if (exists) store((u32*)(to + p * PIXEL), vector);
            }
        });
    }

    DEVICE void write_back(Corner corner) const {
        for_each_item(corner, [&](int, bool, const T* from, Place place, bool inside) {
            if (!inside) return;
            T* to = place.in(tensor);
            Vec<u32, 4> vectors[VECTOR_PIXELS];
            UNROLL for (int p = 0; p < VECTOR_PIXELS; p++) vectors[p] = load<4>((const u32*)(from + p * PIXEL));
            if constexpr (CHANNELS_LAST) {
                store((u32*)to, vectors[0]);
            } else if constexpr (VECTOR_PIXELS == 1) {
                UNROLL for (int c = 0; c < 8; c++) to[c * i64(PLANE)].bits = vectors[0][c / 2] >> 16 * (c % 2);
            } else {
                UNROLL for (int c = 0; c < 8; c++) {
                    Vec<u32, VECTOR_PIXELS / 2> words;
                    UNROLL for (int w = 0; w < VECTOR_PIXELS / 2; w++)
                        words[w] = join_halves(vectors[2 * w][c / 2], vectors[2 * w + 1][c / 2], c % 2);
                    store((u32*)(to + c * i64(PLANE)), words);
                }
            }
        });
    }
};

using Source = Patch<SOURCE_PATCH>;
using Target = Patch<TARGET_PATCH>;

// Units past the last have the target's zero column.
struct Unit {
    int image, run, column;

    DEVICE Unit(u32 index) {
        const bool exists = index < IMAGES * RUNS * COLUMNS;
        column = pop_digit(index, COLUMNS), run = pop_digit(index, RUNS), image = pop_digit(index, IMAGES);
        if (!exists) column = COLUMNS;
    }
    DEVICE T* in(const Target& target, int channel_tile, int row) const {
        return target.at(image, run * RUN_HEIGHT, column) + channel_tile * 16 + row * Target::ROW;
    }
    DEVICE T* in(const Source& source, int channel_tile, int row, int tap) const {
        const int top = run * (RUN_HEIGHT / AxisH::up * AxisH::down);
        return source.at(image, top, AxisW::source(column, AxisW::stored(tap))) + channel_tile * 16 + row * Source::ROW;
    }
};

struct Filters {
    static constexpr int TILE_WEIGHTS = 16 * GROUP * TAPS;

    // A weight's offset in its channel tile's filters, given its output and input channels within the tile.
    static DEVICE int weight_offset(u32 k, u32 c, int tap) {
        return k * GROUP * TAPS + (FILTERS_LAST ? tap * GROUP + c % GROUP : c % GROUP * TAPS + tap);
    }

    // The block writes its filters into the matrices in `shared`, which must be zeroed.
    static DEVICE void read(const T* filters, T* shared, int channel_tile, Matrices& matrices) {
        _Pragma("unroll 4") for (u32 i = threadIdx.x; i < CHANNELS * GROUP; i += THREADS) {
            const u32 owner = i / GROUP / 16, k = i / GROUP % 16, c = k / GROUP * GROUP + i % GROUP;
            UNROLL for (int tap = 0; tap < TAPS; tap++)
                shared[(owner * TAPS + tap) * MATRIX + (FLIPPED ? c * LINE + k : k * LINE + c)] =
                    filters[owner * TILE_WEIGHTS + weight_offset(k, c, tap)];
        }
        __syncthreads();
        UNROLL for (int tap = 0; tap < TAPS; tap++)
            read_matrix(matrices[tap / ROW_MATRICES][tap % ROW_MATRICES], shared + (channel_tile * TAPS + tap) * MATRIX);
    }

    // Adds the diagonal blocks over the waves that share a channel tile.
    static DEVICE void write(const Sums& sums, int channel_tile, int member, Weight* filters) {
        float* shared = (float*)dynamic_shared();
        UNROLL for (int tap = 0; tap < TAPS; tap++)
            sums[tap / ROW_MATRICES][tap % ROW_MATRICES].each_run([&](u32 k, u32 c, const auto& values) {
                UNROLL for (int e = 0; e < Tile::RUN; e++)
                    if (k / GROUP == (c + e) / GROUP)
                        shared[(member * CHANNEL_TILES + channel_tile) * TILE_WEIGHTS + weight_offset(k, c + e, tap)] = values[e];
            });
        __syncthreads();
        for (int i = threadIdx.x; i < CHANNEL_TILES * TILE_WEIGHTS; i += THREADS) {
            float total = 0;
            UNROLL for (int other = 0; other < WAVES_PER_TILE; other++) total += shared[other * CHANNEL_TILES * TILE_WEIGHTS + i];
            filters[i] = total;
        }
    }
};

KERNEL BOUNDS(THREADS, RESIDENT)
finfarm_conv_small_groups(T* sources, Weight* filters, T* targets EPILOGUE_PARAMETERS) {
    run_jobs<Source, Target, Unit, Filters>(sources, filters, targets, {EPILOGUE_ARGUMENTS});
}
