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
    const int byte = column * sizeof(ELEMENT), line = (panels - dynamic_shared()) / 128 + row;
    return *(ELEMENT*)(panels + row * 128 + (byte / 16 ^ line % 8) * 16 + byte % 16);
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
    if (map->box[0] != LINE || map->strides[0] != sizeof(ELEMENT)) fiber_fail("a box's rows must be 128 bytes");
    for (int column = 0; column < LINE; column++, at[0]++)
        element(panel, row, column) = find(map, at) ? *find(map, at) : ELEMENT(0);
}

DEVICE void load_box(char* panel, const TensorMap& map, Barrier& barrier, int x, int y, int z) {
    const int rows = map->box[1] * map->box[2];
    for (int row = 0; row < rows; row++) load_row(panel, row, map, {x, y + row % map->box[1], z + row / map->box[1]});
    barrier.complete_bytes(128 * rows);
}

template <int AXES>
DEVICE void load_pixels(char* panel, const TensorMap& map, Barrier& barrier, int c, Vec<int, 4> at, Vec<short, 4> tap) {
    at[AXES] = at[3];
    for (int row = 0; row < map->box[1]; row++) {
        Vec<int, 8> pixel = {c};
        for (int axis = 0; axis <= AXES; axis++) pixel[1 + axis] = at[axis] + (axis < AXES ? tap[axis] : 0);
        load_row(panel, row, map, pixel);
        int axis = 0;
        for (; axis < AXES; at[axis] = map->lower[axis], axis++)
            if ((at[axis] += map->steps[1 + axis]) < int(map->shape[1 + axis]) + map->upper[axis]) break;
        if (axis == AXES) at[AXES]++;
    }
    barrier.complete_bytes(128 * map->box[1]);
}

DEVICE void store_box(const char* panel, const TensorMap& map, int x, int y, int z) {
    for (int row = 0; row < map->box[1] * map->box[2]; row++)
        for (int column = 0; column < LINE; column++)
            if (ELEMENT* to = find(map, {x + column, y + row % map->box[1], z + row / map->box[1]}))
                *to = element(panel, row, column);
}
DEVICE void store_commit() {}
template <int PENDING> DEVICE void store_wait() {}

template <bool TRANSPOSED> DEVICE void store_matrices(char* row, Vec<u32, 4> pairs) {
    const auto* lanes = wave_gather(bit_cast<Vec<unsigned short, 8>>(pairs));
    int matrix = threadIdx.x % WAVE / 8;
    for (int i = 0; i < 8; i++) {
        int r = TRANSPOSED ? i : threadIdx.x % 8, c = TRANSPOSED ? threadIdx.x % 8 : i;
        ((unsigned short*)row)[i] = lanes[4 * r + c / 2][2 * matrix + c % 2];
    }
}

constexpr int STEP_TERMS = LINE / 4;
using Terms = Vec<float, STEP_TERMS>;

// wgmma ignores the 13 bits that TF32 lacks. TMA rounds them away on the GPU but not here, which is the worse case.
DEVICE float as_operand(float value) { return sizeof(ELEMENT) == 4 ? bit_cast<float>(bit_cast<u32>(value) & ~0x1fff) : value; }

template <bool ALONG_K> DEVICE Terms terms(const char* panels, int index, int step) {
    static_assert(ALONG_K || sizeof(ELEMENT) == 2);
    Terms values;
    for (int i = 0, k = STEP_TERMS * step; i < STEP_TERMS; i++, k++)
        values[i] = as_operand(ALONG_K ? element(panels, index, k) : element(panels, index / 64 * 64 + k, index % 64));
    return values;
}

template <int COLUMNS, class A> [[gnu::noinline]] void multiply(float* d, const A& a, const char* b, int step) {
    const int t = threadIdx.x % 128;
    Terms left[2];
#if A_IN_REGISTERS
    const A* quad = wave_gather(a) + t % 32 / 4 * 4;
    for (int row = 0; row < 2; row++)
        for (int k = 0; k < 8; k++) left[row][k] = as_operand(bit_cast<float>(quad[k % 4][row + k / 4 * 2]));
#else
    for (int row = 0; row < 2; row++) left[row] = terms<A_ALONG_K>(a, t / 32 * 16 + t % 32 / 4 + 8 * row, step);
#endif
    for (int i = 0; i < COLUMNS / 2; i += 1 + i % 2 * 2) {
        Terms right = terms<B_ALONG_K>(b, i / 4 * 8 + t % 4 * 2 + i % 2, step);
        for (int k = 0; k < STEP_TERMS; k++) d[i] += left[0][k] * right[k], d[i + 2] += left[1][k] * right[k];
    }
}

DEVICE void multiply_begin() {}
DEVICE void multiply_commit() {}
template <int PENDING> DEVICE void multiply_wait() { wave_sync(); }
DEVICE void fence_register(float&) {}
