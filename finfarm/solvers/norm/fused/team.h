// How the blocks of a team add up their totals: through the workspace, at a barrier.
//
// `partials` is [SLABS][TEAM][TOTALS]. For a large team it is quicker to add them up in place, in no fixed order:
// with ATOMIC it is [SLABS][TOTALS], and starts as zeros. Unless the team is a cluster, its barrier is a counter
// for each slab, which starts as zero too.

constexpr int PARTIALS = ATOMIC ? 1 : TEAM;

DEVICE void team_barrier(u32* counter) {
#if CLUSTERED
    cluster_sync();
#else
    __syncthreads();
    if (thread() == 0) {
        __threadfence();
        atomic_add(counter, 1u);
        wait_for(counter, TEAM);
    }
    __syncthreads();
#endif
}

DEVICE void exchange_totals(TileState& state, float* partials, u32* counters, Index slab, int member) {
    partials += i64(slab) * PARTIALS * TOTALS;
    for (int i = thread(); i < TOTALS; i += THREADS)
        if (ATOMIC) atomic_add(partials + i, state.totals[i]);
        else partials[member * TOTALS + i] = state.totals[i];
    team_barrier(counters + slab);
    add_up<TOTALS, PARTIALS>(state.totals, [&](int i, int other) { return partials[other * TOTALS + i]; });
}

// Zeroes the workspace's first CLEARED_WORDS while the first loads are in flight, which saves a memset before the
// launch. It needs a barrier that is ready without one: NVIDIA's driver gives every cooperative launch a counter,
// whose top bit flips when all blocks have arrived.
struct WorkspaceClear {
#if CLEARED_WORDS
    static constexpr u32 TOP_BIT = 0x80000000;
    u32 on_arrival;

    static DEVICE u32* counter() {
        u32 high, low;
        asm("mov.u32 %0, %%envreg1;" : "=r"(high));
        asm("mov.u32 %0, %%envreg2;" : "=r"(low));
        return (u32*)(u64(high) << 32 | low) + 1;
    }

    DEVICE WorkspaceClear(u32* words) {
        if (blockIdx.x == 0) {
            for (int i = threadIdx.x; i < CLEARED_WORDS; i += THREADS) words[i] = 0;
            __syncthreads();
            if (threadIdx.x == 0) __threadfence();
        }
        if (threadIdx.x == 0) on_arrival = atomic_add(counter(), blockIdx.x == 0 ? TOP_BIT - (gridDim.x - 1) : 1);
    }

    // The zeros are there for the whole block after its next __syncthreads.
    DEVICE void wait() const {
        if (threadIdx.x != 0) return;
        u32 now;
        do asm volatile("ld.acquire.gpu.u32 %0, [%1];" : "=r"(now) : "l"(counter()) : "memory");
        while (((now ^ on_arrival) & TOP_BIT) == 0);
    }
#else
    DEVICE WorkspaceClear(u32*) {}
    DEVICE void wait() const {}
#endif
};
