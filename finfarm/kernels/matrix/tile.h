// A wave's part of a matrix product on the matrix cores: sums[row, column] += Σ A[row, depth] · B[column, depth].
//
// A fragment is 16 lines of A or B, FRAGMENT_BYTES deep, spread over the lanes. The platform's header gives
// multiply_add(In(), sums, a, b) for one 16 × 16 tile.

#if HAS_MFMA
constexpr int FRAGMENT_BYTES = 64, FRAGMENT_WORDS = 4;
#elif HAS_WMMA_GFX11
constexpr int FRAGMENT_BYTES = 32, FRAGMENT_WORDS = 8;
#else
constexpr int FRAGMENT_BYTES = 32, FRAGMENT_WORDS = 4;
#endif
constexpr int SUMS = 16 * 16 / WAVE;
using Fragment = Vec<u32, FRAGMENT_WORDS>;

#include "matrix/PLATFORM.h"

template <class In> struct SumOf { using type = float; };
template <> struct SumOf<i8> { using type = int; };

// One operand of the product: COUNT fragments, loaded from shared memory.
//
// `at(line, depth)` is an element's address. Sixteen bytes along the depth must be contiguous; or, if TRANSPOSED,
// along the lines. `line(f, i)` is the matrix line that fragment f holds at its index i.
template <class In, int COUNT, bool TRANSPOSED, bool IS_B> struct Fragments {
    static_assert(!TRANSPOSED || sizeof(In) == 2);
    static constexpr int CHUNK = 16 / sizeof(In);
    Fragment of[COUNT];

#if HAS_MMA
    static constexpr int INTERLEAVE = 1;

    // B's four 8×8 matrices are loaded in a different order from A's, which makes each instruction's pair of registers adjacent.
    template <class At> DEVICE void load_from(At at) {
        u32 lane = threadIdx.x % WAVE, odd = lane / 8 % 2, late = lane / 16;
        u32 line = (IS_B ? late : odd) * 8, depth = (IS_B ? odd : late) * CHUNK;
        (TRANSPOSED ? depth : line) += lane % 8;
        UNROLL for (int f = 0; f < COUNT; f++) of[f] = load_matrices<TRANSPOSED>(at(16 * f + line, depth));
    }
#else
    // There is no transposing load, so a lane reads INTERLEAVE neighbouring lines at once, one for each fragment.
    static constexpr int INTERLEAVE = TRANSPOSED ? lesser(COUNT & -COUNT, 8) : 1;

    template <class At> DEVICE void load_from(At at) {
        constexpr int DEPTH = sizeof(Fragment) / sizeof(In);
        u32 line = threadIdx.x % 16, depth = threadIdx.x % WAVE / 16 * DEPTH % (FRAGMENT_BYTES / sizeof(In));
        if constexpr (TRANSPOSED) {
            UNROLL for (int f = 0; f < COUNT; f += INTERLEAVE)
                UNROLL for (int word = 0; word < FRAGMENT_WORDS; word++) {
                    auto low = load<INTERLEAVE>(at(16 * f + line * INTERLEAVE, depth + 2 * word));
                    auto high = load<INTERLEAVE>(at(16 * f + line * INTERLEAVE, depth + 2 * word + 1));
                    UNROLL for (int i = 0; i < INTERLEAVE; i++) of[f + i][word] = low[i].bits | u32(high[i].bits) << 16;
                }
        } else {
            UNROLL for (int f = 0; f < COUNT; f++)
                UNROLL for (int word = 0; word < FRAGMENT_WORDS; word += 4) {
                    auto words = load<4>((const u32*)at(16 * f + line, depth + word / 4 * CHUNK));
                    UNROLL for (int i = 0; i < 4; i++) of[f][word + i] = words[i];
                }
        }
    }
#endif

    static DEVICE u32 line(int f, u32 i) { return (f / INTERLEAVE * 16 + i) * INTERLEAVE + f % INTERLEAVE; }
};

// Where a lane's sum i lies in a 16 × 16 tile. Each SUM_RUN of them are neighbours in a row.
#if HAS_MMA
constexpr int SUM_RUN = 2;
DEVICE u32 sum_row(int i) { return threadIdx.x % WAVE / 4 + i / 2 % 2 * 8; }
DEVICE u32 sum_column(int i) { return threadIdx.x % 4 * 2 + i % 2 + i / 4 * 8; }
#elif HAS_WMMA_GFX11
constexpr int SUM_RUN = 1;
DEVICE u32 sum_row(int) { return threadIdx.x % 16; }
DEVICE u32 sum_column(int i) { return 2 * i + threadIdx.x % WAVE / 16; }
#else
constexpr int SUM_RUN = 4;
DEVICE u32 sum_row(int) { return threadIdx.x % 16; }
DEVICE u32 sum_column(int i) { return threadIdx.x % WAVE / 16 * SUMS + i; }
#endif

// The sums of a wave: DOWN × ACROSS tiles.
template <class In, int DOWN, int ACROSS, bool TRANSPOSED_A, bool TRANSPOSED_B> struct WaveTile {
    using Sum = typename SumOf<In>::type;
    using A = Fragments<In, DOWN, TRANSPOSED_A, false>;
    using B = Fragments<In, ACROSS, TRANSPOSED_B, true>;
    static constexpr int DEPTH = FRAGMENT_BYTES / sizeof(In), RUN = B::INTERLEAVE == 1 ? SUM_RUN : 1;
    Vec<Sum, SUMS> sums[DOWN][ACROSS] = {};

    DEVICE void add(const A& a, const B& b) {
        UNROLL for (int i = 0; i < DOWN; i++)
            UNROLL for (int j = 0; j < ACROSS; j++) multiply_add(In(), sums[i][j], a.of[i], b.of[j]);
    }

    // Calls visit(row, column, values) for each RUN neighbouring sums of this lane.
    template <class Visit> DEVICE void each_run(Visit visit) const {
        UNROLL for (int i = 0; i < DOWN; i++)
            UNROLL for (int j = 0; j < ACROSS; j++)
                UNROLL for (int first = 0; first < SUMS; first += RUN) {
                    Vec<Sum, RUN> values;
                    UNROLL for (int k = 0; k < RUN; k++) values[k] = sums[i][j][first + k];
                    visit(A::line(i, sum_row(first)), B::line(j, sum_column(first)), values);
                }
    }
};

// Sums as they are stored: rounded if they are floats.
template <class Out, int COUNT> DEVICE Vec<Out, COUNT> finished(const Vec<float, COUNT>& sums) {
    return narrow<Out>(sums);
}
template <class Out, int COUNT> DEVICE Vec<Out, COUNT> finished(const Vec<int, COUNT>& sums) { return sums; }

// The index of [outer][inner] in a shared array with rows of WIDTH elements, a power of two. A row's 16-byte
// chunks are permuted so that eight neighbouring rows have any one of them in different banks.
template <class V, int WIDTH> DEVICE u32 swizzled(u32 outer, u32 inner) {
    constexpr u32 CHUNK = 16 / sizeof(V), KEYS = lesser<u32>(WIDTH / CHUNK, 8);
    return outer * WIDTH + (inner ^ (outer % 8 / (8 / KEYS) * CHUNK));
}
