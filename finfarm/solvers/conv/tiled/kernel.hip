// Convolution as a matrix product on the ordinary multiply-add units: target = Leftᵀ · Right.
//
// A block makes ROWS × COLUMNS of the target, and a thread OWN_ROWS × OWN_COLUMNS of that in registers. The
// sum advances DEPTH terms a step. While one step is multiplied from shared memory, the next is on its way
// into registers; it is then converted and turned, so that a term's values are neighbours in the other buffer.

#include "conv/words.h"
#include "conv/tiled/operands.h"

constexpr int ACROSS = COLUMNS / OWN_COLUMNS, THREADS = ROWS / OWN_ROWS * ACROSS;

// Carries one operand's tile of EXTENT × DEPTH from global to shared memory. LANES neighbouring threads, and
// the WIDTH elements of one load, run along whichever is contiguous in memory: the terms if DEEP, else the extent.
template <class Operand, int EXTENT, bool DEEP, int WIDTH, int LANES, bool INTERLEAVE> struct Carrier {
    static constexpr int PITCH = EXTENT + 4;  // the padding spreads a turned tile's stores over the banks
    static constexpr int INNER = (DEEP ? DEPTH : EXTENT) / WIDTH, OUTER = DEEP ? EXTENT : DEPTH;
    static constexpr int LINES = lesser(OUTER, THREADS / LANES);
    static constexpr int FIXED = DEEP ? OUTER / LINES : INNER / LANES, MOVING = DEEP ? INNER / LANES : OUTER / LINES;
    static constexpr int POSITION_GAP = DEEP ? LINES : LANES * WIDTH, TERM_GAP = DEEP ? LANES * WIDTH : LINES;

    const T* tensor;
    Sum* to;  // this thread's first slot; the others follow at constant distances
    Place fixed[FIXED];
    Words<T, WIDTH> loaded[FIXED][MOVING];

    static DEVICE bool working() { return LANES * LINES == THREADS || threadIdx.x < LANES * LINES; }
    static DEVICE int inner() { return threadIdx.x % LANES * WIDTH; }
    static DEVICE int outer() { return threadIdx.x / LANES % LINES; }
    static DEVICE int position(int i) { return (DEEP ? outer() : inner()) + i * POSITION_GAP; }
    static DEVICE int term(int j) { return (DEEP ? inner() : outer()) + j * TERM_GAP; }

    // Positions past the operand's end repeat its last. What they add up to is never stored.
    DEVICE Carrier(const T* tensor, Sum* tile, int first, const Phase& phase)
        : tensor(tensor), to(tile + term(0) * PITCH + slot(position(0))) {
        UNROLL for (int i = 0; i < FIXED; i++) {
            const int index = first + position(i);
            fixed[i] = Operand::fixed(
                Operand::SIZE % EXTENT ? lesser(index, Operand::SIZE - (DEEP ? 1 : WIDTH)) : index, phase);
        }
    }

    DEVICE void request(int step, const Phase& phase) {
        // Evenly spaced places go into a load's constant offset.
        constexpr Index NEXT_FIXED = Operand::SIZE % EXTENT ? 0 : Operand::NEXT_FIXED * POSITION_GAP;
        constexpr Index NEXT_MOVING = Operand::NEXT_MOVING * TERM_GAP;
        UNROLL for (int j = 0; j < MOVING; j++) {
            const Place moving = Operand::moving(step, term(j), phase);
            const Index offset = NEXT_MOVING ? Operand::moving(step, term(0), phase).offset : moving.offset;
            UNROLL for (int i = 0; i < FIXED; i++) {
                const T* from = tensor + (fixed[NEXT_FIXED ? 0 : i].offset + offset);
                loaded[i][j].read(from + (i * i64(NEXT_FIXED) + j * i64(NEXT_MOVING)),
                                  working() & moving.valid & Operand::inside(fixed[i], moving));
            }
        }
    }

    // A thread multiplies four neighbouring slots. Interleaving fills them with positions ACROSS apart, so that
    // neighbouring threads hold neighbouring columns of a target that must be stored one element at a time.
    static DEVICE int slot(u32 position) {
        if (!INTERLEAVE) return position;
        return position / (4 * ACROSS) * (4 * ACROSS) + position % ACROSS * 4 + position / ACROSS % 4;
    }

    DEVICE void deliver() const {
        if (!working()) return;
        UNROLL for (int i = 0; i < FIXED; i++)
            UNROLL for (int j = 0; j < MOVING; j++) {
                Vec<Sum, WIDTH> values;
                UNROLL for (int e = 0; e < WIDTH; e++) values[e] = Sum(loaded[i][j][e]);
                Sum* first = to + j * TERM_GAP * PITCH + slot(i * POSITION_GAP);
                if constexpr (DEEP || INTERLEAVE) {
                    UNROLL for (int e = 0; e < WIDTH; e++) first[DEEP ? e * PITCH : slot(e)] = values[e];
                } else {
                    store(first, values);
                }
            }
    }
};

// One term's values for a thread, read four at a time from places that are spread evenly over the tile.
template <int COUNT, int EXTENT> struct Fragment {
    static constexpr int GAP = EXTENT / (COUNT / 4);
    Vec<Sum, 4> quads[COUNT / 4];

    DEVICE void read(const Sum* from) { UNROLL for (int q = 0; q < COUNT / 4; q++) quads[q] = load<4>(from + q * GAP); }
    DEVICE Sum operator[](int i) const { return quads[i / 4][i % 4]; }
    static DEVICE int position(int thread, int i) { return i / 4 * GAP + thread * 4 + i % 4; }
};

KERNEL BOUNDS(THREADS, RESIDENT)
finfarm_conv_register_tiled(const T* __restrict__ lefts, const T* __restrict__ rights, Out* __restrict__ targets) {
    // Blocks that share the larger operand, or write the same cache lines, run side by side.
    constexpr u32 ROW_TILES = (Left::SIZE + ROWS - 1) / ROWS, COLUMN_TILES = (Right::SIZE + COLUMNS - 1) / COLUMNS;
    u32 block = blockIdx.x, row_tile, column_tile;
    const Phase phase(take(block, PHASES));
    if (Left::SIZE <= Right::SIZE) row_tile = take(block, ROW_TILES), column_tile = take(block, COLUMN_TILES);
    else column_tile = take(block, COLUMN_TILES), row_tile = take(block, ROW_TILES);
    const int group = take(block, GROUPS), split = take(block, SPLITS);
    const int steps = (phase.terms() + DEPTH - 1) / DEPTH, share = (steps + SPLITS - 1) / SPLITS;
    const int begin = split * share, end = lesser(steps, begin + share);

    using LeftCarrier = Carrier<Left, ROWS, LEFT_LOADS, false>;
    using RightCarrier = Carrier<Right, COLUMNS, RIGHT_LOADS, INTERLEAVED>;
    constexpr int RIGHT_AT = DEPTH * LeftCarrier::PITCH, BUFFER = RIGHT_AT + DEPTH * RightCarrier::PITCH;
    Sum* shared = (Sum*)dynamic_shared();
    LeftCarrier left(lefts + group * Left::GROUP, shared, row_tile * ROWS, phase);
    RightCarrier right(rights + group * Right::GROUP, shared + RIGHT_AT, column_tile * COLUMNS, phase);

    // Four neighbouring threads form a square: a 16-byte read that pairs of them share takes half the time.
    const int square = threadIdx.x / 4;
    const int down = square / (ACROSS / 2) * 2 + threadIdx.x / 2 % 2;
    const int across = square % (ACROSS / 2) * 2 + threadIdx.x % 2;
    const Sum *from_left = shared + down * 4, *from_right = shared + RIGHT_AT + across * 4;
    Fragment<OWN_ROWS, ROWS> a[2];
    Fragment<OWN_COLUMNS, COLUMNS> b[2];
    Sum sums[OWN_ROWS][OWN_COLUMNS] = {};

    auto request = [&](int step) { left.request(step, phase), right.request(step, phase); };
    // The next loads start here, a whole turn of the loop before their use. Anywhere else, a compiler is free
    // to move them down to it. The last two are needless, but cheaper than a branch.
    auto deliver = [&](int step) {
        left.deliver(), right.deliver();
        __syncthreads();
        request(lesser(step + 1, end - 1));
    };
    auto read = [&](int term) {
        a[term % 2].read(from_left + term * LeftCarrier::PITCH);
        b[term % 2].read(from_right + term * RightCarrier::PITCH);
    };

    if (begin < end) request(begin), deliver(begin), read(0);
    _Pragma("unroll 1") for (int step = begin, flip = BUFFER; step < end; step++, flip = -flip) {
        UNROLL for (int term = 0; term < DEPTH; term++) {
            if (term == DEPTH - 1) {  // this term is already in registers, and its products cover the change
                left.to += flip, right.to += flip, from_left += flip, from_right += flip;
                deliver(step + 1);
            }
            read((term + 1) % DEPTH);
            UNROLL for (int i = 0; i < OWN_ROWS; i++)
                UNROLL for (int k = 0; k < OWN_COLUMNS; k++) {
                    const int j = i % 2 ? OWN_COLUMNS - 1 - k : k;  // to and fro: each product reuses an operand
                    sums[i][j] += a[term % 2][i] * b[term % 2][j];
                }
        }
    }

    targets += split * i64(TARGET_SIZE) + group * (WEIGHT_GRADIENT ? Filters::GROUP : Gradients::GROUP);
    Place columns[OWN_COLUMNS / STORE];
    UNROLL for (int j = 0; j < OWN_COLUMNS; j += STORE) {
        const int column = column_tile * COLUMNS + (INTERLEAVED ? j * ACROSS + across : b[0].position(across, j));
        columns[j / STORE] = Right::target(column, phase);
        columns[j / STORE].valid &= Right::SIZE % COLUMNS == 0 || column < Right::SIZE;
    }
    UNROLL for (int i = 0; i < OWN_ROWS; i++) {
        const int index = row_tile * ROWS + a[0].position(down, i);
        const Place row = Left::target(index, phase);
        if (!row.valid || (Left::SIZE % ROWS && index >= Left::SIZE)) continue;
        UNROLL for (int j = 0; j < OWN_COLUMNS; j += STORE) {
            Vec<Out, STORE * CELL_STORE> values{};
            // Adding zero copies the sums. Otherwise a wide store dictates their registers, and with them banks
            // that collide with the fragments' in most of the loop's products.
            UNROLL for (int e = 0; e < STORE; e++) values[e] = Out(sums[i][j + e] + 0);
            UNROLL for (int cell = 0; cell < CELLS; cell += CELL_STORE) {
                const Place place = in_cell(cell, row, columns[j / STORE]);
                if (columns[j / STORE].valid && place.valid) store(targets + place.offset, values);
                values = {};
            }
        }
    }
}
