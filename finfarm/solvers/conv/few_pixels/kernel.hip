// A channels-last convolution with few pixels: out[pixel, feature] = Σ in[pixel + tap, term] · w, forward or backward data.
//
// Such a layer takes only a few round trips to memory, so the kernel makes as few as it can. A block has a box of pixels
// and COLUMNS features. Its terms come in CHUNKS of CHANNELS: a patch of the source, and the weights for all taps, in
// PARTS that are multiplied as they arrive. It requests AHEAD chunks at once, usually all, and the epilogue's inputs.
// AMD's copies go through registers, so there a block requests one chunk while it multiplies the one before.
//
// To fill the chip, the terms are divided among the SPLITS blocks of a cluster, and among SLICES groups of waves in each.
// Their sums are added in a fixed order through shared memory, and each block of the cluster finishes some of the rows.
//
// A block is small enough to start beside the kernel before it, and works out its addresses while that one ends.

#include "conv/epilogue.h"
#include "conv/few_pixels/patch.h"
#include "dependent_launch.h"
#include "matrix/tile.h"

using T = ELEMENT;
using Tile = WaveTile<T, ROWS / WAVES_DOWN / 16, COLUMNS / WAVES_ACROSS / 16, false, BACKWARD_DATA>;
using Sums = Vec<float, 4>;  // of neighbouring features
constexpr u32 THREADS = WAVES_DOWN * WAVES_ACROSS * SLICES * WAVE, WORD = 16 / sizeof(T);
constexpr u32 FEATURE_TILES = ceil_div(FEATURES, COLUMNS), BUFFERS = lesser(CHUNKS, AHEAD + 1), PART_TAPS = FILTER_TAPS / PARTS;
constexpr u32 ROW_VECTORS = COLUMNS / 4, SHARE_ROWS = ceil_div(TILE_PIXELS, SPLITS);

// A thread's i-th item of the block's work. The modulo tells the compiler its range, which removes most bounds checks.
DEVICE u32 item(u32 i) { return i * THREADS + threadIdx.x % THREADS; }

#if SPLITS > 1
#include "conv/few_pixels/exchange.h"
#endif

// Rows are an odd number of words apart, which puts them in different banks.
constexpr u32 WEIGHTS_PITCH = (BACKWARD_DATA ? COLUMNS : FILTER_TAPS * CHANNELS) + (BACKWARD_DATA ? 8 : WORD);
struct alignas(16) Chunk {
    T patch[PATCH_SIZE];
    T weights[(BACKWARD_DATA ? FILTER_TAPS * CHANNELS : COLUMNS) * WEIGHTS_PITCH];
};

struct Shared {
    union {
        Chunk chunks[BUFFERS];
        float sums[SLICES][ROWS][COLUMNS + 8];
    };
#if SPLITS > 1
    Inbox inbox;
#endif
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

// The part of the problem that this block has.
struct Block {
    u32 split, first_term, first_feature, group, tile;

    DEVICE Block() {
        tile = blockIdx.x;
        split = pop_digit(tile, SPLITS), first_term = split * CHUNKS * CHANNELS;
        first_feature = pop_digit(tile, FEATURE_TILES) * COLUMNS;
        group = pop_digit(tile, GROUPS);
    }
};

// A thread's part in copying COUNT vectors of LENGTH elements for each chunk. A chunk's source is ADVANCE after the last's.
template <u32 COUNT, u32 LENGTH, u32 ADVANCE> struct Copies {
    static constexpr u32 OWN = ceil_div(COUNT, THREADS);
    using Vector = typename Raw<LENGTH * sizeof(T)>::type;
    struct Copy {
        const T* from;
        T* to;  // in the first buffer
        int terms;  // from its own to the last; none if it copies zeros
    } copies[OWN];

    template <class Describe> DEVICE Copies(Describe describe) {
        UNROLL for (u32 i = 0; i < OWN; i++) {
            copies[i] = describe(item(i));
            compute_now(copies[i].from), compute_now(copies[i].to), compute_now(copies[i].terms);
        }
    }

#if HAS_ASYNC_COPY
    // `from` and `to` move the copies within the chunk.
    DEVICE void start(u32 chunk, int from = 0, u32 to = 0) const {
        const int passed = SPLITS * CHUNKS * CHANNELS == TERMS ? 0 : chunk * CHANNELS;
        UNROLL for (u32 i = 0; i < OWN; i++)
            if (item(i) < COUNT)
                copy_async((Vector*)(copies[i].to + to + chunk % BUFFERS * (sizeof(Chunk) / sizeof(T))),
                           (const Vector*)(copies[i].from + from + chunk * ADVANCE), copies[i].terms > passed);
    }
#else
    Vector held[OWN];

    // There is no branch round a load, which would make each one wait for the one before.
    DEVICE void fetch(u32 chunk) {
        UNROLL for (u32 i = 0; i < OWN; i++) {
            const bool valid = (item(i) < COUNT) & (copies[i].terms > int(chunk * CHANNELS));
            held[i] = load_or_zero((const Vector*)(copies[i].from + chunk * ADVANCE), valid);
        }
    }

    DEVICE void store_shared(u32 chunk) const {
        UNROLL for (u32 i = 0; i < OWN; i++)
            if (item(i) < COUNT) *(Vector*)(copies[i].to + chunk % BUFFERS * (sizeof(Chunk) / sizeof(T))) = held[i];
    }
#endif
};

DEVICE auto patch_copies(const Block& block, const T* in, T* patch) {
    using Patch = Copies<PATCH_PIXELS * CHANNELS / IN_VECTOR, IN_VECTOR, CHANNELS>;
    return Patch([&](u32 index) -> Patch::Copy {
        const u32 depth = pop_digit(index, CHANNELS / IN_VECTOR) * IN_VECTOR, term = block.first_term + depth;
        const Pixel pixel = source_pixel(block.tile, index);
        return {in + ((pixel.number * GROUPS + block.group) * TERMS + term), patch + pixel.place + depth, pixel.inside ? int(TERMS - term) : 0};
    });
}

// The first part's. w is [feature][tap][term] forward, and [term][flipped tap][feature] in backward data.
DEVICE auto weight_copies(const Block& block, const T* w, T* weights) {
    using Weights = Copies<COLUMNS * PART_TAPS * CHANNELS / W_VECTOR, W_VECTOR, BACKWARD_DATA ? CHANNELS * FILTER_TAPS * FEATURES : CHANNELS>;
    return Weights([&](u32 index) -> Weights::Copy {
        const u32 inner = pop_digit(index, (BACKWARD_DATA ? COLUMNS : CHANNELS) / W_VECTOR) * W_VECTOR;
        const u32 tap = pop_digit(index, PART_TAPS), column = BACKWARD_DATA ? inner : index, depth = BACKWARD_DATA ? index : inner;
        const u32 feature = block.first_feature + column, term = block.first_term + depth, along = tap * CHANNELS + depth;
        const u32 from = BACKWARD_DATA ? ((block.group * TERMS + term + 1) * FILTER_TAPS - 1 - tap) * FEATURES + feature
                                       : ((block.group * FEATURES + feature) * FILTER_TAPS + tap) * TERMS + term;
        const u32 to = BACKWARD_DATA ? along * WEIGHTS_PITCH + column : column * WEIGHTS_PITCH + along;
        return {w + from, weights + to, FEATURES % COLUMNS == 0 || feature < FEATURES ? int(TERMS - term) : 0};
    });
}

// A wave's part of the tile. The slices take the steps of the depth in turn.
struct Wave {
    static constexpr u32 HEIGHT = ROWS / WAVES_DOWN, WIDTH = COLUMNS / WAVES_ACROSS;
    static constexpr u32 TAP_STEPS = CHANNELS / Tile::DEPTH, STEPS = PART_TAPS * TAP_STEPS;
    u32 slice, top, left;
    u32 places[HEIGHT / 16];  // in the patch, of the row that this lane loads for each fragment
    Tile tile;

    DEVICE Wave() {
        u32 wave = threadIdx.x / WAVE;
        left = pop_digit(wave, WAVES_ACROSS) * WIDTH, top = pop_digit(wave, WAVES_DOWN) * HEIGHT, slice = wave % SLICES;
        UNROLL for (u32 i = 0; i < HEIGHT / 16; i++) {
            places[i] = target_pixel(0, lesser<u32>(top + 16 * i + threadIdx.x % 16, TILE_PIXELS - 1)).place;
            compute_now(places[i]);
        }
    }

    DEVICE void multiply(const Chunk& chunk, u32 part) {
        const u32 end = (part + 1) * STEPS;
        UNROLL for (u32 first = part * STEPS; first < end; first += SLICES) {
            const u32 step = first + slice;
            if (first + SLICES > end && step >= end) break;
            const u32 offset = TAP_STEPS % SLICES == 0 ? tap_offset(first / TAP_STEPS) + (first % TAP_STEPS + slice) * Tile::DEPTH
                                                       : tap_offset(step / TAP_STEPS) + step % TAP_STEPS * Tile::DEPTH;
            Tile::A a;
            Tile::B b;
            a.load_from([&](u32 line, u32 depth) {
                const T* own = chunk.patch + (places[line / 16] + depth);
                compute_now(own);  // so that `offset` stays a constant in the instruction
                return own + offset;
            });
            b.load_from([&](u32 line, u32 depth) {
                const T* own = chunk.weights + (BACKWARD_DATA ? (slice * Tile::DEPTH + depth) * WEIGHTS_PITCH + left + line
                                                              : (left + line) * WEIGHTS_PITCH + slice * Tile::DEPTH + depth);
                return own + first * Tile::DEPTH * (BACKWARD_DATA ? WEIGHTS_PITCH : 1);
            });
            tile.add(a, b);
        }
    }

    DEVICE void write_sums(Shared& shared) const {
        tile.each_run([&](u32 row, u32 column, const auto& sums) { store(&shared.sums[slice][top + row][left + column], sums); });
    }
};

template <u32 COUNT, class Part> DEVICE Sums add_up(Part part) {
    Sums total = part(0);
    UNROLL for (u32 i = 1; i < COUNT; i++) {
        const Sums sums = part(i);
        UNROLL for (u32 j = 0; j < 4; j++) total[j] += sums[j];
    }
    return total;
}

// The block's sums for one vector of the tile.
DEVICE Sums block_sums(const Shared& shared, u32 row, u32 vector) {
    return add_up<SLICES>([&](u32 slice) { return load<4>(&shared.sums[slice][row][4 * vector]); });
}

// Threads take the sums row by row, so that a thread has the same vector of every PASS_ROWS-th row.
constexpr u32 PASS_ROWS = THREADS / ROW_VECTORS;
DEVICE u32 own_row() { return item(0) / ROW_VECTORS; }
DEVICE u32 own_vector() { return item(0) % ROW_VECTORS; }

// This thread's vectors of the block's share. Each is stored in pieces of OUT_VECTOR features.
struct Outputs {
    static constexpr u32 PASSES = ceil_div(SHARE_ROWS, PASS_ROWS), PIECES = 4 / OUT_VECTOR, NOWHERE = ~0u;
    u32 offsets[PASSES][PIECES];
    Epilogue::Inputs<OUT_VECTOR> inputs[PASSES][PIECES];

    DEVICE Outputs(const Block& block) {
        UNROLL for (u32 pass = 0; pass < PASSES; pass++) {
            const u32 row = (pass * PASS_ROWS + own_row()) * SPLITS + block.split;
            const Pixel pixel = target_pixel(block.tile, row);
            UNROLL for (u32 piece = 0; piece < PIECES; piece++) {
                const u32 feature = block.first_feature + 4 * own_vector() + piece * OUT_VECTOR;
                const bool valid = (own_row() < PASS_ROWS) & (row < TILE_PIXELS) & pixel.inside & (feature < FEATURES);
                offsets[pass][piece] = valid ? (pixel.number * GROUPS + block.group) * FEATURES + feature : NOWHERE;
                compute_now(offsets[pass][piece]);
            }
        }
    }

    DEVICE void load_inputs(const Epilogue& epilogue, const Block& block) {
        UNROLL for (u32 piece = 0; piece < PIECES; piece++) {
            const u32 feature = block.group * FEATURES + block.first_feature + 4 * own_vector() + piece * OUT_VECTOR;
            const auto first_pixel = epilogue.load_inputs<OUT_VECTOR>(lesser<u32>(feature, GROUPS * FEATURES - OUT_VECTOR));
            UNROLL for (u32 pass = 0; pass < PASSES; pass++) {
                const u32 offset = offsets[pass][piece];
                inputs[pass][piece] = first_pixel;  // only the residual differs
                inputs[pass][piece].residual = epilogue.load_residual<OUT_VECTOR>(offset == NOWHERE ? 0 : offset);
            }
        }
    }

    // total(row) gives this thread's vector of a row of the share.
    template <class Total> DEVICE void finish(T* out, const Epilogue& epilogue, Total total) const {
        Sums totals[PASSES] = {};
        UNROLL for (u32 pass = 0; pass < PASSES; pass++)
            if (const u32 row = pass * PASS_ROWS + own_row(); row < SHARE_ROWS) totals[pass] = total(row);
        UNROLL for (u32 pass = 0; pass < PASSES; pass++)
            UNROLL for (u32 piece = 0; piece < PIECES; piece++) {
                Vec<float, OUT_VECTOR> sums;
                UNROLL for (u32 i = 0; i < OUT_VECTOR; i++) sums[i] = totals[pass][piece * OUT_VECTOR + i];
                const auto values = narrow<T>(epilogue.apply(sums, inputs[pass][piece]));
                if (offsets[pass][piece] != NOWHERE) store(out + offsets[pass][piece], values);
            }
    }
};

#if SPLITS > 1
// A pass takes a multiple of SPLITS rows, so all of a thread's rows go to the same block.
DEVICE void send_sums(const Shared& shared, const Exchange& exchange) {
    constexpr u32 STEP = PASS_ROWS / SPLITS * SPLITS, PASSES = ceil_div(TILE_PIXELS, STEP);
    if (own_row() >= STEP) return;
    Sums sums[PASSES];
    UNROLL for (u32 pass = 0; pass < PASSES; pass++)
        if (const u32 row = pass * STEP + own_row(); row < TILE_PIXELS) sums[pass] = block_sums(shared, row, own_vector());
    UNROLL for (u32 pass = 0; pass < PASSES; pass++)
        if (pass * STEP + own_row() < TILE_PIXELS) exchange.send(pass * STEP / SPLITS * ROW_VECTORS, sums[pass]);
}
#endif

// Each block brings an equal share of the weights into L2. That is harmless even while an earlier kernel writes them.
DEVICE void prefetch_weights(const T* w) {
#if PREFETCH_BYTES >= 16 && HAS_EARLY_START && !ON_CPU
    constexpr u32 WORDS = PREFETCH_BYTES / 16, SHARE = ceil_div(WORDS, BLOCKS);
    if (const u32 first = blockIdx.x * SHARE; threadIdx.x == 0 && first < WORDS)
        asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(w + first * WORD), "r"(16 * lesser(SHARE, WORDS - first)));
#endif
}

KERNEL BOUNDS(THREADS, BLOCKS_PER_CU)
finfarm_conv_few_pixels(const T* in, const T* w, T* out, void* workspace EPILOGUE_PARAMETERS) {
    const Epilogue epilogue{EPILOGUE_ARGUMENTS};
    Shared& shared = *(Shared*)dynamic_shared();
    const Block block;
    auto patch = patch_copies(block, in, shared.chunks[0].patch);
    auto weights = weight_copies(block, w, shared.chunks[0].weights);
    Wave wave;
    Outputs outputs(block);
    prefetch_weights(w);  // its branch also keeps the arithmetic above from being scheduled after the wait
    epilogue.prefetch_bias();
#if SPLITS > 1
    const Exchange exchange(shared.inbox, (Inbox*)workspace, own_row() % SPLITS, own_row() / SPLITS * ROW_VECTORS + own_vector());
#endif

    await_earlier();
#if HAS_ASYNC_COPY
    auto request = [&](u32 chunk, u32 part) {
        const int taps = part * PART_TAPS;
        if (part == 0) patch.start(chunk);
        weights.start(chunk, taps * (BACKWARD_DATA ? -FEATURES : TERMS), taps * CHANNELS * (BACKWARD_DATA ? WEIGHTS_PITCH : 1));
    };
    UNROLL for (u32 i = 0; i < AHEAD * PARTS; i++) {
        request(i / PARTS, i % PARTS), copy_commit();
        if (i + 1 < AHEAD * PARTS) __syncthreads();  // so that no wave's first part queues behind another's last
    }
    outputs.load_inputs(epilogue, block);
    _Pragma("unroll 1") for (u32 chunk = 0; chunk < CHUNKS; chunk++)
        UNROLL for (u32 part = 0; part < PARTS; part++) {
            copy_wait<AHEAD * PARTS - 1>();
            __syncthreads();
            if (AHEAD < CHUNKS && chunk + AHEAD < CHUNKS) request(chunk + AHEAD, part);
            copy_commit();
            wave.multiply(shared.chunks[AHEAD < CHUNKS ? chunk % BUFFERS : chunk], part);
        }
#else
    static_assert(AHEAD == 1 && PARTS == 1);
    patch.fetch(0), weights.fetch(0), copy_commit();
    outputs.load_inputs(epilogue, block);
    _Pragma("unroll 1") for (u32 chunk = 0; chunk < CHUNKS; chunk++) {
        patch.store_shared(chunk), weights.store_shared(chunk);
        __syncthreads();
        if (chunk + 1 < CHUNKS) patch.fetch(chunk + 1), weights.fetch(chunk + 1), copy_commit();
        wave.multiply(shared.chunks[chunk % BUFFERS], 0);
    }
#endif
    __syncthreads();
    wave.write_sums(shared);
    __syncthreads();

#if SPLITS > 1
    send_sums(shared, exchange);
    exchange.wait();
    auto total = [&](u32 row) {
        return add_up<SPLITS>([&](u32 split) { return exchange.inbox.sums[split][row * ROW_VECTORS + own_vector()]; });
    };
#else
    auto total = [&](u32 row) { return block_sums(shared, row, own_vector()); };
#endif
    allow_next_launch();  // any sooner is faster for one layer repeated, and slower for a network
    outputs.finish(out, epilogue, total);
}
