// A thread's OWN_ROWS × OWN_COLUMNS sums, and the products that add TERMS terms to them.
//
// A thread's Place is in a grid with ACROSS columns. In shared memory, a term's values for all the rows are contiguous,
// as are those for the columns. Of each TERMS terms, a thread reads the Rows and Columns of one.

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
constexpr int TERMS = 4, DOWN = OWN_ROWS / 4;
struct Place {
    const int term = threadIdx.x % WAVE / 16, wave = threadIdx.x / WAVE;
    const int down = wave / (ACROSS / 16) * 4 + term, across = wave % (ACROSS / 16) * 16 + threadIdx.x % 16;
    DEVICE int first_read() const { return (down / 4 * 16 + threadIdx.x % 16) * DOWN; }
    DEVICE int row(int i) const { return down * OWN_ROWS + i; }
};

struct Rows {
    Vec<float, DOWN> values;
    DEVICE void read(const float* from) { values = load<DOWN>(from); }
};

using Sums = FourSums[DOWN][OWN_COLUMNS];
DEVICE float sum_at(const Sums& sums, int i, int j) { return sums[i % DOWN][j][i / DOWN]; }

DEVICE void multiply(Sums& sums, const Rows& a, const Columns& b) {
    begin_products();
    multiply_add_fp32(sums, a.values, bit_cast<Vec<float, OWN_COLUMNS>>(b));
    end_products();
}
#else
using Rows = Fragment<OWN_ROWS, ROWS>;

// Four neighbouring threads form a square: a 16-byte read that pairs of them share takes half the time.
constexpr int TERMS = 1;
struct Place {
    static constexpr int term = 0;
    const int square = threadIdx.x / 4;
    const int down = square / (ACROSS / 2) * 2 + threadIdx.x / 2 % 2, across = square % (ACROSS / 2) * 2 + threadIdx.x % 2;
    DEVICE int first_read() const { return down * 4; }
    DEVICE int row(int i) const { return Rows::position(down, i); }
};

using Sums = Sum[OWN_ROWS][OWN_COLUMNS];
DEVICE Sum sum_at(const Sums& sums, int i, int j) { return sums[i][j]; }

DEVICE void multiply(Sums& sums, const Rows& a, const Columns& b) {
    UNROLL for (int i = 0; i < OWN_ROWS; i++)
        UNROLL for (int k = 0; k < OWN_COLUMNS; k++) {
            const int j = i % 2 ? OWN_COLUMNS - 1 - k : k;  // serpentine order: each product reuses an operand
            sums[i][j] += product(a[i], b[j]);
        }
    UNROLL for (int i = 0; i < OWN_ROWS * OWN_COLUMNS; i++) complete(sums[i / OWN_COLUMNS][i % OWN_COLUMNS]);
    keep_order();
}
#endif
