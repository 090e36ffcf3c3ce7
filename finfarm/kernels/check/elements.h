// Elements of a type that is chosen at run time, so that one build checks every problem, and the two gates.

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

// Element i of a [rows][features][plane] tensor belongs to this feature. Division is far cheaper in 32 bits.
DEVICE i64 feature_of(i64 i, i64 features, i64 plane) {
    return (i | features | plane) >> 32 ? i / plane % features : u32(i) / u32(plane) % u32(features);
}

struct Report {
    u64 faults;      // elements past their bound; or changed guard bytes; or a checksum
    double squares;  // the sum of (error / allowance)²
    i64 index;       // one of the faulty elements
    double found, expected;
};

// One thread's part of a comparison. `slack` is the typical error of honest fp32 arithmetic at an element.
struct Judge {
    int type;
    Report mine = {};

    DEVICE void operator()(i64 i, double found, double expected, double slack) {
        double unit = type == FP32 ? 0x1p-24 : type == FP16 ? 0x1p-11 : type == BF16 ? 0x1p-8 : 0;
        double rounding = unit * magnitude(expected) + (type == FP16 ? 0x1p-25 : 1e-37);
        double error = magnitude(found - expected);
        if (error <= 2 * rounding + 8 * slack) {
            float share = float(error) / float(rounding + slack);
            mine.squares += share * share;
        } else fault(i, found, expected);  // NaN too
    }

    DEVICE void fault(i64 i, double found, double expected) {
        if (mine.faults++ == 0) mine.index = i, mine.found = found, mine.expected = expected;
    }

    DEVICE void add_to(Report* report) {
        if (mine.faults && atomic_add(&report->faults, mine.faults) == 0)
            report->index = mine.index, report->found = mine.found, report->expected = mine.expected;
        float squares = wave_sum(float(mine.squares));
        if (threadIdx.x % WAVE == 0) atomic_add(&report->squares, double(squares));
    }
};
