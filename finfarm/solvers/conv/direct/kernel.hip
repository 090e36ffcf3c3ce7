// Any convolution, straight from its definition. LANES neighbouring threads share one output element, take
// every LANES-th term of its sum, and add their parts at the end. Outputs are visited in memory order.

#include "sizes.h"
#include "conv/epilogue.h"

using Index = INDEX;

struct Position {
    Index n, c, d, h, w;
};

struct ImageExtent { EMPTY_IF_STATIC Sizes sizes; SIZED Index D = IMAGE_D, H = IMAGE_H, W = IMAGE_W; };
struct FilterExtent { EMPTY_IF_STATIC Sizes sizes; static constexpr Index D = FILTER_D, H = FILTER_H, W = FILTER_W; };
struct OutExtent { EMPTY_IF_STATIC Sizes sizes; SIZED Index D = OUT_D, H = OUT_H, W = OUT_W; };

// A dense tensor of shape (any, CHANNELS, D, H, W), with the channels first or last.
template <bool LAST, Index CHANNELS, class Extent> struct Layout : Extent {
    using Extent::D, Extent::H, Extent::W;
    SIZED i64 per_item = i64(CHANNELS) * D * H * W;

    DEVICE Layout(Sizes sizes) : Extent{sizes} {}

    DEVICE Index offset(Position p) const {
        Index pixel = (p.d * H + p.h) * W + p.w;
        return LAST ? (p.n * (D * H * W) + pixel) * CHANNELS + p.c : (p.n * CHANNELS + p.c) * (D * H * W) + pixel;
    }
    DEVICE Position position(Index offset) const {
        Index pixel = (LAST ? offset / CHANNELS : offset) % (D * H * W);
        Index c = (LAST ? offset : offset / (D * H * W)) % CHANNELS;
        return {offset / (CHANNELS * D * H * W), c, pixel / (H * W), pixel / W % H, pixel % W};
    }
    DEVICE bool holds(Position p) const {
        return p.d >= 0 && p.d < D && p.h >= 0 && p.h < H && p.w >= 0 && p.w < W;
    }
};

using X = Layout<X_LAST, GROUPS * GROUP_C, ImageExtent>;
using W = Layout<W_LAST, GROUP_C, FilterExtent>;
using Y = Layout<Y_LAST, GROUPS * GROUP_K, OutExtent>;

// The pixel that output `o` reads through the filter element `f`, whose n is the filter's number.
DEVICE Position pixel_of(Position o, Position f) {
    return {o.n, f.n / GROUP_K * GROUP_C + f.c, o.d * STRIDE_D + f.d * DILATION_D - PAD_D,
            o.h * STRIDE_H + f.h * DILATION_H - PAD_H, o.w * STRIDE_W + f.w * DILATION_W - PAD_W};
}

#define FOR_TAPS(f)                      \
    for (f.d = 0; f.d < FILTER_D; f.d++) \
    for (f.h = 0; f.h < FILTER_H; f.h++) \
    for (f.w = 0; f.w < FILTER_W; f.w++)

#if FORWARD
DEVICE ACCUMULATOR part(Sizes sizes, Index element, int lane, const ELEMENT* x, const ELEMENT* w) {
    ACCUMULATOR sum = 0;
    Position o = Y(sizes).position(element), f = {o.c};
    FOR_TAPS(f) if (X(sizes).holds(pixel_of(o, f)))
        for (f.c = lane; f.c < GROUP_C; f.c += LANES)
            sum += ACCUMULATOR(x[X(sizes).offset(pixel_of(o, f))]) * ACCUMULATOR(w[W(sizes).offset(f)]);
    return sum;
}
#elif BACKWARD_DATA
DEVICE float part(Sizes sizes, Index element, int lane, const ELEMENT* w, const ELEMENT* dy) {
    float sum = 0;
    Position i = X(sizes).position(element), f = {0, i.c % GROUP_C};
    FOR_TAPS(f) {
        Index d = i.d + PAD_D - f.d * DILATION_D, h = i.h + PAD_H - f.h * DILATION_H;
        Index v = i.w + PAD_W - f.w * DILATION_W;
        Position o = {i.n, 0, d / STRIDE_D, h / STRIDE_H, v / STRIDE_W};
        if (d % STRIDE_D || h % STRIDE_H || v % STRIDE_W || !Y(sizes).holds(o)) continue;
        for (Index k = lane; k < GROUP_K; k += LANES) {
            o.c = f.n = i.c / GROUP_C * GROUP_K + k;
            sum += float(dy[Y(sizes).offset(o)]) * float(w[W(sizes).offset(f)]);
        }
    }
    return sum;
}
#else
DEVICE float part(Sizes sizes, Index element, int lane, const ELEMENT* x, const ELEMENT* dy) {
    const Layout<false, 1, OutExtent> pixels(sizes);
    float sum = 0;
    Position f = W(sizes).position(element);
    for (Index pixel = lane; pixel < BATCH * pixels.per_item; pixel += LANES) {
        Position o = pixels.position(pixel);
        o.c = f.n;
        if (X(sizes).holds(pixel_of(o, f)))
            sum += float(x[X(sizes).offset(pixel_of(o, f))]) * float(dy[Y(sizes).offset(o)]);
    }
    return sum;
}
#endif

// `a` and `b` are the two inputs, in the order x, w, y.
KERNEL BOUNDS(THREADS, 1)
finfarm_conv_direct(const ELEMENT* __restrict__ a, const ELEMENT* __restrict__ b,
                    RESULT* result EPILOGUE_PARAMETERS SIZE_PARAMETERS) {
    const Sizes sizes{SIZE_ARGUMENTS};
    const Epilogue epilogue{EPILOGUE_ARGUMENTS};
    __shared__ ACCUMULATOR parts[THREADS];
    constexpr int PER_BLOCK = THREADS / LANES;
    const i64 outputs = OUTPUTS;
    int lane = threadIdx.x % LANES;
    for (i64 first = i64(blockIdx.x) * PER_BLOCK; first < outputs; first += i64(gridDim.x) * PER_BLOCK) {
        i64 element = first + threadIdx.x / LANES;
        ACCUMULATOR sum = element < outputs ? part(sizes, element, lane, a, b) : 0;
        if constexpr (LANES > 1) {
            parts[threadIdx.x] = sum;
            __syncthreads();
            if (lane == 0)
                for (int other = 1; other < LANES; other++) sum += parts[threadIdx.x + other];
            __syncthreads();
        }
        if (lane == 0 && element < outputs)
            result[element] = RESULT(epilogue.apply_at(Vec<ACCUMULATOR, 1>{sum}, element)[0]);
    }
}
