// A float64 convolution in any direction and layout. It shares nothing with the solvers. Each output element gets
// its sum, and the sum of its squared terms, which sizes its error bound. A thread computes a small tile of
// outputs, so that it uses each value that it loads several times. TILE is the number of channels in it.
#include "check/elements.h"
#include "check/activations.h"

using T = ELEMENT;
constexpr int PIXELS = 4;  // of a tile, in the passes that write an image

#define FOR(i, count) UNROLL for (int i = 0; i < count; i++)

struct Layout {
    i64 size[5], stride[5];  // (n, c, d, h, w), in elements; a 2D tensor has d = 1
    DEVICE i64 at(i64 n, i64 c, i64 d, i64 h, i64 w) const {
        return n * stride[0] + c * stride[1] + d * stride[2] + h * stride[3] + w * stride[4];
    }
};

struct Shape {
    Layout x, w, y;
    i64 pad[3], step[3], dilation[3], groups, group_c, group_k;

    // Along one spatial axis: the pixel that an output reads through a tap, or -1 if that is padding.
    DEVICE int pixel(int axis, int output, int tap) const {
        i64 at = output * step[axis] + tap * dilation[axis] - pad[axis];
        return at >= 0 && at < x.size[2 + axis] ? at : -1;
    }
    // The output that reads a pixel through a tap, or -1 if none does.
    DEVICE int output(int axis, int pixel, int tap) const {
        int at = pixel + pad[axis] - tap * dilation[axis], stride = step[axis];
        return at >= 0 && at % stride == 0 && at / stride < y.size[2 + axis] ? at / stride : -1;
    }
};

// Splits a number into the digits of a mixed radix, the lowest first.
struct Digits {
    i64 rest;
    DEVICE i64 take(i64 radix) {
        i64 higher = (rest | radix) >> 32 ? rest / radix : u32(rest) / u32(radix), digit = rest - higher * radix;
        rest = higher;
        return digit;
    }
};

template <int ROWS> struct Sums {
    double total[ROWS][TILE] = {};
    float squares[ROWS][TILE] = {};

    // The products of each strided vector of `a` with each of `b`. A null row of `a` adds nothing.
    DEVICE void add(const T* const* a, i64 a_stride, const T* const* b, i64 b_stride, int count) {
        _Pragma("unroll 1") for (i64 i = 0; i < count; i++) {
            float left[ROWS], right[TILE];
            FOR(r, ROWS) left[r] = a[r] ? float(a[r][i * a_stride]) : 0;
            FOR(c, TILE) right[c] = float(b[c][i * b_stride]);
            FOR(r, ROWS) if (a[r]) FOR(c, TILE) {
                total[r][c] += double(left[r]) * right[c];
                squares[r][c] += (left[r] * right[c]) * (left[r] * right[c]);
            }
        }
    }
};

#define FOR_TAPS(f, axis) for (int f = 0; f < s.w.size[2 + axis]; f++)

// y from x, or dx from dy. A tile's pixels and channels lie far apart, so neighbouring threads have neighbours in
// memory. `variance` gets `weight` times the squared terms.
KERNEL BOUNDS(THREADS, 2) convolve_image(double* expected, float* variance, const Shape* shape, const T* source,
                                         const T* w, i64 forward, float weight) {
    __shared__ Shape s;
    if (threadIdx.x == 0) s = *shape;
    __syncthreads();
    const Layout &from = forward ? s.x : s.y, &to = forward ? s.y : s.x;
    i64 depth = forward ? s.group_c : s.group_k, width = forward ? s.group_k : s.group_c;
    i64 pixels = to.size[0] * to.size[2] * to.size[3] * to.size[4];
    i64 rows = ceil_div(pixels, PIXELS), columns = ceil_div(width, TILE);
    bool channels_last = to.stride[1] == 1;
    FOR_EACH(item, rows * columns * s.groups) {
        Digits digits{item};
        i64 row = channels_last ? 0 : digits.take(rows), column = digits.take(columns), group = digits.take(s.groups);
        if (channels_last) row = digits.rest;
        int at[PIXELS][4];  // n, d, h, w
        FOR(r, PIXELS) {
            Digits pixel{lesser(row + r * rows, pixels - 1)};
            FOR(axis, 3) at[r][3 - axis] = pixel.take(to.size[4 - axis]);
            at[r][0] = pixel.rest;
        }
        auto reach = [&](int r, int axis, int tap) {
            return forward ? s.pixel(axis, at[r][1 + axis], tap) : s.output(axis, at[r][1 + axis], tap);
        };
        Sums<PIXELS> sums;
        FOR_TAPS(fd, 0) FOR_TAPS(fh, 1) FOR_TAPS(fw, 2) {
            const T *a[PIXELS], *b[TILE];
            bool any = false;
            FOR(r, PIXELS) {
                int d = reach(r, 0, fd), h = reach(r, 1, fh), v = reach(r, 2, fw);
                a[r] = (d | h | v) < 0 ? nullptr : source + from.at(at[r][0], group * depth, d, h, v);
                any |= a[r] != nullptr;
            }
            FOR(c, TILE) {
                i64 channel = lesser(column + c * columns, width - 1);
                b[c] = w + s.w.at(group * s.group_k + (forward ? channel : 0), forward ? 0 : channel, fd, fh, fw);
            }
            if (any) sums.add(a, from.stride[1], b, s.w.stride[forward ? 1 : 0], depth);
        }
        FOR(r, PIXELS) FOR(c, TILE) if (row + r * rows < pixels && column + c * columns < width) {
            i64 i = to.at(at[r][0], group * width + column + c * columns, at[r][1], at[r][2], at[r][3]);
            expected[i] = sums.total[r][c], variance[i] = weight * sums.squares[r][c];
        }
    }
}

// dw has few elements and long sums, so `lanes` threads share each row of dy, and `slices` share the rows.
// They add to `expected` and `variance`.
KERNEL BOUNDS(THREADS, 2) convolve_weights(double* expected, float* variance, const Shape* shape, const T* x,
                                           const T* dy, i64 lanes, i64 slices, float weight) {
    __shared__ Shape s;
    if (threadIdx.x == 0) s = *shape;
    __syncthreads();
    i64 rows = ceil_div(s.group_k, TILE), columns = ceil_div(s.group_c, TILE);
    FOR_EACH(item, lanes * columns * s.groups * rows * s.w.size[2] * s.w.size[3] * s.w.size[4] * slices) {
        Digits digits{item};
        i64 lane = digits.take(lanes), column = digits.take(columns), group = digits.take(s.groups);
        i64 row = digits.take(rows);
        int fw = digits.take(s.w.size[4]), fh = digits.take(s.w.size[3]), fd = digits.take(s.w.size[2]);
        int first = lane, end = s.y.size[4];
        while (first < end && s.pixel(2, first, fw) < 0) first += lanes;
        while (first < end && s.pixel(2, end - 1, fw) < 0) end--;
        if (first >= end) continue;
        Sums<TILE> sums;
        for (i64 line = digits.rest; line < s.y.size[0] * s.y.size[2] * s.y.size[3]; line += slices) {
            Digits place{line};
            int oh = place.take(s.y.size[3]), od = place.take(s.y.size[2]);
            int d = s.pixel(0, od, fd), h = s.pixel(1, oh, fh), v = s.pixel(2, first, fw);
            if (d < 0 || h < 0) continue;
            const T *a[TILE], *b[TILE];
            FOR(j, TILE) {
                i64 k = lesser(row + j * rows, s.group_k - 1), c = lesser(column + j * columns, s.group_c - 1);
                a[j] = dy + s.y.at(place.rest, group * s.group_k + k, od, oh, first);
                b[j] = x + s.x.at(place.rest, group * s.group_c + c, d, h, v);
            }
            sums.add(a, lanes * s.y.stride[4], b, lanes * s.x.stride[4] * s.step[2], u32(end - first - 1) / u32(lanes) + 1);
        }
        FOR(r, TILE) FOR(c, TILE) if (row + r * rows < s.group_k && column + c * columns < s.group_c) {
            i64 i = s.w.at(group * s.group_k + row + r * rows, column + c * columns, fd, fh, fw);
            atomic_add(expected + i, sums.total[r][c]);
            atomic_add(variance + i, weight * sums.squares[r][c]);
        }
    }
}

// Make the outermost axis the innermost.
KERNEL BOUNDS(THREADS, 1) transpose(T* to, const T* from, i64 outer, i64 inner) {
    FOR_EACH(i, outer * inner) to[i] = from[i % outer * inner + i / outer];
}

// Turn the sums into activation(sum · scale + bias + residual). A bias may be the first term of the sum, so it gets
// `addend_weight` as a term does. `steepness` bounds the activation's derivative.
KERNEL BOUNDS(THREADS, 1) finish(double* expected, float* variance, i64 count, const float* scale, const T* bias,
                                 i64 channels, i64 plane, const T* residual, i64 activation, float slope,
                                 float steepness, float addend_weight) {
    FOR_EACH(i, count) {
        double b = bias ? float(bias[feature_of(i, channels, plane)]) : 0, r = residual ? float(residual[i]) : 0;
        double s = scale ? scale[feature_of(i, channels, plane)] : 1;
        double z = expected[i] * s + b + r, result = activate(activation, z, slope);
        double squares = variance[i] * s * s + addend_weight * (b * b + r * r) + 0x1p-44 * z * z;
        expected[i] = result;
        variance[i] = is_finite(z) ? steepness * steepness * squares : 0;
        if (z == z && result != result) variance[i] = -1;  // -∞·0, for which the limit, 0, is as good as NaN
    }
}
