// Make test data on the device, and compare results with what was expected, without a copy to the host.
#include "check/elements.h"

enum Noise { UNIFORM, NORMAL, OUTLIERS, RECTIFIED, SIGNS, RUNS };  // buffers.py describes them

DEVICE u64 hash(i64 seed, i64 i) {
    u64 bits = (u64(i) + (u64(seed + 1) << 40)) * 0x9E3779B97F4A7C15ull;
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9ull;
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EBull;
    return bits ^ bits >> 31;
}

DEVICE float uniform(u64 bits) { return int(bits >> 32) * 0x1p-31f; }

// The sum of three uniform values has variance 1.
DEVICE float normal(u64 bits) { return uniform(bits) + uniform(bits << 16) + uniform(bits << 32); }

// Aligned runs of 4, 32 and 256 elements are each zero or constant with a chance of 1 in 8.
DEVICE float runs(i64 seed, i64 i) {
    u64 bits = hash(seed, i);
    for (int shift = 2; shift <= 8; shift += 3) {
        u64 run = hash(seed + 1000 * shift, i >> shift);
        if (run % 8 == 0) bits = 0;
        if (run % 8 == 1) bits = run;
    }
    return uniform(bits);
}

DEVICE float noise(int kind, i64 seed, i64 i) {
    if (kind == RUNS) return runs(seed, i);
    u64 bits = hash(seed, i);
    if (kind == UNIFORM) return uniform(bits);
    if (kind == SIGNS) return uniform(bits) < 0 ? -1 : 1;
    if (kind == OUTLIERS) return normal(bits) * (bits % 64 ? 1 : 64);
    return kind == RECTIFIED ? greater(normal(bits), 0.0f) : normal(bits);
}

struct Spread {
    float center, scale;
};

// The sum is rounded to a multiple of `step`, unless that is 0.
KERNEL BOUNDS(THREADS, 1) fill(void* data, i64 type, i64 count, i64 seed, const Spread* spreads, i64 features,
                               i64 plane, i64 kind, float step) {
    FOR_EACH(i, count) {
        Spread spread = spreads[features > 1 ? feature_of(i, features, plane) : 0];
        float value = spread.center + spread.scale * noise(kind, seed, i);
        if (step) value = (value < 0 ? -step : step) * int(magnitude(value) / step + 0.5f);  // -0 too
        write(data, type, i, value);
    }
}

// Replace each index by the element that it names, as a double. A negative type reads doubles.
KERNEL BOUNDS(THREADS, 1) gather(const void* data, i64 type, i64* slots, i64 count) {
    FOR_EACH(i, count) {
        slots[i] = bit_cast<i64>(type < 0 ? ((const double*)data)[slots[i]] : read(data, type, slots[i]));
    }
}

// Count the bytes that differ. Both buffers are aligned to 16 bytes if `quads` is above 0.
KERNEL BOUNDS(THREADS, 1) differences(Report* report, const i8* a, const i8* b, i64 quads, i64 bytes) {
    u64 count = 0;
    FOR_EACH(i, quads) {
        auto left = load<4>((const u32*)a + 4 * i), right = load<4>((const u32*)b + 4 * i);
        UNROLL for (int j = 0; j < 4; j++) count += left[j] != right[j];
    }
    FOR_EACH(i, bytes - 16 * quads) count += a[16 * quads + i] != b[16 * quads + i];
    if (count) atomic_add(&report->wrong.count, count);
}

// A guard zone holds NaN in every float type, so reading it spoils a result. The bits follow from the address, so
// a copy from one zone to another changes them. In fp32 and bf16 the NaN is signalling, so arithmetic does too.
DEVICE i8 guard_byte(const i8* address) {
    u32 bits = u32(u64(address) >> 1) * 0x9E3779B1u;
    bits = (bits ^ bits >> 15) * 0x85EBCA6Bu >> 24;
    return u64(address) % 2 ? 0x7F | bits : 0x81 | (bits & 0x3E);
}

// The zones are the `before` bytes in front of a buffer and the `after` bytes behind it.
KERNEL BOUNDS(THREADS, 1) write_guards(i8* data, i64 bytes, i64 before, i64 after) {
    FOR_EACH(i, before + after) {
        i8* at = i < before ? data - 1 - i : data + bytes + (i - before);
        *at = guard_byte(at);
    }
}

KERNEL BOUNDS(THREADS, 1) check_guards(Report* report, const i8* data, i64 bytes, i64 before, i64 after) {
    FOR_EACH(i, before + after) {
        const i8* at = i < before ? data - 1 - i : data + bytes + (i - before);
        if (*at != guard_byte(at)) atomic_add(&report->wrong.count, u64(1));
    }
}

// `variance` is the square of each element's slack at gain 1, or negative where any value will do.
KERNEL BOUNDS(THREADS, 1) compare(Report* report, const void* data, i64 type, i64 count, const double* expected,
                                  const float* variance, float gain, float extra, i64 nearest) {
    Judge judge{int(type), nearest != 0};
    FOR_EACH(i, count) {
        float slack = variance[i] < 0 ? -1 : gain * square_root(variance[i]) + extra;
        judge(i, read(data, type, i), expected[i], slack);
    }
    judge.add_to(report);
}

// The expected values are integers, so the only error allowed is the one rounding to the output's type.
KERNEL BOUNDS(THREADS, 1)
compare_exact(Report* report, const void* data, i64 type, i64 count, const double* expected) {
    Judge judge{int(type)};
    FOR_EACH(i, count) {
        double found = read(data, type, i), rounded = expected[i];
        if (type == FP16) rounded = float(half(float(rounded)));
        if (type == BF16) rounded = float(bfloat16(float(rounded)));
        if (!(found == rounded || magnitude(found - rounded) < 0.25)) judge.fault(i, found, rounded);
    }
    judge.add_to(report);
}
