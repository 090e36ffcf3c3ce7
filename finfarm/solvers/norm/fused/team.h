// How the blocks of a team add up their totals. `partials` lies in the workspace.
//
// exchange_totals turns a block's state.totals into its team's, and every thread calls leave_team before it returns.

#if CLUSTERED && defined(__CUDA_ARCH__)
// Unlike cluster_sync, the second fence does not wait for writes to global memory. NVRTC has it from 12.8 on.
#if __CUDACC_VER_MAJOR__ == 12 && __CUDACC_VER_MINOR__ < 8
#define RELEASE_SHARED "fence.acq_rel.cluster;\n"
#else
#define RELEASE_SHARED "fence.release.sync_restrict::shared::cta.cluster;\n"
#endif

// The blocks of a cluster read each other's shared memory, so none may exit before all have done so.
DEVICE void exchange_totals(Sizes, TileState& state, float*, u32*, Index, int) {
    __shared__ float own[TOTALS];
    for_each<TOTALS>([&](int i) { own[i] = state.totals[i]; });
    asm volatile(RELEASE_SHARED "barrier.cluster.arrive.relaxed;\nbarrier.cluster.wait;" ::: "memory");
    add_up<TOTALS, TEAM>(state.totals, [&](int i, int member) {
        const float* theirs;
        asm("mapa.u64 %0, %1, %2;" : "=l"(theirs) : "l"(own + i), "r"(member));
        return *theirs;
    });
    asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
}
DEVICE void leave_team() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

#elif CLUSTERED
// The CPU's imitation of a cluster shares no memory. `partials` is [SLABS][TEAM][TOTALS].
DEVICE void exchange_totals(Sizes sizes, TileState& state, float* partials, u32*, Index slab, int member) {
    partials += i64(slab) * TEAM * TOTALS;
    for_each<TOTALS>([&](int i) { partials[member * TOTALS + i] = state.totals[i]; });
    cluster_sync();
    add_up<TOTALS, TEAM>(state.totals, [&](int i, int other) { return partials[other * TOTALS + i]; });
}
DEVICE void leave_team() {}

#elif ATOMIC
// A large team adds its totals up in place, in no fixed order, and then waits at a counter.
// `partials` is [SLABS][TOTALS]. It and the counters start as zeros.
DEVICE void exchange_totals(Sizes sizes, TileState& state, float* partials, u32* counters, Index slab, int) {
    partials += i64(slab) * TOTALS;
    for_each<TOTALS>([&](int i) { atomic_add(partials + i, state.totals[i]); });
    __syncthreads();
    if (thread() == 0) {
        __threadfence();
        atomic_add(counters + slab, 1u);
        wait_for(counters + slab, TEAM);
    }
    __syncthreads();
    for_each<TOTALS>([&](int i) { state.totals[i] = partials[i]; });
    __syncthreads();
}
DEVICE void leave_team() {}

#else
// Relaxed, device-wide accesses.
#ifdef __CUDA_ARCH__
DEVICE void post(u32* to, u32 word) { asm volatile("st.relaxed.gpu.global.u32 [%0], %1;" ::"l"(to), "r"(word)); }
DEVICE u32 peek(const u32* from) {
    u32 word;
    asm volatile("ld.relaxed.gpu.global.u32 %0, [%1];" : "=r"(word) : "l"(from));
    return word;
}
#else
DEVICE void post(u32* to, u32 word) { __atomic_store_n(to, word, __ATOMIC_RELAXED); }
DEVICE u32 peek(const u32* from) { return __atomic_load_n(from, __ATOMIC_RELAXED); }
#endif

// `partials` is [SLABS][TEAM][TOTALS], and starts as zeros. A total of 0 is written as -0, so each word shows by
// itself that it has arrived. That saves the two round trips to memory of a fence and a counter.
DEVICE void exchange_totals(Sizes sizes, TileState& state, float* partials, u32*, Index slab, int member) {
    constexpr u32 NEGATIVE_ZERO = 0x80000000;
    u32* words = (u32*)partials + i64(slab) * TEAM * TOTALS;
    for_each<TOTALS>([&](int i) {
        post(words + member * TOTALS + i, state.totals[i] == 0 ? NEGATIVE_ZERO : bit_cast<u32>(state.totals[i]));
    });
    __syncthreads();
    add_up_parts<TOTALS, MOST_MEMBERS>(state.totals, [&](int i, int first, int step) {
        for (;;) {
            float sum = 0;
            u32 least = 1;
            _Pragma("unroll UNROLLED_BATCHES") for (int j = 0; j < TEAM; j += TERM_BATCH * step) {
                u32 batch[TERM_BATCH];
                UNROLL for (int k = 0; k < TERM_BATCH; k++) {
                    const int other = first + j + k * step;
                    batch[k] = other < TEAM ? peek(words + other * TOTALS + i) : NEGATIVE_ZERO;
                }
                UNROLL for (u32 word : batch) sum += bit_cast<float>(word), least = lesser(least, word);
            }
            if (least) return sum;
#if ON_CPU
            fiber_yield();
#endif
        }
    });
}
DEVICE void leave_team() {}
#endif
