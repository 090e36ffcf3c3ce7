// Make test data on the device, and compare results with what was expected, without a copy to the host.
#include "check/elements.h"

// Uniform in [-1, 1), from a hash of the seed and the index.
DEVICE float noise(i64 seed, i64 i) {
    u64 bits = (u64(i) + (u64(seed + 1) << 40)) * 0x9E3779B97F4A7C15ull;
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9ull;
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EBull;
    return int(bits >> 32) * 0x1p-31f;
}

DEVICE void write(void* data, int type, i64 i, float value) {
    if (type == FP32) ((float*)data)[i] = value;
    if (type == FP16) ((half*)data)[i] = half(value);
    if (type == BF16) ((bfloat16*)data)[i] = bfloat16(value);
    if (type == INT8) ((i8*)data)[i] = lesser(int(value + 128.5f), 255) - 128;
}

struct Spread {
    float center, own, common;  // the common noise is the same in every tensor, which correlates them
};

KERNEL BOUNDS(THREADS, 1)
fill(void* data, i64 type, i64 count, i64 seed, const Spread* spreads, i64 features, i64 plane) {
    FOR_EACH(i, count) {
        Spread spread = spreads[feature_of(i, features, plane)];
        write(data, type, i, spread.center + spread.own * noise(seed, i) + spread.common * noise(0, i));
    }
}

KERNEL BOUNDS(THREADS, 1) fill_signs(void* data, i64 type, i64 count, i64 seed) {
    FOR_EACH(i, count) write(data, type, i, noise(seed, i) < 0 ? -1 : 1);
}

// Replace each index by the element that it names, as a double. A negative type reads doubles.
KERNEL BOUNDS(THREADS, 1) gather(const void* data, i64 type, i64* slots, i64 count) {
    FOR_EACH(i, count) {
        slots[i] = bit_cast<i64>(type < 0 ? ((const double*)data)[slots[i]] : read(data, type, slots[i]));
    }
}

KERNEL BOUNDS(THREADS, 1) checksum(Report* report, const u32* words, i64 quads) {
    u32 sum = 0;
    FOR_EACH(i, quads) {
        auto quad = load<4>(words + 4 * i);
        UNROLL for (int j = 0; j < 4; j++) sum += (quad[j] ^ quad[j] >> 15) * (2 * u32(4 * i + j) + 1);
    }
    sum = wave_sum(sum);
    if (threadIdx.x % WAVE == 0) atomic_add(&report->faults, u64(sum));
}

// Count the bytes that are no longer 0xFF in the zones before and after a buffer.
KERNEL BOUNDS(THREADS, 1) guards(Report* report, const i8* data, i64 bytes, i64 zone) {
    FOR_EACH(i, zone) if (data[-1 - i] != -1 || data[bytes + i] != -1) atomic_add(&report->faults, u64(1));
}

// `variance` is the square of each element's slack at gain 1.
KERNEL BOUNDS(THREADS, 1) compare(Report* report, const void* data, i64 type, i64 count,
                                  const double* expected, const float* variance, float gain) {
    Judge judge{int(type)};
    FOR_EACH(i, count) judge(i, read(data, type, i), expected[i], gain * square_root(variance[i]));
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
