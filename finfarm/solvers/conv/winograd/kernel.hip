// Winograd's transforms, out = M_H · in · M_Wᵀ with a matrix for each axis, and a thread for each tile of each channel.
//
// One side is a tile of a tensor (filters count as images of one tile). The other is the tile's points, each
// of which lies in a matrix of its own. Tiles past the last image are zero, and pad those matrices.

#include "conv/epilogue.h"

constexpr u32 TILES = TILES_H * TILES_W;

// Applies M to each column, and transposes.
template <int OUT, int IN, int COLUMNS>
DEVICE void apply(const float (&M)[OUT][IN], const float (&in)[IN][COLUMNS], float (&out)[COLUMNS][OUT]) {
    UNROLL for (int column = 0; column < COLUMNS; column++)
        UNROLL for (int o = 0; o < OUT; o++) {
            float sum = -0.f;  // the compiler can drop an addition of -0, but not of +0
            UNROLL for (int i = 0; i < IN; i++)
                if (M[o][i] != 0) sum += M[o][i] * in[i][column];
            out[column][o] = sum;
        }
}

KERNEL BOUNDS(THREADS, 1)
finfarm_conv_winograd_transform(float* tensor, float* points EPILOGUE_PARAMETERS) {
    const Epilogue epilogue{EPILOGUE_ARGUMENTS};
    const float* start = tensor;
    await_earlier();
    const u32 thread = blockIdx.x * THREADS + threadIdx.x;
    if (thread >= u32(CHANNELS) * PADDED_TILES) return;
    const int channel = POINTS_CHANNEL == 1 ? thread % CHANNELS : thread / PADDED_TILES;
    const u32 tile = POINTS_CHANNEL == 1 ? thread / CHANNELS : thread % PADDED_TILES;
    const int n = tile / TILES;
    const int top = int(tile % TILES / TILES_W) * STEP_H + CORNER_H, left = int(tile % TILES_W) * STEP_W + CORNER_W;
    tensor += n * i64(TENSOR_IMAGE) + channel * i64(TENSOR_CHANNEL) + top * i64(TENSOR_ROW) + left * i64(TENSOR_PIXEL);
    points += channel * i64(POINTS_CHANNEL) + tile * i64(POINTS_TILE);
    auto inside = [&](int row, int column) { return n < N && u32(top + row) < HEIGHT && u32(left + column) < WIDTH; };
    auto pixel = [&](int row, int column) { return tensor + row * i64(TENSOR_ROW) + column * i64(TENSOR_PIXEL); };

    constexpr float M_H[OUT_H][IN_H] = {MATRIX_H}, M_W[OUT_W][IN_W] = {MATRIX_W};
    float in[IN_H][IN_W] = {}, halfway[IN_W][OUT_H], out[OUT_H][OUT_W];
#if TO_POINTS
    UNROLL for (int i = 0; i < IN_H * IN_W; i++)
        if (inside(i / IN_W, i % IN_W)) in[i / IN_W][i % IN_W] = *pixel(i / IN_W, i % IN_W);
#else
    _Pragma("unroll 1") for (int split = 0; split < SPLITS; split++)
        UNROLL for (int i = 0; i < IN_H * IN_W; i++) in[i / IN_W][i % IN_W] += points[split * i64(SPLIT) + i * i64(POINT)];
#endif
    apply(M_H, in, halfway);
    apply(M_W, halfway, out);
#if TO_POINTS
    UNROLL for (int i = 0; i < OUT_H * OUT_W; i++) points[i * i64(POINT)] = out[i / OUT_W][i % OUT_W];
#else
    Epilogue::Inputs<STORE> inputs[OUT_H][OUT_W / STORE];  // all loaded first, because a load cannot move above a store
    UNROLL for (int row = 0; row < OUT_H; row++)
        UNROLL for (int column = 0; column < OUT_W; column += STORE)
            inputs[row][column / STORE] = {epilogue.load_bias<Epilogue::Inputs<STORE>::BIASES>(channel),
                                           epilogue.load_residual<STORE>(inside(row, column) ? pixel(row, column) - start : 0)};
    UNROLL for (int row = 0; row < OUT_H; row++)
        UNROLL for (int column = 0; column < OUT_W; column += STORE) {
            Vec<float, STORE> values;
            UNROLL for (int e = 0; e < STORE; e++) values[e] = out[row][column + e];
            if (inside(row, column)) store(pixel(row, column), epilogue.apply(values, inputs[row][column / STORE]));
        }
#endif
}
