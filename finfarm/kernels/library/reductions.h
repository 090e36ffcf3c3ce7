// Reductions over a wave and over a block, of numbers of 4 or 8 bytes. Every thread gets the same bits, in every run.
//
// Like fmax and fmin, the extremes pass over a NaN. The empty packs rank these below a kernel's own templates.

#include "library/PLATFORM.h"
#include "library/ranking.h"

namespace finfarm {

template <class V> DEVICE V maximum(V a, V b) { return a != a || a < b ? b : a; }
template <class V> DEVICE V minimum(V a, V b) { return a != a || b < a ? b : a; }

struct Sum { template <class V> DEVICE V operator()(V a, V b) const { return a + b; } };
struct Max { template <class V> DEVICE V operator()(V a, V b) const { return maximum(a, b); } };
struct Min { template <class V> DEVICE V operator()(V a, V b) const { return minimum(a, b); } };

template <int STRIDE, class V, class Combine> DEVICE V wave_reduce(V value, Combine combine) {
    UNROLL for (int mask = WAVE / 2; mask >= STRIDE; mask /= 2) value = combine(value, shuffle_xor(value, mask));
    return value;
}

// The first `count` lanes' values, combined in lane 0.
template <class V, class Combine> DEVICE V into_first_lane(V value, u32 lane, u32 count, Combine combine) {
    UNROLL for (int mask = WAVE / 2; mask; mask /= 2) {
        V other = shuffle_xor(value, mask);
        if ((lane ^ mask) < count) value = combine(value, other);
    }
    return value;
}

// Each barrier also separates this call's reads from the next call's writes, so calls may follow each other.
template <class V, class Combine> DEVICE V block_reduce(V value, Combine combine) {
    __shared__ V of_wave[1024 / WAVE], result;
    u32 threads = blockDim.x * blockDim.y * blockDim.z;
    u32 rank = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
    u32 lane = rank % WAVE, wave = rank / WAVE, waves = (threads + WAVE - 1) / WAVE;
    value = into_first_lane(value, lane, threads - wave * WAVE, combine);
    if (lane == 0) of_wave[wave] = value;
    __syncthreads();
    if (wave == 0) {
        value = into_first_lane(of_wave[lane < waves ? lane : 0], lane, waves, combine);
        if (lane == 0) result = value;
    }
    __syncthreads();
    return result;
}

}  // namespace finfarm

// Over the lanes of a whole wave that are equal modulo STRIDE.
// functions: wave_max wave_min
template <int STRIDE = 1, class V, class... None, finfarm::Empty<sizeof...(None)> = 0>
DEVICE auto wave_max(V value, None...) {
    return finfarm::wave_reduce<STRIDE>(+value, finfarm::Max());
}
template <int STRIDE = 1, class V, class... None, finfarm::Empty<sizeof...(None)> = 0>
DEVICE auto wave_min(V value, None...) {
    return finfarm::wave_reduce<STRIDE>(+value, finfarm::Min());
}

// Over a block of any size and shape, all of whose threads must make the call.
// functions: block_sum block_max block_min
template <class V, class... None, finfarm::Empty<sizeof...(None)> = 0>
DEVICE auto block_sum(V value, None...) {
    return finfarm::block_reduce(+value, finfarm::Sum());
}
template <class V, class... None, finfarm::Empty<sizeof...(None)> = 0>
DEVICE auto block_max(V value, None...) {
    return finfarm::block_reduce(+value, finfarm::Max());
}
template <class V, class... None, finfarm::Empty<sizeof...(None)> = 0>
DEVICE auto block_min(V value, None...) {
    return finfarm::block_reduce(+value, finfarm::Min());
}
