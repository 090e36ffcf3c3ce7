// The passes over the data of a float64 norm. The host does the algebra for each cell between them.
//
// A tensor is [images][rows][channels][plane], and a cell is one channel of one image. Every kernel takes its sizes
// last. A thread stays in one cell, where it takes every `slices`th row and every `lanes`th element of a plane.
#include "check/elements.h"
#include "check/activations.h"

#define SIZES i64 type, i64 images, i64 rows, i64 channels, i64 plane, i64 slices, i64 lanes
#define FOR_EACH_CELL(cell)                                                                                      \
    FOR_EACH(item, images * slices * channels * lanes)                                                           \
        if (const i64 channel = item / lanes % channels, slice = item / (lanes * channels) % slices,             \
                      image = item / (lanes * channels * slices), cell = image * channels + channel; true)
#define FOR_EACH_ELEMENT(i)                                                                                      \
    for (i64 row = slice; row < rows; row += slices)                                                             \
        for (i64 start = ((image * rows + row) * channels + channel) * plane, i = start + item % lanes;              \
             i < start + plane; i += lanes)

constexpr double UNIT = 0x1p-24;  // fp32's unit roundoff

// A value, and the error that honest fp32 arithmetic may have in it.
struct Bounded {
    double value, slack;
};

// With d = x − mean, the activation's input is z = bias + gain · d + residual,
// and dx = gain · dz + constant + per_d · d. Their slacks are affine in |d| and |dz|.
struct Form {
    double mean, bias, gain, z_slack, z_slack_per_d;
    double constant, per_d, dx_slack, dx_slack_per_d, dx_slack_per_dz;
};

#define INPUTS const Form *forms, const void *x, void *dy, const void *residual, i64 activation, float slope
#define GATHER_INPUTS(cell) Element{forms[cell], x, dy, residual, int(type), int(activation), slope}

// What one element of a cell should give.
struct Element {
    Form form;
    const void *x, *dy, *residual;
    int type, activation;
    double slope;

    DEVICE double d(i64 i) const { return read(x, type, i) - form.mean; }

    DEVICE bool is_curved() const { return activation == SILU || activation == GELU || activation == HARDSWISH; }

    DEVICE bool has_kink(double z, double margin) const {
        auto near = [&](double kink) { return magnitude(z - kink) < margin; };
        if (activation == HARDSWISH) return near(-3) || near(3);
        return activation != IDENTITY && !is_curved() && (near(0) || (activation == RELU6 && near(6)));
    }

    // It is exact where it is only the bias, and where it is not finite.
    DEVICE Bounded z(i64 i) const {
        double added = residual ? read(residual, type, i) : 0, value = form.bias + form.gain * d(i) + added;
        if (!is_finite(value) || (form.gain == 0 && added == 0)) return {value, 0};
        return {value, form.z_slack + form.z_slack_per_d * magnitude(d(i)) + 2 * UNIT * magnitude(added)};
    }

    // No activation has a second derivative above 1, or a first one above 1.5 beside a kink.
    DEVICE Bounded y(i64 i) const {
        Bounded in = z(i);
        double out = activate(activation, in.value, slope), steepest = magnitude(derivative(activation, in.value, slope));
        if (!is_finite(in.value)) return {out, 0};
        if (has_kink(in.value, 8 * in.slack)) steepest = greater(1.5, magnitude(slope));
        if (!is_curved()) return {out, steepest * in.slack};
        return {out, (steepest + 8 * in.slack) * in.slack + 4 * UNIT * magnitude(in.value)};
    }

    DEVICE Bounded dz(i64 i) const {
        double given = read(dy, type, i);
        if (activation == IDENTITY) return {given, 0};
        Bounded in = z(i);
        double value = given * derivative(activation, in.value, slope);
        if (is_curved()) return {value, magnitude(given) * (in.slack + 8 * UNIT)};
        return {value, activation == LEAKY_RELU ? UNIT * magnitude(value) : 0};
    }

    DEVICE Bounded dx(i64 i) const {
        Bounded in = dz(i);
        double slack = form.dx_slack + form.dx_slack_per_d * magnitude(d(i)) + form.dx_slack_per_dz * magnitude(in.value);
        return {form.gain * in.value + form.constant + form.per_d * d(i), slack + magnitude(form.gain) * in.slack};
    }

    DEVICE Bounded output(int which, i64 i) const { return which == 0 ? y(i) : which == 1 ? dx(i) : dz(i); }
};

// Turns noise into center + spread · noise ± alternating. `place` counts the elements of a cell.
struct Spread {
    double center, spread, alternating, per_d;
    DEVICE double shape(double noise, i64 place) const {
        return center + spread * noise + (place % 2 ? -alternating : alternating);
    }
};

KERNEL BOUNDS(THREADS, 1) norm_shape(void* data, const Spread* spreads, SIZES) {
    FOR_EACH_CELL(cell) {
        Spread own = spreads[cell];
        FOR_EACH_ELEMENT(i) write(data, type, i, own.shape(read(data, type, i), row * plane + i - start));
    }
}

// The same for dy, plus per_d · d. Where z is within its error and `margin` · |z − residual| of a kink, either
// derivative would be right, so dy is 0 there. So is a NaN that the derivative would multiply by 0.
KERNEL BOUNDS(THREADS, 1) norm_shape_dy(const Spread* spreads, float margin, INPUTS, SIZES) {
    FOR_EACH_CELL(cell) {
        Spread own = spreads[cell];
        Element element = GATHER_INPUTS(cell);
        FOR_EACH_ELEMENT(i) {
            double d = element.d(i), value = own.shape(read(dy, type, i), row * plane + i - start);
            if (is_finite(d)) value += own.per_d * d;
            Bounded z = element.z(i);
            double normalised = element.form.bias + element.form.gain * d;
            double doubt = 16 * z.slack + margin * (magnitude(normalised) + magnitude(z.value));
            if (element.has_kink(z.value, doubt)) value = 0;
            if (!is_finite(value) && derivative(activation, z.value, slope) == 0) value = 0;
            write(dy, type, i, value);
        }
    }
}

// `sums` is [cell][2]: of d = x − center, and of d².
KERNEL BOUNDS(THREADS, 1) norm_moments(double* sums, const void* x, const Spread* spreads, SIZES) {
    FOR_EACH_CELL(cell) {
        double center = spreads[cell].center, sum = 0, squares = 0;
        FOR_EACH_ELEMENT(i) {
            double d = read(x, type, i) - center;
            sum += d, squares += d * d;
        }
        atomic_add(sums + 2 * cell, sum), atomic_add(sums + 2 * cell + 1, squares);
    }
}

// `sums` is [cell][2][3]: for dz and for dz · d, the sums of the terms, of their squares and of their slacks.
KERNEL BOUNDS(THREADS, 1) norm_gradient_sums(double* sums, INPUTS, SIZES) {
    FOR_EACH_CELL(cell) {
        Element element = GATHER_INPUTS(cell);
        double mine[6] = {};
        FOR_EACH_ELEMENT(i) {
            Bounded dz = element.dz(i);
            double d = element.d(i), product = dz.value * d;
            mine[0] += dz.value, mine[1] += dz.value * dz.value, mine[2] += dz.slack;
            mine[3] += product, mine[4] += product * product, mine[5] += dz.slack * magnitude(d);
        }
        UNROLL for (int j = 0; j < 6; j++) if (mine[j] != 0) atomic_add(sums + 6 * cell + j, mine[j]);
    }
}

// `which` is 0 for y, 1 for dx and 2 for dresidual.
KERNEL BOUNDS(THREADS, 1) norm_compare(Report* report, const void* data, float gain, i64 which, INPUTS, SIZES) {
    Judge judge{int(type)};
    FOR_EACH_CELL(cell) {
        Element element = GATHER_INPUTS(cell);
        FOR_EACH_ELEMENT(i) {
            Bounded expected = element.output(which, i);
            judge(i, read(data, type, i), expected.value, gain * expected.slack);
        }
    }
    judge.add_to(report);
}

KERNEL BOUNDS(THREADS, 1) norm_values(double* values, i64 which, INPUTS, SIZES) {
    FOR_EACH_CELL(cell) {
        Element element = GATHER_INPUTS(cell);
        FOR_EACH_ELEMENT(i) values[i] = element.output(which, i).value;
    }
}

// For the fp32 outputs that the host works out.
KERNEL BOUNDS(THREADS, 1)
norm_compare_bounded(Report* report, const float* data, float gain, const Bounded* expected, i64 count) {
    Judge judge{FP32};
    FOR_EACH(i, count) judge(i, data[i], expected[i].value, gain * expected[i].slack);
    judge.add_to(report);
}
