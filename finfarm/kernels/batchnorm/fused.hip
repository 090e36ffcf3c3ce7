// Both passes in one kernel, so that data can wait on chip between them and is read from memory only once.
//
// A thread parks its first KEPT vectors in shared memory and streams the rest twice, the second time backwards,
// to find the most of it still in the cache. A slab that is too large for one block belongs to a team: a
// cluster, or blocks of a cooperative launch that meet at a counter. A team takes one slab after another, and
// as soon as a parked vector is written out, the next slab's is fetched into its place.
#include "batchnorm/passes.h"

DEVICE void meet_team(u32* arrivals) {
#if CLUSTERED
    cluster_sync();
#else
    __syncthreads();
    if (threadIdx.x == 0) {
        __threadfence();
        atomic_add(arrivals, 1u);
        wait_for(arrivals, TEAM);
    }
    __syncthreads();
#endif
}

// Each thread has slots of its own, so they need no barrier.
DEVICE Values* slot(int step, int stream) {
    return (Values*)dynamic_shared() + (step * STREAMS + stream) * THREADS + threadIdx.x;
}

DEVICE void park(const Operands& o, Spot spot, int step) {
    if (!spot.live) return;
    copy_async(slot(step, 0), (const Values*)(o.x + spot.offset));
    if (BACKWARD) copy_async(slot(step, 1), (const Values*)(o.dy + spot.offset));
}

DEVICE Item parked(int step) {
    Item item;
    UNROLL for (int stream = 0; stream < STREAMS; stream++) item[stream] = load<VECTOR>(slot(step, stream)->at);
    return item;
}

#define FOR_KEPT(step) _Pragma("unroll 4") for (int step = 0; step < KEPT; step++)

KERNEL BOUNDS(THREADS, PER_CU) fused(OPERANDS, float* shares, u32* arrivals) {
    __shared__ Slab state;
    const Operands o = GATHER_OPERANDS;
    const int member = blockIdx.x % TEAM;
    const Index teams = gridDim.x / TEAM;

    FOR_KEPT(step) park(o, locate(blockIdx.x / TEAM, member, step), step);
    for (Index slab = blockIdx.x / TEAM; slab < SLABS; slab += teams) {
        copy_commit();
        fetch_slab(state, o, slab);

        Summer summer(state);
        stream<KEPT, false>(o, slab, member, [&](Spot spot, const Item& item) { summer.add(spot, item); });
        copy_wait<0>();
        FOR_KEPT(step) if (Spot spot = locate(slab, member, step); spot.live) summer.add(spot, parked(step));
        summer.reduce(state.totals);
        if (TEAM > 1) {
            share_totals(state, shares, slab, member);
            meet_team(arrivals + slab);
            collect_totals(state, shares, slab);
        }
        conclude_slab(state, o, slab, member);

        Writer writer(state);
        stream<KEPT, true>(o, slab, member, [&](Spot spot, const Item& item) { writer.write(o, spot, item); });
        FOR_KEPT(step) {
            if (Spot spot = locate(slab, member, step); spot.live) writer.write(o, spot, parked(step));
            if (slab + teams < SLABS) park(o, locate(slab + teams, member, step), step);
        }
    }
}
