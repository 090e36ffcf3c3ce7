// Forward and backward-data convolution on the matrix cores, from a patch of the source in shared memory.
//
// A block computes one tile of pixels for FEATURES of the dest's channels. For each CHUNKS chunks of the source's
// channels it loads the patch and the filters, then multiplies them at every tap. Backward data is the same with
// the filters flipped, which the packing kernel does.

#include "conv/epilogue.h"
#include "conv/patch/patch.h"

using Source = Side<!BACKWARD_DATA>;
using Dest = Side<BACKWARD_DATA>;
using Patch = Box<Source, true, CHUNKS, PATCH_PIXELS>;

// The depth runs over taps and then chunks, a fragment at a time.
constexpr u32 FRAGMENT_CHUNKS = FRAGMENT_BYTES / 16, STEPS = ceil_div(TAPS * CHUNKS, FRAGMENT_CHUNKS);
constexpr u32 ROUNDS = ceil_div(Source::CHANNELS, CHUNKS * CHUNK), FEATURE_TILES = ceil_div(Dest::CHANNELS, FEATURES);
constexpr u32 FILTER_CHUNKS = STEPS * FRAGMENT_CHUNKS * FEATURES;

// Reorders the filters as blocks read them: [group][feature tile][round][tap][chunk][feature][channel].
KERNEL BOUNDS(256, 1)
finfarm_conv_patch_pack_filters(const In* w, In* packed) {
    await_earlier();
    u32 index = blockIdx.x * 256 + threadIdx.x, piece = index / FILTER_CHUNKS;
    u32 depth_chunk = index % FILTER_CHUNKS / FEATURES;
    u32 group = piece / (ROUNDS * FEATURE_TILES);
    u32 feature = piece / ROUNDS % FEATURE_TILES * FEATURES + index % FEATURES;
    u32 tap = depth_chunk / CHUNKS, channel = (piece % ROUNDS * CHUNKS + depth_chunk % CHUNKS) * CHUNK;
    if (group >= GROUPS) return;
    Vec<In, CHUNK> chunk;
    UNROLL for (u32 c = 0; c < CHUNK; c++) {
        Location location = BACKWARD_DATA ? filter_location(group, channel + c, TAPS - 1 - tap, feature)
                                    : filter_location(group, feature, tap, channel + c);
        chunk[c] = load_or_zero(w + location.offset, location.valid);
    }
    store(packed + u64(index) * CHUNK, chunk);
}

// The sums' columns are the dest's contiguous axis: features if it has its channels last, else pixels.
constexpr bool PIXELS_DOWN = Dest::LAST;
constexpr u32 WAVE_PIXELS = ceil_div(TILE_PIXELS, 16 * WAVES_DOWN) * 16, WAVE_FEATURES = FEATURES / WAVES_ACROSS;
using Sums = WaveTile<In, (PIXELS_DOWN ? WAVE_PIXELS : WAVE_FEATURES) / 16,
                      (PIXELS_DOWN ? WAVE_FEATURES : WAVE_PIXELS) / 16, false, false>;

// Where a lane's chunk lies in the patch, from its pixel at the first tap.
DEVICE int chunk_distance(u32 depth_chunk) {
    return tap_distance(lesser(depth_chunk / CHUNKS, TAPS - 1)) * Patch::PIXEL_STEP + int(depth_chunk % CHUNKS) * Patch::CHUNK_STEP;
}

// UNROLLED steps from `first` on. If no fragment spans two taps, they are whole rows or planes of the filter, so
// the distance is a sum of three parts, and the one that changes from step to step is a constant.
DEVICE void multiply_steps(Sums& sums, const Patch& patch, const Chunk* filters, u32 first) {
    UNROLL for (u32 step = 0; step < UNROLLED; step++) {
        auto pixel_at = [&](u32 line, u32 depth) {
            const Chunk* pixel = patch.chunks + patch_pixel(wave_down() * WAVE_PIXELS + line) * Patch::PIXEL_STEP;
            if (CHUNKS % FRAGMENT_CHUNKS)
                return (const In*)(pixel + chunk_distance((first + step) * FRAGMENT_CHUNKS + depth / CHUNK));
            pixel += depth / CHUNK * Patch::CHUNK_STEP + chunk_distance(first * FRAGMENT_CHUNKS);
            return (const In*)(pixel + chunk_distance(step * FRAGMENT_CHUNKS));
        };
        auto filter_at = [&](u32 line, u32 depth) {
            const Chunk* feature =
                filters + ((first * FRAGMENT_CHUNKS + depth / CHUNK) * FEATURES + wave_across() * WAVE_FEATURES + line);
            return (const In*)(feature + step * (FRAGMENT_CHUNKS * FEATURES));
        };
        Sums::A a;
        Sums::B b;
        if (PIXELS_DOWN) a.load_from(pixel_at), b.load_from(filter_at);
        else a.load_from(filter_at), b.load_from(pixel_at);
        sums.add(a, b);
    }
}

// The sums pass through shared memory, so that the stores are whole vectors and whole cache lines. They are rounded
// on the way in, unless an epilogue still needs them.
#if FUSED
using Staged = float;
#else
using Staged = Out;
#endif

struct OutTile {
    static constexpr u32 PITCH = (PIXELS_DOWN ? FEATURES : WAVES_DOWN * WAVE_PIXELS) + 16 / sizeof(Out), RUN = Dest::RUN;
    static constexpr u32 USED = lesser<u32>(FEATURES, Dest::CHANNELS), RUNS = (PIXELS_DOWN ? USED : TILE_PIXELS) / RUN;
    static constexpr u32 VECTORS = TILE_PIXELS * USED / RUN, THREAD_VECTORS = ceil_div(VECTORS, THREADS);
    u32 group, tile, first_feature;

    static DEVICE const Staged* staged(u32 vector) {
        return (const Staged*)dynamic_shared() + vector / RUNS * PITCH + vector % RUNS * RUN;
    }

    DEVICE Location locate(u32 vector) const {
        u32 r = vector / RUNS, c = vector % RUNS * RUN;
        return Dest::of<false>(group, tile, PIXELS_DOWN ? r : c).channel<USED>(first_feature + (PIXELS_DOWN ? c : r));
    }

    // This thread's i-th vector.
    DEVICE Epilogue::StagedVector operator()(u32 i) const {
        const u32 vector = i * THREADS + threadIdx.x;
        const Location location = locate(vector);
        return {(const float*)staged(vector), Y_OFFSET(location.offset), location.valid && vector < VECTORS};
    }
};

DEVICE void store_tile(Out* out, const Sums& sums, const OutTile& tile, const Epilogue& epilogue) {
    constexpr u32 PITCH = OutTile::PITCH;
    u32 pixel = wave_down() * WAVE_PIXELS, feature = wave_across() * WAVE_FEATURES;
    Staged* mine = (Staged*)dynamic_shared() + (PIXELS_DOWN ? pixel * PITCH + feature : feature * PITCH + pixel);
    sums.each_run([&](u32 r, u32 c, const Vec<Sums::Sum, Sums::RUN>& values) {
        // Leaving out the padding's features lets the compiler drop their products.
        if (!PIXELS_DOWN || OutTile::USED == FEATURES || c < OutTile::USED) store(mine + r * PITCH + c, finished<Staged>(values));
    });
    __syncthreads();
#if FUSED
    epilogue.store_staged<OutTile::THREAD_VECTORS, OutTile::RUN>(out, tile);
#else
    _Pragma("unroll 4") for (u32 i = threadIdx.x; i < OutTile::VECTORS; i += THREADS)
        if (Location location = tile.locate(i); location.valid)
            store(out + location.offset, load<OutTile::RUN>(OutTile::staged(i)));
#endif
}

// One round's filters.
struct Filters {
    Chunk* chunks;
#if HAS_ASYNC_COPY
    DEVICE void load_global(const Chunk* from) const {
        from += threadIdx.x;
        _Pragma("unroll 8") for (u32 i = 0; i < FILTER_CHUNKS; i += THREADS)
            if (FILTER_CHUNKS % THREADS == 0 || i + threadIdx.x < FILTER_CHUNKS) copy_async(chunks + threadIdx.x + i, from + i);
    }
    DEVICE void store_shared() const {}
#else
    Chunk loaded[ceil_div(FILTER_CHUNKS, THREADS)];

    DEVICE void load_global(const Chunk* from) {
        UNROLL for (u32 first = 0; first < FILTER_CHUNKS; first += THREADS) {
            const u32 i = first + threadIdx.x % THREADS;
            loaded[first / THREADS] = load_or_zero<Chunk>(from, i, i < FILTER_CHUNKS);
        }
    }
    DEVICE void store_shared() const {
        UNROLL for (u32 first = 0; first < FILTER_CHUNKS; first += THREADS)
            if (u32 i = first + threadIdx.x % THREADS; i < FILTER_CHUNKS) store(chunks[i].at, loaded[first / THREADS]);
    }
#endif
};

KERNEL BOUNDS(THREADS, BLOCKS_PER_CU)
finfarm_conv_patch_data(const In* source, const Chunk* packed, Out* out EPILOGUE_PARAMETERS) {
    const Epilogue epilogue{EPILOGUE_ARGUMENTS};
    await_earlier();
    const u32 block = block_in_cache_order();
    u32 piece = block % (GROUPS * FEATURE_TILES), tile = block / (GROUPS * FEATURE_TILES);
    u32 group = piece / FEATURE_TILES;
    const OutTile out_tile{group, tile, piece % FEATURE_TILES * FEATURES};
    epilogue.prefetch_bias();
    epilogue.prefetch_residual<OutTile::THREAD_VECTORS>(out_tile);
    Filters filters = {(Chunk*)dynamic_shared()};
    Patch patch = {filters.chunks + FILTER_CHUNKS};
    Sums sums;
    for_each_round(
        0, ROUNDS, 1,
        [&](u32 round) {
            filters.load_global(packed + u64(piece * ROUNDS + round) * FILTER_CHUNKS);
            patch.load_global(source, group, tile, round * CHUNKS * CHUNK);
        },
        [&] { filters.store_shared(), patch.store_shared(); },
        [&] {
            _Pragma("unroll 1") for (u32 first = 0; first < STEPS; first += UNROLLED)
                multiply_steps(sums, patch, filters.chunks, first);
        });
    store_tile(out, sums, out_tile, epilogue);
}
