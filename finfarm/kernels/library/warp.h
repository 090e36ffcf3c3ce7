// CUDA's and HIP's shuffles and votes on AMD and the CPU. They are among the lanes that reach them.
//
// As in HIP, a warp is a wave, which has 64 lanes on some chips. AMD's lanes run in lockstep, so masks are ignored.

namespace finfarm {

#if ON_CPU
struct Votes { u64 active, values[64]; };
extern "C" const Votes* finfarm_vote(u64 value, u32 voters);

DEVICE const Votes* vote(u64 mask, u64 value) { return finfarm_vote(value, greater(__builtin_popcountll(mask), 1)); }
DEVICE u64 lane_bits(u64 mask, u64 bits, u32 lane) { return vote(mask, bits)->values[lane]; }
DEVICE u32 lane_bits(u64 mask, u32 bits, u32 lane) { return vote(mask, bits)->values[lane]; }
DEVICE u64 ballot(u64 mask, bool yes) {
    const Votes* votes = vote(mask, yes);
    u64 ayes = 0;
    for (int lane = 0; lane < WAVE; lane++) ayes |= (votes->values[lane] & 1) << lane;
    return ayes & votes->active;
}
DEVICE void converge(u64 mask) { vote(mask, 0); }
#else
template <class Bits> DEVICE Bits lane_bits(u64, Bits bits, u32 lane) { return shuffle(bits, lane); }
DEVICE u64 ballot(u64, bool yes) { return __builtin_amdgcn_ballot_w64(yes); }
DEVICE void converge(u64) { wave_sync(); }
#endif

template <class V> DEVICE V of_lane(u64 mask, V value, u32 lane) {
    static_assert(sizeof(V) <= 8);
    auto bits = [] { if constexpr (sizeof(V) > 4) return u64(); else return u32(); }();
    __builtin_memcpy(&bits, &value, sizeof(V));
    bits = lane_bits(mask, bits, lane % WAVE);
    __builtin_memcpy(&value, &bits, sizeof(V));
    return value;
}

}  // namespace finfarm

// constants: warpSize
constexpr int warpSize = WAVE;

// Each group of `width` lanes shuffles on its own. A lane whose source lies beyond its group keeps its value.
// functions: __shfl_sync __shfl_up_sync __shfl_down_sync __shfl_xor_sync __shfl __shfl_up __shfl_down __shfl_xor
#define SHUFFLE(name, source)                                                                         \
    template <class V, int = 0> DEVICE V name##_sync(u64 mask, V value, u32 by, u32 width = WAVE) {   \
        u32 lane = finfarm_lane(), place = lane & (width - 1), first = lane - place;                  \
        return finfarm::of_lane(mask, value, source);                                                 \
    }                                                                                                 \
    template <class V, int = 0> DEVICE V name(V value, u32 by, u32 width = WAVE) {                    \
        return name##_sync(~0ull, value, by, width);                                                  \
    }
SHUFFLE(__shfl, first + (by & (width - 1)))
SHUFFLE(__shfl_up, place >= by ? lane - by : lane)
SHUFFLE(__shfl_down, place + by < width ? lane + by : lane)
SHUFFLE(__shfl_xor, (lane ^ by) < first + width ? lane ^ by : lane)
#undef SHUFFLE

// functions: __ballot_sync __any_sync __all_sync __ballot __any __all __activemask __syncwarp
template <int = 0> DEVICE u64 __ballot_sync(u64 mask, int yes) { return finfarm::ballot(mask, yes); }
template <int = 0> DEVICE int __any_sync(u64 mask, int yes) { return finfarm::ballot(mask, yes) != 0; }
template <int = 0> DEVICE int __all_sync(u64 mask, int yes) { return finfarm::ballot(mask, !yes) == 0; }
template <int = 0> DEVICE u64 __ballot(int yes) { return __ballot_sync(~0ull, yes); }
template <int = 0> DEVICE int __any(int yes) { return __any_sync(~0ull, yes); }
template <int = 0> DEVICE int __all(int yes) { return __all_sync(~0ull, yes); }
template <int = 0> DEVICE u64 __activemask() { return finfarm::ballot(1, true); }  // it waits for no other lane
template <int = 0> DEVICE void __syncwarp(u64 mask = ~0u) { finfarm::converge(mask); }
