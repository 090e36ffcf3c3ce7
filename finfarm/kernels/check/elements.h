// Elements of a type that is chosen at run time, so that one build checks every problem, and how they are judged.

enum Type { FP32, FP16, BF16, INT8, INT32 };  // in the order of DType

constexpr int THREADS = 256;
#define FOR_EACH(i, count) \
    for (i64 i = i64(blockIdx.x) * THREADS + threadIdx.x; i < (count); i += i64(gridDim.x) * THREADS)

DEVICE double read(const void* data, int type, i64 i) {
    switch (type) {
    case FP32: return ((const float*)data)[i];
    case FP16: return float(((const half*)data)[i]);
    case BF16: return float(((const bfloat16*)data)[i]);
    case INT8: return ((const i8*)data)[i];
    default: return ((const int*)data)[i];
    }
}

DEVICE void write(void* data, int type, i64 i, float value) {
    if (type == FP32) ((float*)data)[i] = value;
    if (type == FP16) ((half*)data)[i] = half(value);
    if (type == BF16) ((bfloat16*)data)[i] = bfloat16(value);
    if (type == INT8) ((i8*)data)[i] = greater(lesser(int(value + 128.5f), 255), 0) - 128;
}

DEVICE bool is_finite(double value) { return value - value == 0; }

// Element i of a [rows][features][plane] tensor belongs to this feature. Division is far cheaper in 32 bits.
DEVICE i64 feature_of(i64 i, i64 features, i64 plane) {
    return (i | features | plane) >> 32 ? i / plane % features : u32(i) / u32(plane) % u32(features);
}

// A count of elements, and one of them.
struct Tally {
    u64 count;
    i64 index;
    double found, expected;

    DEVICE void add(i64 i, double its_value, double its_reference) {
        if (count++ == 0) index = i, found = its_value, expected = its_reference;
    }
    DEVICE void add_to(Tally* all) const {
        if (count && atomic_add(&all->count, count) == 0) all->index = index, all->found = found, all->expected = expected;
    }
};

struct Report {
    Tally wrong;     // elements past their bound, or changed bytes
    Tally stray;     // NaN or infinite where the reference is finite
    double squares;  // the sum of (error / allowance)²
    double excess;   // the same, for the part of the error that one rounding to nearest does not explain
};

// One thread's part of a comparison. `slack` is the typical error of honest fp32 arithmetic at an element.
// An element with a negative slack may hold anything.
struct Judge {
    int type;
    bool nearest = false;  // the arithmetic is exact, so no element may be past the nearest value of its type
    Report mine = {};
    float squares = 0, excess = 0;

    DEVICE void operator()(i64 i, double found, double expected, double slack) {
        if (slack < 0) return;
        if (!is_finite(expected)) {  // an algorithm may turn an infinity into NaN, but not change its sign
            if (is_finite(found) || found == -expected) fault(i, found, expected);
            return;
        }
        double unit = type == FP32 ? 0x1p-24 : type == FP16 ? 0x1p-11 : type == BF16 ? 0x1p-8 : 0;
        double least = type == FP16 ? 0x1p-25 : 1e-37, largest = type == FP16 ? 65504 : 3.38e38;
        double rounding = unit * magnitude(expected) + least;
        double half_ulp = unit * bit_cast<double>(bit_cast<u64>(expected) & 0x7FFull << 52) + least;
        double bound = (nearest && type != FP32 ? half_ulp : 2 * rounding) + 8 * slack;
        double error = magnitude(found - expected);
        if (error <= bound && is_finite(found)) {
            float share = float(error) / float(rounding + slack);
            float beyond = float(greater(error - half_ulp, 0.0)) / float(rounding / 8 + slack);
            squares += share * share;
            if (type == FP16 || type == BF16) excess += beyond * beyond;
        } else if (is_finite(found)) fault(i, found, expected);
        else if (!(found > 0 ? expected + bound > largest : found < 0 && bound - expected > largest))
            mine.stray.add(i, found, expected);  // and not an overflow of the output's type
    }

    DEVICE void fault(i64 i, double found, double expected) { mine.wrong.add(i, found, expected); }

    DEVICE void add_to(Report* report) {
        mine.wrong.add_to(&report->wrong);
        mine.stray.add_to(&report->stray);
        float all_squares = wave_sum(squares), all_excess = wave_sum(excess);
        if (threadIdx.x % WAVE == 0)
            atomic_add(&report->squares, double(all_squares)), atomic_add(&report->excess, double(all_excess));
    }
};
