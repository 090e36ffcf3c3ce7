// A thread's OWN_ROWS × OWN_COLUMNS sums, and the products that add TERMS terms to them.
//
// The threads form a grid with ACROSS columns. In shared memory, a term's values for all the rows are contiguous, as
// are those for the columns. `read` fills one of two sets of fragments from there, while `multiply` uses the other.

constexpr int ACROSS = COLUMNS / OWN_COLUMNS, THREADS = ROWS / OWN_ROWS * ACROSS;

// One term's values for a thread, read four at a time from places that are spread evenly over the tile.
template <int COUNT, int EXTENT> struct Fragment {
    static constexpr int GAP = EXTENT / (COUNT / 4);
    Vec<Sum, 4> quads[COUNT / 4];

    DEVICE void read(const Sum* from) { UNROLL for (int q = 0; q < COUNT / 4; q++) quads[q] = load<4>(from + q * GAP); }
    DEVICE Sum operator[](int i) const { return quads[i / 4][i % 4]; }
    static DEVICE int position(int thread, int i) { return i / 4 * GAP + thread * 4 + i % 4; }
};
using Columns = Fragment<OWN_COLUMNS, COLUMNS>;

#if __AMDGCN__
// A 32-bit multiplication has a quarter of the rate of a 24-bit one, and int8 needs no more.
DEVICE int product(int a, int b) { return (a << 8 >> 8) * (b << 8 >> 8); }
DEVICE float product(float a, float b) { return a * b; }

// No instruction moves across the first, and a sum is complete at the second. Without them, LLVM loads just before
// the use, and reads a whole step's fragments before it multiplies any, which spills.
DEVICE void keep_order() { copy_commit(); }
DEVICE void complete(Sum& sum) { asm volatile("" : "+v"(sum)); }
#else
DEVICE Sum product(Sum a, Sum b) { return a * b; }
DEVICE void keep_order() {}
DEVICE void complete(Sum&) {}
#endif

#if MFMA
#include "matrix/fp32.h"
#include "matrix/schedule.h"

// A wave is 4 × 16 threads. Each lane reads neighbouring rows, and gives one to each of the DOWN tiles. So the rows
// of its sums are neighbours too.
struct ThreadTile {
    static constexpr int TERMS = 4, DOWN = OWN_ROWS / 4;
    const int term = threadIdx.x % WAVE / 16, wave = threadIdx.x / WAVE;
    const int down = wave / (ACROSS / 16) * 4 + term, across = wave % (ACROSS / 16) * 16 + threadIdx.x % 16;
    const int first_row = (down / 4 * 16 + threadIdx.x % 16) * DOWN;
    Vec<float, DOWN> a[2];
    Columns b[2];
    FourSums sums[DOWN][OWN_COLUMNS] = {};

    DEVICE void read(int set, const Sum* rows, const Sum* columns) { a[set] = load<DOWN>(rows), b[set].read(columns); }
    DEVICE void multiply(int set) {
        begin_products();
        multiply_add_fp32(sums, a[set], bit_cast<Vec<float, OWN_COLUMNS>>(b[set]));
        end_products();
    }
    DEVICE Sum sum(int i, int j) const { return sums[i % DOWN][j][i / DOWN]; }
    DEVICE int row(int i) const { return down * OWN_ROWS + i; }
};
#else
// Four neighbouring threads form a square: a 16-byte read that pairs of them share takes half the time.
struct ThreadTile {
    static constexpr int TERMS = 1, term = 0;
    const int square = threadIdx.x / 4;
    const int down = square / (ACROSS / 2) * 2 + threadIdx.x / 2 % 2, across = square % (ACROSS / 2) * 2 + threadIdx.x % 2;
    const int first_row = down * 4;
    Fragment<OWN_ROWS, ROWS> a[2];
    Columns b[2];
    Sum sums[OWN_ROWS][OWN_COLUMNS] = {};

    DEVICE void read(int set, const Sum* rows, const Sum* columns) { a[set].read(rows), b[set].read(columns); }
    DEVICE void multiply(int set) {
        UNROLL for (int i = 0; i < OWN_ROWS; i++)
            UNROLL for (int k = 0; k < OWN_COLUMNS; k++) {
                const int j = i % 2 ? OWN_COLUMNS - 1 - k : k;  // serpentine order: each product reuses an operand
                sums[i][j] += product(a[set][i], b[set][j]);
            }
        UNROLL for (int i = 0; i < OWN_ROWS * OWN_COLUMNS; i++) complete(sums[i / OWN_COLUMNS][i % OWN_COLUMNS]);
        keep_order();
    }
    DEVICE Sum sum(int i, int j) const { return sums[i][j]; }
    DEVICE int row(int i) const { return a[0].position(down, i); }
};
#endif
