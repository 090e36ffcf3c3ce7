// Both passes in one kernel, so that data can wait on chip between them and is read from memory only once.
//
// A thread parks its first KEPT vectors in shared memory and streams the rest twice, the second time backwards,
// to find the most of it still in the cache. A slab that is too large for one block belongs to a team: a
// cluster, or blocks of a cooperative launch that meet at a counter. Each of the TEAMS takes one slab after
// another, and as soon as parked vectors are written out, the next slab's are fetched into their places.
#include "batchnorm/passes.h"

DEVICE void meet_team(u32* arrivals) {
#if CLUSTERED
    cluster_sync();
#else
    __syncthreads();
    if (thread() == 0) {
        __threadfence();
        atomic_add(arrivals, 1u);
        wait_for(arrivals, TEAM);
    }
    __syncthreads();
#endif
}

// Each thread has slots of its own, so they need no barrier.
DEVICE Values* slot(int step, int stream) {
    return (Values*)dynamic_shared() + (step * STREAMS + stream) * THREADS + thread();
}

// The parked steps come in four groups, so that one can be summed while the next is still on its way.
constexpr int GROUP = ceil_div(KEPT, 4);
DEVICE constexpr int group_size(int group) { return lesser(KEPT - group * GROUP, GROUP); }

DEVICE void park(const Operands& o, Index slab, int member, int group) {
    _Pragma("unroll 2") for (int step = group * GROUP; step < group * GROUP + group_size(group); step++)
        if (Spot spot = locate(slab, member, step); spot.live) {
            copy_async(slot(step, 0), (const Values*)(o.x + spot.offset));
            if (BACKWARD) copy_async(slot(step, 1), (const Values*)(o.dy + spot.offset));
        }
    copy_commit();
}

template <class Visit> DEVICE void visit_parked(Index slab, int member, int group, Visit& visit) {
    auto parked = [](Spot, int step) {
        Item item;
        UNROLL for (int stream = 0; stream < STREAMS; stream++) item[stream] = load<VECTOR>(slot(step, stream)->at);
        return item;
    };
    in_batches<2>(slab, member, group * GROUP, group_size(group), parked, [&](Spot spot, const Item& item) { visit(spot, item); });
}

#define FOR_GROUPS(group) _Pragma("unroll 1") for (int group = 0; group < 4; group++)

KERNEL BOUNDS(THREADS, PER_CU)
finfarm_batchnorm_fused(OPERANDS, float* shares, u32* arrivals) {
    __shared__ Slab state;
    const Operands o = GATHER_OPERANDS;
    const int member = blockIdx.x % TEAM;
    constexpr Index LAST_START = SLABS > TEAMS ? SLABS - TEAMS : 0;

    await_earlier();
    Keeper keeper(o, blockIdx.x / TEAM);
    FOR_GROUPS(group) park(o, blockIdx.x / TEAM, member, group);
    for (Index slab = blockIdx.x / TEAM;; slab += TEAMS) {
        keeper.post_center(state);
        Summer summer(state);
        stream<1>(o, slab, member, KEPT, summer);
        FOR_GROUPS(group) {
            if (group == 0) copy_wait<3>();
            if (group == 1) copy_wait<2>();
            if (group == 2) copy_wait<1>();
            if (group == 3) copy_wait<0>();
            visit_parked(slab, member, group, summer);
        }
        summer.reduce(state.totals);
        if (TEAM > 1) {
            share_totals(state, shares, slab, member);
            meet_team(arrivals + slab);
            collect_totals(state, shares, slab);
        }
        keeper.post_affine(state, o, member);

        const bool more = slab < LAST_START;
        if (more) keeper = Keeper(o, slab + TEAMS);
        Writer writer(state, out);
        stream<-1>(o, slab, member, KEPT, writer);
        FOR_GROUPS(group) {
            visit_parked(slab, member, group, writer);
            if (more) park(o, slab + TEAMS, member, group);
        }
        if (!more) return;
    }
}
