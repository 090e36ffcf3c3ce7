// A channels-last 1×1 layer with few channels: out[pixel, feature] = Σ in[pixel, term] · w, forward or backward data.
//
// If a pixel is not a whole number of cache lines, a tile with only some of its channels would access partial lines.
// So a block keeps all the weights in shared memory, and a tile is ROWS pixels with all their channels: one aligned,
// contiguous range of each tensor. Each wave processes its own tiles, and loads the next STAGES − 1 meanwhile.
// A tile's residual is loaded with its inputs, into the buffer where the outputs then replace it.
// Without asynchronous copies there are two stages, and the next tile's is in registers.

#include "buffer.h"
#include "conv/epilogue.h"
#include "matrix/tile.h"
#include "wave.h"

using T = ELEMENT;
using Sums = WaveTile<T, ROWS / 16, FRAGMENTS, false, BACKWARD_DATA>;
using Word = Vec<u32, 4>;
constexpr u32 WORD = 8, THREADS = WAVES * WAVE, TILES = ceil_div(PIXELS, ROWS);
constexpr u32 DEPTH = ceil_div(TERMS, Sums::DEPTH) * Sums::DEPTH, COLUMNS = ceil_div(FEATURES, 16 * FRAGMENTS) * 16 * FRAGMENTS;

// A dense matrix that is WIDTH wide, padded to HIGH × WIDE in shared memory. Rows are an odd number of words apart,
// which puts them in different banks.
template <u32 WIDTH, u32 HIGH, u32 WIDE> struct alignas(16) Matrix {
    T at[HIGH][WIDE + WORD];

    // Calls visit(row, column) for the words of the first SPAN columns, which COPIERS threads take in order.
    template <u32 COPIERS, u32 SPAN, class Visit> static DEVICE void each_word(Visit visit) {
        constexpr u32 WORDS = HIGH * SPAN / WORD;
        _Pragma("unroll 12") for (u32 first = 0; first < WORDS; first += COPIERS)
            if (const u32 word = first + threadIdx.x % COPIERS; WORDS % COPIERS == 0 || word < WORDS)
                visit(word / (SPAN / WORD), word % (SPAN / WORD) * WORD);
    }

    template <u32 COPIERS> DEVICE void fetch(const T* from, u32 rows) {
        each_word<COPIERS, WIDE>([&](u32 row, u32 column) {
            copy_async((Word*)&at[row][column], from, row * WIDTH + column, (row < rows) & (column < WIDTH));
        });
    }

    // A wave's `fetch` in two halves, with the words in registers between them.
    struct Prefetch {
        static constexpr u32 WORDS = HIGH * WIDE / WORD;
        Word words[ceil_div(WORDS, WAVE)];

        template <class Visit> static DEVICE void each_word(Visit visit) {
            UNROLL for (u32 first = 0; first < WORDS; first += WAVE) {
                const u32 word = first + threadIdx.x % WAVE;
                visit(first / WAVE, word / (WIDE / WORD), word % (WIDE / WORD) * WORD);
            }
        }
        DEVICE void load_global(const T* from, u32 rows) {
            each_word([&](u32 i, u32 row, u32 column) {
                words[i] = load_or_zero<Word>(from, row * WIDTH + column, (row < rows) & (column < WIDTH));
            });
        }
        DEVICE void store_shared(Matrix& to) const {
            each_word([&](u32 i, u32 row, u32 column) {
                if (WORDS % WAVE == 0 || row < HIGH) store((u32*)&to.at[row][column], words[i]);
            });
        }
    };

    DEVICE void write_back(T* to, u32 rows) const {
        each_word<WAVE, WIDTH>([&](u32 row, u32 column) {
            if (PIXELS % ROWS == 0 || row < rows) store(to + (row * WIDTH + column), load<WORD>(&at[row][column]));
        });
    }
};

using Inputs = Matrix<TERMS, ROWS, DEPTH>;
using Outputs = Matrix<FEATURES, ROWS, COLUMNS>;
#if BACKWARD_DATA
using Weights = Matrix<FEATURES, DEPTH, COLUMNS>;
#else
using Weights = Matrix<TERMS, COLUMNS, DEPTH>;
#endif

struct Shared {
    Weights weights;
    Inputs inputs[WAVES][SHARED_STAGES];
    Outputs outputs[WAVES][EPILOGUE_ADD ? SHARED_STAGES : 1];
};
static_assert(sizeof(Shared) == SHARED_BYTES);

DEVICE void multiply(Outputs& outputs, const Inputs& inputs, const Weights& weights, const Epilogue& epilogue) {
    _Pragma("unroll 1") for (u32 left = 0; left < COLUMNS; left += 16 * FRAGMENTS) {
        Sums sums;
        _Pragma("unroll 2") for (u32 first = 0; first < DEPTH; first += Sums::DEPTH) {
            Sums::A a;
            Sums::B b;
            a.load_from([&](u32 line, u32 depth) { return &inputs.at[line][first + depth]; });
            b.load_from([&](u32 line, u32 depth) {
                return BACKWARD_DATA ? &weights.at[first + depth][left + line] : &weights.at[left + line][first + depth];
            });
            sums.add(a, b);
        }
        sums.each_run([&](u32 row, u32 column, const Vec<float, Sums::RUN>& values) {
            T* to = &outputs.at[row][left + column];
            Epilogue::Inputs<Sums::RUN> fused = {epilogue.load_bias<Sums::RUN>(left + column)};
            if (EPILOGUE_ADD) fused.residual.read((const Epilogue::Element*)to);
            store(to, narrow<T>(epilogue.apply(values, fused)));
        });
    }
}

DEVICE u32 rows_of(u32 tile) { return lesser<u32>(PIXELS - tile * ROWS, ROWS); }

constexpr u32 STRIDE = BLOCKS * WAVES;

KERNEL BOUNDS(THREADS, BLOCKS_PER_CU)
finfarm_conv_thin_pointwise(const T* in, const T* w, T* out EPILOGUE_PARAMETERS) {
    const Epilogue epilogue{EPILOGUE_ARGUMENTS};
    Shared& shared = *(Shared*)dynamic_shared();
    const u32 wave = wave_index(), first = blockIdx.x * WAVES + wave;
#if HAS_ASYNC_COPY
    auto load_global = [&](u32 tile, u32 stage) {
        if (tile < TILES) shared.inputs[wave][stage].fetch<WAVE>(in + u64(tile) * (ROWS * TERMS), rows_of(tile));
#if EPILOGUE_ADD
        wave_sync();  // every lane has stored this buffer's previous tile
        if (tile < TILES) shared.outputs[wave][stage].fetch<WAVE>(residual + u64(tile) * (ROWS * FEATURES), rows_of(tile));
#endif
        copy_commit();
    };
    auto store_shared = [] {};
#else
    Inputs::Prefetch next_inputs;
    Outputs::Prefetch next_residual;
    auto load_global = [&](u32 tile, u32) {
        const u32 rows = tile < TILES ? rows_of(tile) : 0;
        next_inputs.load_global(in + u64(tile) * (ROWS * TERMS), rows);
        if (EPILOGUE_ADD) next_residual.load_global((const T*)epilogue.residual + u64(tile) * (ROWS * FEATURES), rows);
        copy_commit();
    };
    auto store_shared = [&] {
        next_inputs.store_shared(shared.inputs[wave][0]);
        if (EPILOGUE_ADD) wave_sync(), next_residual.store_shared(shared.outputs[wave][0]);
    };
#endif

    await_earlier();
    epilogue.prefetch_bias();
    shared.weights.fetch<THREADS>(w, BACKWARD_DATA ? TERMS : FEATURES);
    copy_commit();
    _Pragma("unroll 1") for (u32 stage = 0; stage < STAGES - 1; stage++) load_global(first + stage * STRIDE, stage);
    copy_wait<STAGES - 1>();
    __syncthreads();

    _Pragma("unroll 1") for (u32 tile = first, stage = 0; tile < TILES; tile += STRIDE, stage = (stage + 1) % SHARED_STAGES) {
        store_shared();
        load_global(tile + (STAGES - 1) * STRIDE, (stage + STAGES - 1) % STAGES);
        copy_wait<STAGES - 1>();
        wave_sync();
        Outputs& outputs = shared.outputs[wave][EPILOGUE_ADD ? stage : 0];
        multiply(outputs, shared.inputs[wave][stage], shared.weights, epilogue);
        wave_sync();
        outputs.write_back(out + u64(tile) * (ROWS * FEATURES), rows_of(tile));
    }
}
