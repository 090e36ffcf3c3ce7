// An imitation of hopper/nvidia.h, which documents each function. Copies and products complete immediately.
#include "prelude/cpu_tensor_map.h"

using TensorMap = const CpuTensorMap*;
#define __constant__
#define __grid_constant__

struct Barrier {
    unsigned char count, missing, phase;
    int bytes;

    DEVICE void init(int threads) { count = missing = threads, phase = 0, bytes = 0; }
    DEVICE void arrive() { arrive_expecting(0); }
    DEVICE void arrive_expecting(int more) { missing--, complete_bytes(-more); }
    DEVICE void arrive_after_copies() { copy_commit(), copy_wait<0>(), arrive(); }
    DEVICE void complete_bytes(int written) {
        bytes -= written;
        if (!missing && !bytes) missing = count, phase ^= 1;
    }
    DEVICE void wait(int parity) {
        while (*(volatile unsigned char*)&phase == parity) fiber_yield();
    }
};

DEVICE bool elect_one() { return threadIdx.x % WAVE == 0; }
DEVICE void fence_async() {}
DEVICE void warpgroup_sync(int group) {
    static u32 counters[4096][4];  // per block; a multiple of 128 between launches
    u32& arrivals = counters[blockIdx.x][group];
    for (u32 generation = arrivals++ / 128; arrivals / 128 == generation;) fiber_yield();
}

template <int COUNT> DEVICE void give_up_registers() {}
template <int COUNT> DEVICE void take_registers() {}
DEVICE void prefetch(const TensorMap&) {}

DEVICE ELEMENT& element(const char* panels, int row, int column) {
    return *(ELEMENT*)(panels + row * 128 + (column / 8 ^ row % 8) * 16 + column % 8 * 2);
}

// The element at these coordinates, or null outside the tensor.
DEVICE ELEMENT* find(const TensorMap& map, Vec<int, 8> at) {
    char* address = map->address;
    for (int axis = 0; axis < 5; axis++) {
        if (u32(at[axis]) >= map->shape[axis]) return nullptr;
        if (map->strides[axis] % 16 && axis) fiber_fail("a tensor map's strides must be multiples of 16 bytes");
        address += at[axis] * map->strides[axis];
    }
    return (ELEMENT*)address;
}

DEVICE void load_row(char* panel, int row, const TensorMap& map, Vec<int, 8> at) {
    for (int column = 0; column < 64; column++, at[0]++) element(panel, row, column) = find(map, at) ? *find(map, at) : ELEMENT(0);
}

DEVICE void load_box(char* panel, const TensorMap& map, Barrier& barrier, int x, int y, int z) {
    for (int row = 0; row < 64; row++) load_row(panel, row, map, {x, y + row % map->box[1], z + row / map->box[1]});
    barrier.complete_bytes(8192);
}

template <int AXES>
DEVICE void load_pixels(char* panel, const TensorMap& map, Barrier& barrier, int c, Vec<int, 4> at, Vec<short, 4> tap) {
    at[AXES] = at[3];
    for (int row = 0; row < 64; row++) {
        Vec<int, 8> pixel = {c};
        for (int axis = 0; axis <= AXES; axis++) pixel[1 + axis] = at[axis] + (axis < AXES ? tap[axis] : 0);
        load_row(panel, row, map, pixel);
        int axis = 0;
        for (; axis < AXES; at[axis] = map->lower[axis], axis++)
            if ((at[axis] += map->steps[1 + axis]) < int(map->shape[1 + axis]) + map->upper[axis]) break;
        if (axis == AXES) at[AXES]++;
    }
    barrier.complete_bytes(8192);
}

DEVICE void store_box(const char* panel, const TensorMap& map, int x, int y, int z) {
    for (int row = 0; row < 64; row++)
        for (int column = 0; column < 64; column++)
            if (ELEMENT* to = find(map, {x + column, y + row % map->box[1], z + row / map->box[1]})) *to = element(panel, row, column);
}
template <int PENDING> DEVICE void store_wait() {}

template <bool TRANSPOSED> DEVICE void store_matrices(char* row, Vec<u32, 4> pairs) {
    const auto* lanes = wave_gather(bit_cast<Vec<ELEMENT, 8>>(pairs));
    int matrix = threadIdx.x % WAVE / 8;
    for (int i = 0; i < 8; i++) {
        int r = TRANSPOSED ? i : threadIdx.x % 8, c = TRANSPOSED ? threadIdx.x % 8 : i;
        ((ELEMENT*)row)[i] = lanes[4 * r + c / 2][2 * matrix + c % 2];
    }
}

template <bool ALONG_K> DEVICE Vec<float, 16> terms(const char* panels, int index, int step) {
    Vec<float, 16> values;
    for (int i = 0, k = 16 * step; i < 16; i++, k++)
        values[i] = ALONG_K ? element(panels, index, k) : element(panels, index / 64 * 64 + k, index % 64);
    return values;
}

template <int COUNT> [[gnu::noinline]] void multiply(float (&d)[COUNT], const char* a, const char* b, int step) {
    int t = threadIdx.x % 128, row = t / 32 * 16 + t % 32 / 4;
    Vec<float, 16> left[2] = {terms<A_ALONG_K>(a, row, step), terms<A_ALONG_K>(a, row + 8, step)};
    for (int i = 0; i < COUNT; i += 1 + i % 2 * 2) {
        Vec<float, 16> right = terms<B_ALONG_K>(b, i / 4 * 8 + t % 4 * 2 + i % 2, step);
        for (int k = 0; k < 16; k++) d[i] += left[0][k] * right[k], d[i + 2] += left[1][k] * right[k];
    }
}

DEVICE void multiply_begin() {}
DEVICE void multiply_commit() {}
template <int PENDING> DEVICE void multiply_wait() { wave_sync(); }
DEVICE void fence_register(float&) {}
