// Copies the tiles of one operand from global to shared memory.
//
// In global memory, VECTOR elements are contiguous: along the depth, or along the operand's lines if TRANSPOSED.

constexpr int THREADS = WAVES_DOWN * WAVES_ACROSS * WAVE;

// The ways to copy a tile. solver.py chooses. All but the last keep the tile's orientation.
enum Copy {
    ASYNC,        // NVIDIA's asynchronous copies
    TO_LDS,       // gfx950's loads to LDS
    HELD,         // through registers
    TRANSPOSING,  // through registers, where the tile is transposed once in place of once for each wave that reads it
};

// How the threads cover an array of OUTER × INNER in vectors of VECTOR, with neighbours along the inner axis.
template <int OUTER, int INNER, int VECTOR> struct ThreadLayout {
    static constexpr int LANES = lesser(INNER / VECTOR, THREADS), LINES = lesser(THREADS / LANES, OUTER);
    static constexpr int INNERS = INNER / VECTOR / LANES, OUTERS = OUTER / LINES;
    static constexpr bool ALL_ACTIVE = LANES * LINES == THREADS;
    static DEVICE bool active() { return ALL_ACTIVE || threadIdx.x < LANES * LINES; }
    static DEVICE u32 inner(int i) { return (threadIdx.x % LANES + i * LANES) * VECTOR; }
    static DEVICE u32 outer(int o) { return threadIdx.x / LANES % LINES + o * LINES; }
};

// The same, where a thread's vectors are neighbours along the outer axis. LANES threads cover 128 bytes.
template <int OUTER, int INNER, int VECTOR> struct BlockLayout {
    static constexpr int LANES = lesser(INNER, 64) / VECTOR, INNERS = 1, OUTERS = OUTER * INNER / VECTOR / THREADS;
    static constexpr int LINES = OUTER / OUTERS;
    static constexpr bool ALL_ACTIVE = true;
    static DEVICE bool active() { return true; }
    static DEVICE u32 inner(int) { return (threadIdx.x % LANES + threadIdx.x % THREADS / (LANES * LINES) * LANES) * VECTOR; }
    static DEVICE u32 outer(int o) { return threadIdx.x / LANES % LINES * OUTERS + o; }
};

template <Copy COPY, int... SHAPE> struct LayoutFor { using type = ThreadLayout<SHAPE...>; };
template <int... SHAPE> struct LayoutFor<TRANSPOSING, SHAPE...> { using type = BlockLayout<SHAPE...>; };

template <int AXIS, int TILE, bool TRANSPOSED, int VECTOR, Copy COPY> struct TileLoader {
    using Threads = typename LayoutFor<COPY, TRANSPOSED ? TILE_DEPTH : TILE, TRANSPOSED ? TILE : TILE_DEPTH, VECTOR>::type;
    using Words = typename Raw<VECTOR * sizeof(In)>::type;
    static constexpr int SIZE = TILE * TILE_DEPTH;
    static constexpr int LINES = TRANSPOSED ? Threads::INNERS : Threads::OUTERS;
    static constexpr int DEPTHS = TRANSPOSED ? Threads::OUTERS : Threads::INNERS;
    static constexpr bool STORED_TRANSPOSED = TRANSPOSED && COPY != TRANSPOSING;

    const In* tensor;
    Location lines[LINES];
    Words held[DEPTHS][LINES];

    // An element's index in shared memory. A transposing copy writes every eighth line at once, so those differ in
    // their banks too.
    static DEVICE u32 slot(u32 line, u32 depth) {
        if constexpr (STORED_TRANSPOSED) return swizzled_transposed<In, TILE>(depth, line);
        else if constexpr (COPY == TRANSPOSING) return swizzled<In, TILE_DEPTH>(line, depth ^ (line & (TILE_DEPTH - 8)));
        else return swizzled<In, TILE_DEPTH>(line, depth);
    }

    // A load to LDS writes its lanes in order, so each lane fetches the vector that the swizzle puts in its place.
    static DEVICE u32 inner(int i) {
        if constexpr (COPY != TO_LDS) return Threads::inner(i);
        else if constexpr (TRANSPOSED) return slot(Threads::inner(i), Threads::outer(0)) % TILE;
        else return slot(Threads::outer(0), Threads::inner(i)) % TILE_DEPTH;
    }
    static DEVICE u32 line(int i) { return TRANSPOSED ? inner(i) : Threads::outer(i); }
    static DEVICE u32 depth(int i) { return TRANSPOSED ? Threads::outer(i) : inner(i); }

    // Lines past the end repeat the first; their sums are never stored.
    DEVICE TileLoader(const In* tensor, const View& view, Count first) : tensor(tensor) {
        UNROLL for (int i = 0; i < LINES; i++) {
            bool exists = max_length(AXIS) % TILE == 0 || first + line(i) < length(view.sizes, AXIS);
            lines[i] = view.locate<AXIS, DEPTH_AXIS, TILE>(first, exists ? line(i) : 0);
        }
    }

    // Locating a depth in the source may take divisions. Four neighbouring lanes have the same depths, so on AMD each
    // then locates one in four, for all of them.
    static constexpr bool DIVIDES = DEPTH_AXIS == PIXELS ? !POINTWISE : FILTER_SIZE > 1 && !(TAP_MAJOR && CHANNELS % TILE_DEPTH == 0);
    static constexpr bool QUADS = TRANSPOSED && DEPTHS > 1 && Threads::ALL_ACTIVE && Threads::LANES >= 4;
    static constexpr bool SHARES = BUFFER_LOADS && AXIS != FEATURES && DIVIDES && QUADS && sizeof(Offset) + sizeof(Packed) == 8;

    static DEVICE Location locate_in_quad(const View& view, Count first, int d) {
        const u32 share = threadIdx.x % lesser(DEPTHS, 4);
        const Location own = view.locate<DEPTH_AXIS, AXIS, TILE_DEPTH>(first, depth(d / 4 * 4 + share));
        return {Offset(quad_broadcast(own.offset, d % 4)), quad_broadcast(own.at, d % 4), true};
    }

    // Starts loading the tile at depth `first`, with zeros from `end` on.
    DEVICE void fetch(In* tile, const View& view, Count first, Count end) {
        constexpr bool whole = (DEPTH_AXIS == TAPS && PHASES > 1 ? CHANNELS : max_length(DEPTH_AXIS)) % TILE_DEPTH == 0;
        if (!Threads::active()) return;
        UNROLL for (int d = 0; d < DEPTHS; d++) {
            Location term = SHARES ? locate_in_quad(view, first, d) : view.locate<DEPTH_AXIS, AXIS, TILE_DEPTH>(first, depth(d));
            bool exists = term.valid & (first + (whole ? 0 : depth(d)) < end);
            UNROLL for (int i = 0; i < LINES; i++) {
                const Offset offset = lines[i].offset + term.offset;
                bool valid = exists & inside(view.sizes, lines[i].at + term.at);
                if constexpr (COPY == ASYNC) copy_async((Words*)(tile + slot(line(i), depth(d))), tensor, offset, valid);
                else if constexpr (COPY == TO_LDS) load_to_shared((Words*)tile + (d + i) * THREADS + wave_index() * WAVE, tensor, offset, valid);
                else held[d][i] = load_or_zero<Words>(tensor, offset, valid);
            }
        }
    }

    DEVICE void store_shared(In* tile) const {
        if constexpr (COPY == TRANSPOSING) {
            UNROLL for (int e = 0; e < VECTOR; e++) {
                Vec<u32, DEPTHS / 2> words;
                UNROLL for (int d = 0; d < DEPTHS; d += 2) words[d / 2] = join_halves(held[d][0][e / 2], held[d + 1][0][e / 2], e % 2);
                store((u32*)(tile + slot(line(0) + e, depth(0))), words);
            }
        } else if constexpr (COPY == HELD) {
            if (!Threads::active()) return;
            UNROLL for (int d = 0; d < DEPTHS; d++)
                UNROLL for (int i = 0; i < LINES; i++)
                    store(tile + slot(line(i), depth(d)), bit_cast<Vec<In, VECTOR>>(held[d][i]));
        }
    }
};
