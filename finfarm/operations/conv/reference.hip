// A float64 convolution in any direction and layout, written to be plainly right. It shares nothing with the
// solvers. Each output element gets its sum, and the sum of its squared terms, which sizes its error bound.
#include "check/elements.h"

using T = ELEMENT;

struct Layout {
    i64 size[5], stride[5];  // (n, c, d, h, w), in elements; a 2D tensor has d = 1
    DEVICE i64 at(i64 n, i64 c, i64 d, i64 h, i64 w) const {
        return n * stride[0] + c * stride[1] + d * stride[2] + h * stride[3] + w * stride[4];
    }
    DEVICE i64 index(i64 element, int axis) const { return feature_of(element, size[axis], stride[axis]); }
};

struct Shape {
    Layout x, w, y;
    i64 pad[3], step[3], dilation[3], group_k;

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

// `lanes` neighbouring threads share the innermost sum, which keeps loads coalesced in every layout.
struct Sum {
    int lane, lanes;
    double total = 0;
    float squares = 0;

    DEVICE void add(const T* a, i64 a_stride, const T* b, i64 b_stride, int count) {
        a += lane * a_stride, b += lane * b_stride;
        for (int i = lane; i < count; i += lanes, a += lanes * a_stride, b += lanes * b_stride) {
            float left = float(*a), right = float(*b), term = left * right;
            total += sizeof(T) == 4 ? double(left) * right : term;  // narrower products are exact in fp32
            squares += term * term;
        }
    }
};

#define FOR_TAPS(f, axis) for (int f = 0; f < s.w.size[2 + axis]; f++)

DEVICE void forward(Sum& sum, const Shape& s, i64 element, const T* x, const T* w) {
    i64 n = s.y.index(element, 0), k = s.y.index(element, 1), c = k / s.group_k * s.w.size[1];
    int od = s.y.index(element, 2), oh = s.y.index(element, 3), ow = s.y.index(element, 4);
    FOR_TAPS(fd, 0) if (int d = s.pixel(0, od, fd); d >= 0)
    FOR_TAPS(fh, 1) if (int h = s.pixel(1, oh, fh); h >= 0)
    FOR_TAPS(fw, 2) if (int v = s.pixel(2, ow, fw); v >= 0)
        sum.add(x + s.x.at(n, c, d, h, v), s.x.stride[1], w + s.w.at(k, 0, fd, fh, fw), s.w.stride[1], s.w.size[1]);
}

DEVICE void backward_data(Sum& sum, const Shape& s, i64 element, const T* w, const T* dy) {
    i64 n = s.x.index(element, 0), channel = s.x.index(element, 1);
    i64 k = channel / s.w.size[1] * s.group_k, c = channel % s.w.size[1];
    int d = s.x.index(element, 2), h = s.x.index(element, 3), v = s.x.index(element, 4);
    FOR_TAPS(fd, 0) if (int od = s.output(0, d, fd); od >= 0)
    FOR_TAPS(fh, 1) if (int oh = s.output(1, h, fh); oh >= 0)
    FOR_TAPS(fw, 2) if (int ow = s.output(2, v, fw); ow >= 0)
        sum.add(dy + s.y.at(n, k, od, oh, ow), s.y.stride[1], w + s.w.at(k, c, fd, fh, fw), s.w.stride[0], s.group_k);
}

// Few outputs and long sums, so the images are dealt out among `slices` threads as well.
DEVICE void backward_weights(Sum& sum, const Shape& s, i64 element, const T* x, const T* dy, i64 slice, i64 slices) {
    i64 k = s.w.index(element, 0), c = k / s.group_k * s.w.size[1] + s.w.index(element, 1);
    int fd = s.w.index(element, 2), fh = s.w.index(element, 3), fw = s.w.index(element, 4);
    int first = 0, end = s.y.size[4];
    while (first < end && s.pixel(2, first, fw) < 0) first++;
    while (first < end && s.pixel(2, end - 1, fw) < 0) end--;
    for (i64 n = slice; n < s.y.size[0]; n += slices)
        for (int od = 0; od < s.y.size[2]; od++)
            for (int oh = 0; oh < s.y.size[3]; oh++)
                if (int d = s.pixel(0, od, fd), h = s.pixel(1, oh, fh); d >= 0 && h >= 0)
                    sum.add(x + s.x.at(n, c, d, h, s.pixel(2, first, fw)), s.x.stride[4] * s.step[2],
                            dy + s.y.at(n, k, od, oh, first), s.y.stride[4], end - first);
}

// `a` and `b` are the two inputs, in the order x, w, y. `variance` gets `weight` times the squared terms.
KERNEL BOUNDS(THREADS, 2) convolve(double* expected, float* variance, i64 count, const Shape* shape, const T* a,
                                   const T* b, i64 direction, i64 lanes, i64 slices, float weight) {
    __shared__ Shape s;
    if (threadIdx.x == 0) s = *shape;
    __syncthreads();
    FOR_EACH(item, count * lanes * slices) {
        i64 element = feature_of(item, count, lanes), slice = feature_of(item, slices, count * lanes);
        Sum sum{int(feature_of(item, lanes, 1)), int(lanes)};
        if (direction == 'F') forward(sum, s, element, a, b);
        if (direction == 'B') backward_data(sum, s, element, a, b);
        if (direction == 'W') backward_weights(sum, s, element, a, b, slice, slices);
        atomic_add(expected + element, sum.total);
        atomic_add(variance + element, weight * sum.squares);
    }
}
