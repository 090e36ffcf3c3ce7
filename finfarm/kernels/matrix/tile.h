// A wave's part of a matrix product on the matrix cores: sums[row, column] += Σ A[row, depth] · B[column, depth].
//
// A fragment is MATRIX_SIDE lines of A or B, FRAGMENT_BYTES deep, spread over the lanes. The platform's header gives
// multiply_add(In(), sums, a, b) for one square tile. `In` is half, bfloat16 or i8. With HAS_MMA or HAS_MFMA_XF32 it
// may also be float, which is multiplied as TF32.
//
// A build may set two macros on AMD, whose best values only timing can tell. MFMA_32 takes the 32 × 32 instructions in
// place of 16 × 16. SCHEDULE is described in schedule.h.

#if MFMA_32
constexpr int MATRIX_SIDE = 32;
#else
constexpr int MATRIX_SIDE = 16;
#endif

#if HAS_MFMA
constexpr int FRAGMENT_BYTES = 16 * WAVE / MATRIX_SIDE, FRAGMENT_WORDS = 4;
#elif HAS_WMMA_GFX11
constexpr int FRAGMENT_BYTES = 32, FRAGMENT_WORDS = 8;
#else
constexpr int FRAGMENT_BYTES = 32, FRAGMENT_WORDS = 4;
#endif
constexpr int SUMS = MATRIX_SIDE * MATRIX_SIDE / WAVE;
using Fragment = Vec<u32, FRAGMENT_WORDS>;

#include "matrix/PLATFORM.h"
#include "matrix/accumulators.h"
#include "matrix/schedule.h"

// One word from the low halves of two, or from their high halves.
DEVICE u32 join_halves(u32 first, u32 second, bool high) {
#if ON_CPU
    return high ? first >> 16 | (second & 0xffff0000) : (first & 0xffff) | second << 16;
#elif HAS_MMA
    return __byte_perm(first, second, high ? 0x7632 : 0x5410);
#else
    return __builtin_amdgcn_perm(second, first, high ? 0x07060302 : 0x05040100);
#endif
}

// mma.sync truncates a float to TF32, so adding half a unit first rounds it to nearest. This takes two instructions,
// and unlike an integer addition it keeps every NaN.
DEVICE u32 round_to_tf32(u32 word) { return bit_cast<u32>(bit_cast<float>(word & 0xff800000) * 0x1p-11f + bit_cast<float>(word)); }

#if HAS_LDS_TRANSPOSE
template <class In> constexpr bool TRANSPOSING_READ = sizeof(In) == 2;
#else
template <class In> constexpr bool TRANSPOSING_READ = false;
#endif

// One operand of the product: COUNT fragments, loaded from shared memory.
//
// `at(line, depth)` is an element's address. Sixteen bytes along the depth must be contiguous; or, if TRANSPOSED,
// along the lines. `line(f, i)` is the matrix line that fragment f holds at its index i.
template <class In, int COUNT, bool TRANSPOSED, bool IS_B> struct Fragments {
    static_assert(!TRANSPOSED || sizeof(In) > 1);
    static constexpr int CHUNK = 16 / sizeof(In);
    Fragment of[COUNT];

#if HAS_MMA
    static constexpr int INTERLEAVE = 1;

    // B's four 8×8 matrices are loaded in a different order from A's, which makes each instruction's pair of registers adjacent.
    template <class At> DEVICE void load_from(At at) {
        u32 lane = threadIdx.x % WAVE, odd = lane / 8 % 2, late = lane / 16;
        if constexpr (TRANSPOSED && sizeof(In) == 4) {  // ldmatrix transposes only 16-bit elements
            UNROLL for (int f = 0; f < COUNT; f++)
                UNROLL for (u32 m = 0; m < 4; m++) {
                    u32 line = (IS_B ? m / 2 : m % 2) * 8 + lane / 4, depth = (IS_B ? m % 2 : m / 2) * CHUNK + lane % 4;
                    of[f][m] = *(const u32*)at(16 * f + line, depth);
                }
        } else {
            u32 line = (IS_B ? late : odd) * 8, depth = (IS_B ? odd : late) * CHUNK;
            (TRANSPOSED ? depth : line) += lane % 8;
            UNROLL for (int f = 0; f < COUNT; f++) of[f] = load_matrices<TRANSPOSED>(at(16 * f + line, depth));
        }
        if constexpr (sizeof(In) == 4)
            UNROLL for (int f = 0; f < COUNT; f++)
                UNROLL for (int m = 0; m < 4; m++) of[f][m] = round_to_tf32(of[f][m]);
    }
#else
    // Without a transposing read, a lane reads INTERLEAVE neighbouring lines at once, one for each fragment.
    static constexpr int INTERLEAVE = TRANSPOSED && !TRANSPOSING_READ<In> ? lesser(COUNT & -COUNT, CHUNK) : 1;

    template <class At> DEVICE void load_from(At at) {
        constexpr int DEPTH = sizeof(Fragment) / sizeof(In);
        u32 line = threadIdx.x % MATRIX_SIDE, depth = threadIdx.x % WAVE / MATRIX_SIDE * DEPTH % (FRAGMENT_BYTES / sizeof(In));
        if constexpr (TRANSPOSED && TRANSPOSING_READ<In>) {
            UNROLL for (int f = 0; f < COUNT; f++)
                UNROLL for (int word = 0; word < FRAGMENT_WORDS; word += 2) {
                    auto words = read_transposed(at(MATRIX_SIDE * f + line / 16 * 16 + line % 4 * 4, depth + 2 * word + line % 16 / 4));
                    of[f][word] = words[0], of[f][word + 1] = words[1];
                }
        } else if constexpr (TRANSPOSED && sizeof(In) == 4) {
            UNROLL for (int f = 0; f < COUNT; f += INTERLEAVE)
                UNROLL for (int word = 0; word < FRAGMENT_WORDS; word++) {
                    auto words = load<INTERLEAVE>((const u32*)at(MATRIX_SIDE * f + line * INTERLEAVE, depth + word));
                    UNROLL for (int i = 0; i < INTERLEAVE; i++) of[f + i][word] = words[i];
                }
        } else if constexpr (TRANSPOSED && INTERLEAVE > 1) {
            UNROLL for (int f = 0; f < COUNT; f += INTERLEAVE)
                UNROLL for (int word = 0; word < FRAGMENT_WORDS; word++) {
                    auto low = load<INTERLEAVE / 2>((const u32*)at(MATRIX_SIDE * f + line * INTERLEAVE, depth + 2 * word));
                    auto high = load<INTERLEAVE / 2>((const u32*)at(MATRIX_SIDE * f + line * INTERLEAVE, depth + 2 * word + 1));
                    UNROLL for (int i = 0; i < INTERLEAVE; i++) of[f + i][word] = join_halves(low[i / 2], high[i / 2], i % 2);
                }
        } else if constexpr (TRANSPOSED) {
            using Halves = unsigned short __attribute__((ext_vector_type(2)));  // RDNA reads into either half of a register
            UNROLL for (int f = 0; f < COUNT; f++)
                UNROLL for (int word = 0; word < FRAGMENT_WORDS; word++) {
                    const In *low = at(MATRIX_SIDE * f + line, depth + 2 * word), *high = at(MATRIX_SIDE * f + line, depth + 2 * word + 1);
                    of[f][word] = __builtin_bit_cast(u32, Halves{low->bits, high->bits});
                }
        } else {
            UNROLL for (int f = 0; f < COUNT; f++)
                UNROLL for (int word = 0; word < FRAGMENT_WORDS; word += 4) {
                    auto words = load<4>((const u32*)at(MATRIX_SIDE * f + line, depth + word / 4 * CHUNK));
                    UNROLL for (int i = 0; i < 4; i++) of[f][word + i] = words[i];
                }
        }
    }
#endif

    static DEVICE u32 line(int f, u32 i) { return (f / INTERLEAVE * MATRIX_SIDE + i) * INTERLEAVE + f % INTERLEAVE; }
};

// Where a lane's sum i lies in a tile. Each SUM_RUN of them are neighbours in a row.
#if HAS_MMA
constexpr int SUM_RUN = 2;
DEVICE u32 sum_row(int i) { return threadIdx.x % WAVE / 4 + i / 2 % 2 * 8; }
DEVICE u32 sum_column(int i) { return threadIdx.x % 4 * 2 + i % 2 + i / 4 * 8; }
#elif HAS_WMMA_GFX11
constexpr int SUM_RUN = 1;
DEVICE u32 sum_row(int) { return threadIdx.x % 16; }
DEVICE u32 sum_column(int i) { return 2 * i + threadIdx.x % WAVE / 16; }
#elif MFMA_32
constexpr int SUM_RUN = 4;
DEVICE u32 sum_row(int) { return threadIdx.x % 32; }
DEVICE u32 sum_column(int i) { return i / 4 * 8 + threadIdx.x % WAVE / 32 * 4 + i % 4; }
#else
constexpr int SUM_RUN = 4;
DEVICE u32 sum_row(int) { return threadIdx.x % 16; }
DEVICE u32 sum_column(int i) { return threadIdx.x % WAVE / 16 * SUMS + i; }
#endif

// The sums of a wave: DOWN × ACROSS tiles.
template <class In, int DOWN, int ACROSS, bool TRANSPOSED_A, bool TRANSPOSED_B>
struct WaveTile : Accumulators<In, DOWN, ACROSS> {
    using Sum = typename SumOf<In>::type;
    using A = Fragments<In, DOWN, TRANSPOSED_A, false>;
    using B = Fragments<In, ACROSS, TRANSPOSED_B, true>;
    static constexpr int DEPTH = FRAGMENT_BYTES / sizeof(In), RUN = B::INTERLEAVE == 1 ? SUM_RUN : 1;

    DEVICE void add(const A& a, const B& b) {
        begin_products();
        UNROLL for (int i = 0; i < DOWN; i++)
            UNROLL for (int j = 0; j < ACROSS; j++) this->add_to(i, j, a.of[i], b.of[j]);
        end_products();
    }

    // Calls visit(row, column, values) for each RUN neighbouring sums of this lane.
    template <class Visit> DEVICE void each_run(Visit visit) const {
        UNROLL for (int i = 0; i < DOWN; i++)
            UNROLL for (int j = 0; j < ACROSS; j++)
                UNROLL for (int first = 0; first < SUMS; first += RUN) {
                    Vec<Sum, RUN> values;
                    UNROLL for (int k = 0; k < RUN; k++) values[k] = this->total(i, j)[first + k];
                    visit(A::line(i, sum_row(first)), B::line(j, sum_column(first)), values);
                }
    }
};

// Sums as they are stored: rounded if they are floats.
template <class Out, int COUNT> DEVICE Vec<Out, COUNT> finished(const Vec<float, COUNT>& sums) {
    return narrow<Out>(sums);
}
template <class Out, int COUNT> DEVICE Vec<Out, COUNT> finished(const Vec<int, COUNT>& sums) { return sums; }

// The index of [outer][inner] in a shared array with rows of WIDTH elements, a power of two. A row's chunks of
// CHUNK_BYTES are permuted so that 128 / CHUNK_BYTES neighbouring rows have any one of them in different banks.
template <class V, int WIDTH, int CHUNK_BYTES = 16> DEVICE u32 swizzled(u32 outer, u32 inner) {
    constexpr u32 CHUNK = CHUNK_BYTES / sizeof(V), PERIOD = 128 / CHUNK_BYTES, KEYS = lesser<u32>(WIDTH / CHUNK, PERIOD);
    return outer * WIDTH + (inner ^ (outer % PERIOD / (PERIOD / KEYS) * CHUNK));
}

// The same for a tile that is stored as [depth][WIDTH lines], and read as a TRANSPOSED operand. A fragment reads
// eight lines at each depth. gfx950's reads take 16 lines at depths 0 to 3 and 8 to 11 at once, from 256 bytes of banks.
template <class V, int WIDTH> DEVICE u32 swizzled_transposed(u32 depth, u32 line) {
    if constexpr (TRANSPOSING_READ<V>) {
        constexpr u32 KEYS = lesser(WIDTH / 16, 8);
        const u32 key = MATRIX_SIDE == 16 ? depth % 4 + depth / 8 % 2 * 4 : depth % 4 * 2;
        return depth * WIDTH + (line ^ (key / (8 / KEYS) * 16));
    } else return swizzled<V, WIDTH, greater<int>(8 * sizeof(V), 16)>(depth, line);
}
