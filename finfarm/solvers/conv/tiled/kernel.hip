// Convolution as a matrix product on the ordinary multiply-add units, or on fp32 MFMA: target = Leftᵀ · Right.
//
// A block computes ROWS × COLUMNS of the target, and a thread OWN_ROWS × OWN_COLUMNS of that in registers. The
// sum advances DEPTH terms a step. While one step is multiplied from shared memory, the next is loaded into
// registers. It is then converted and transposed into the other buffer, where a term's values are contiguous.

#include "block_order.h"
#include "sizes.h"
#include "conv/epilogue.h"
#include "conv/tiled/operands.h"
#include "conv/tiled/thread_tile.h"

// Loads one operand's tile of EXTENT × DEPTH from global to shared memory. LANES neighbouring threads, and
// the WIDTH elements of one load, run along whichever is contiguous in memory: the terms if DEEP, else the extent.
template <class Operand, int EXTENT, bool DEEP, int WIDTH, int LANES, bool INTERLEAVE> struct TileLoader {
    static constexpr int PITCH = EXTENT + 4;  // the padding spreads a transposed tile's stores over the banks
    static constexpr int INNER = (DEEP ? DEPTH : EXTENT) / WIDTH, OUTER = DEEP ? EXTENT : DEPTH;
    static constexpr int LINES = lesser(OUTER, THREADS / LANES);
    static constexpr int FIXED = DEEP ? OUTER / LINES : INNER / LANES, MOVING = DEEP ? INNER / LANES : OUTER / LINES;
    static constexpr int POSITION_GAP = DEEP ? LINES : LANES * WIDTH, TERM_GAP = DEEP ? LANES * WIDTH : LINES;

    EMPTY_IF_STATIC const Operand operand;
    const T* tensor;
    Sum* to;  // this thread's first slot; the others follow at constant distances
    Location fixed[FIXED];
    Words<T, WIDTH> loaded[FIXED][MOVING];

    static DEVICE bool active() { return LANES * LINES == THREADS || threadIdx.x < LANES * LINES; }
    static DEVICE int inner() { return threadIdx.x % LANES * WIDTH; }
    static DEVICE int outer() { return threadIdx.x / LANES % LINES; }
    static DEVICE int position(int i) { return (DEEP ? outer() : inner()) + i * POSITION_GAP; }
    static DEVICE int term(int j) { return (DEEP ? inner() : outer()) + j * TERM_GAP; }

    // Positions past the operand's end repeat its last. Their sums are never stored.
    DEVICE TileLoader(Sizes sizes, const T* tensor, Sum* tile, int first, const Phase& phase)
        : operand{sizes}, tensor(tensor), to(tile + term(0) * PITCH + slot(position(0))) {
        UNROLL for (int i = 0; i < FIXED; i++) {
            const int index = first + position(i);
            fixed[i] = operand.fixed(
                Operand::MULTIPLE % EXTENT ? lesser(index, operand.SIZE - (DEEP ? 1 : WIDTH)) : index, phase);
        }
    }

    DEVICE void load_global(int step, const Phase& phase) {
        // Evenly spaced offsets go into a load's constant offset.
        constexpr Index NEXT_FIXED = Operand::MULTIPLE % EXTENT ? 0 : Operand::NEXT_FIXED * POSITION_GAP;
        constexpr Index NEXT_MOVING = Operand::NEXT_MOVING * TERM_GAP;
        UNROLL for (int j = 0; j < MOVING; j++) {
            const Location moving = operand.moving(step, term(j), phase);
            const Index offset = NEXT_MOVING ? operand.moving(step, term(0), phase).offset : moving.offset;
            UNROLL for (int i = 0; i < FIXED; i++)
                loaded[i][j].read(tensor, fixed[NEXT_FIXED ? 0 : i].offset + offset,
                                  active() & moving.valid & operand.inside(fixed[i], moving),
                                  i * i64(NEXT_FIXED) + j * i64(NEXT_MOVING));
        }
    }

    // A thread multiplies four neighbouring slots. Interleaving fills them with positions ACROSS apart, so that
    // neighbouring threads hold neighbouring columns of a target that must be stored one element at a time.
    static DEVICE int slot(u32 position) {
        if (!INTERLEAVE) return position;
        return position / (4 * ACROSS) * (4 * ACROSS) + position % ACROSS * 4 + position / ACROSS % 4;
    }

    DEVICE void store_shared() const {
        if (!active()) return;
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

KERNEL BOUNDS(THREADS, RESIDENT)
finfarm_conv_register_tiled(const T* __restrict__ lefts, const T* __restrict__ rights,
                            Out* __restrict__ targets EPILOGUE_PARAMETERS SIZE_PARAMETERS) {
    const Sizes sizes{SIZE_ARGUMENTS};
    const Left left_operand{sizes};
    const Right right_operand{sizes};
    const Epilogue epilogue{EPILOGUE_ARGUMENTS};
    epilogue.prefetch_bias();
    // Blocks that share the larger operand, or write the same cache lines, run concurrently.
    const u32 ROW_TILES = (left_operand.SIZE + ROWS - 1) / ROWS;
    const u32 COLUMN_TILES = (right_operand.SIZE + COLUMNS - 1) / COLUMNS;
    u32 block = block_in_cache_order(), row_tile, column_tile;
    const Phase phase(sizes, pop_digit(block, PHASES));
    if (left_operand.SIZE <= right_operand.SIZE)
        row_tile = pop_digit(block, ROW_TILES), column_tile = pop_digit(block, COLUMN_TILES);
    else column_tile = pop_digit(block, COLUMN_TILES), row_tile = pop_digit(block, ROW_TILES);
    const int group = pop_digit(block, GROUPS), split = pop_digit(block, SPLITS);
    const int steps = (phase.terms(sizes) + DEPTH - 1) / DEPTH, share = (steps + SPLITS - 1) / SPLITS;
    const int begin = split * share, end = lesser(steps, begin + share);

    using LeftLoader = TileLoader<Left, ROWS, LEFT_LOADS, false>;
    using RightLoader = TileLoader<Right, COLUMNS, RIGHT_LOADS, INTERLEAVED>;
    constexpr int RIGHT_AT = DEPTH * LeftLoader::PITCH, BUFFER = RIGHT_AT + DEPTH * RightLoader::PITCH;
    Sum* shared = (Sum*)dynamic_shared();
    LeftLoader left(sizes, lefts + group * left_operand.GROUP, shared, row_tile * ROWS, phase);
    RightLoader right(sizes, rights + group * right_operand.GROUP, shared + RIGHT_AT, column_tile * COLUMNS, phase);

    const Place own;
    const Sum* from_left = shared + own.term * LeftLoader::PITCH + own.first_read();
    const Sum* from_right = shared + RIGHT_AT + own.term * RightLoader::PITCH + own.across * 4;
    Rows a[2];
    Columns b[2];
    Sums sums = {};

    auto load_global = [&](int step) { left.load_global(step, phase), right.load_global(step, phase); };
    // The next loads start here, a whole iteration before their use. Anywhere else, a compiler may move them
    // down to their use. The last two are redundant, but cheaper than a branch.
    auto store_shared = [&](int step) {
        keep_order();
        left.store_shared(), right.store_shared();
        __syncthreads();
        load_global(lesser(step + 1, end - 1));
        keep_order();
    };
    constexpr int PASSES = DEPTH / TERMS;
    auto read = [&](int pass) {
        a[pass % 2].read(from_left + pass * TERMS * LeftLoader::PITCH);
        b[pass % 2].read(from_right + pass * TERMS * RightLoader::PITCH);
    };

    if (begin < end) load_global(begin), store_shared(begin), read(0);
    _Pragma("unroll 1") for (int step = begin, flip = BUFFER; step < end; step++, flip = -flip) {
        UNROLL for (int pass = 0; pass < PASSES; pass++) {
            if (pass == PASSES - 1) {  // its terms are already in registers, and their products hide the buffer swap
                left.to += flip, right.to += flip, from_left += flip, from_right += flip;
                store_shared(step + 1);
            }
            read((pass + 1) % PASSES);
            multiply(sums, a[pass % 2], b[pass % 2]);
        }
    }

    const Gradients gradients{sizes};
    targets += split * i64(TARGET_SIZE) + group * (WEIGHT_GRADIENT ? Filters::GROUP : gradients.GROUP);
    Location columns[OWN_COLUMNS / STORE];
    UNROLL for (int j = 0; j < OWN_COLUMNS; j += STORE) {
        const int column = column_tile * COLUMNS + (INTERLEAVED ? j * ACROSS + own.across : Columns::position(own.across, j));
        columns[j / STORE] = right_operand.target(column, phase);
        columns[j / STORE].valid &= Right::MULTIPLE % COLUMNS == 0 || column < right_operand.SIZE;
    }
    UNROLL for (int i = 0; i < OWN_ROWS; i++) {
        const int index = row_tile * ROWS + own.row(i);
        const Location row = left_operand.target(index, phase);
        if (!row.valid || (Left::MULTIPLE % ROWS && index >= left_operand.SIZE)) continue;
        UNROLL for (int j = 0; j < OWN_COLUMNS; j += STORE) {
            Vec<Out, STORE * CELL_STORE> values{};
            // Adding zero forces a copy. Otherwise the vector store constrains the sums' registers, which causes
            // register bank conflicts with the fragments in most of the loop's products.
            Vec<Sum, STORE> run;
            UNROLL for (int e = 0; e < STORE; e++) run[e] = sum_at(sums, i, j + e) + 0;
            const Location& column = columns[j / STORE];
            run = epilogue.apply_at(run, column.valid ? group * gradients.GROUP + row.offset + column.offset : 0);
            UNROLL for (int e = 0; e < STORE; e++) values[e] = Out(run[e]);
            UNROLL for (int cell = 0; cell < CELLS; cell += CELL_STORE) {
                const Location location = in_cell(sizes, cell, row, column);
                if (column.valid && location.valid) store(targets + location.offset, values);
                values = {};
            }
        }
    }
}
