// How the SPLITS blocks of a cluster pass each other their sums. Row r of the tile goes to block r % SPLITS.
//
// Every thread makes an Exchange, sends its vectors, calls `wait`, and may then read what the block has received.

struct Inbox {
    Sums sums[SPLITS][SHARE_ROWS * ROW_VECTORS];  // by sender
    u64 barrier;
};

#ifdef __CUDA_ARCH__
// A store to another block's shared memory also counts its bytes at that block's barrier. That is one trip across the
// cluster, where a fence, a cluster barrier and a load would be three.
struct Exchange {
    const Inbox& inbox;
    u32 their_sums, their_barrier;

    static DEVICE u32 address(const void* pointer) { return __cvta_generic_to_shared(pointer); }
    static DEVICE u32 address_in(u32 block, const void* pointer) {
        u32 mapped;
        asm volatile("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(mapped) : "r"(address(pointer)), "r"(block));
        return mapped;
    }

    // This thread sends to `receiver`, from the vector `first` of that one's share on.
    DEVICE Exchange(Inbox& inbox, Inbox*, u32 receiver, u32 first) : inbox(inbox) {
        const u32 split = blockIdx.x % SPLITS, rows = (TILE_PIXELS + SPLITS - 1 - split) / SPLITS;
        their_sums = address_in(receiver, &inbox.sums[split][first]), their_barrier = address_in(receiver, &inbox.barrier);
        if (threadIdx.x == 0)
            asm volatile("mbarrier.init.shared.b64 [%0], 1;\n"
                         "mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;\n"
                         "fence.mbarrier_init.release.cluster;" ::"r"(address(&inbox.barrier)), "r"(SPLITS * rows * COLUMNS * 4) : "memory");
        asm volatile("barrier.cluster.arrive.relaxed;\nbarrier.cluster.wait;" ::: "memory");
    }
    DEVICE void send(u32 vector, const Sums& sums) const {
        asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%2, %3, %4, %5}, [%1];"
                     ::"r"(their_sums + 16 * vector), "r"(their_barrier), "f"(sums[0]), "f"(sums[1]), "f"(sums[2]), "f"(sums[3]) : "memory");
    }
    DEVICE void wait() const {
        asm volatile("{ .reg .pred done; again: mbarrier.try_wait.parity.shared.b64 done, [%0], 0; @!done bra again; }"
                     ::"r"(address(&inbox.barrier)) : "memory");
    }
};
#else
// The CPU's imitation of a cluster shares no memory, so the inboxes lie in the workspace.
struct Exchange {
    const Inbox& inbox;
    Sums* their_sums;

    DEVICE Exchange(Inbox&, Inbox* workspace, u32 receiver, u32 first)
        : inbox(workspace[blockIdx.x]), their_sums(&workspace[blockIdx.x / SPLITS * SPLITS + receiver].sums[blockIdx.x % SPLITS][first]) {}
    DEVICE void send(u32 vector, const Sums& sums) const { their_sums[vector] = sums; }
    DEVICE void wait() const { cluster_sync(); }
};
#endif
