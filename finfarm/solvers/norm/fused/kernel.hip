// Both passes in one kernel, so that data can stay on chip between them and is read from memory only once.
//
// A thread keeps its first KEPT vectors of x and dy in shared memory, and reads the rest twice. A slab that is too
// large for one block belongs to a team: a cluster, or blocks of a cooperative launch. Each of the TEAMS takes
// one slab after another, and as soon as kept vectors are written out, the next slab's are fetched into their slots.
#include "norm/passes.h"
#include "norm/fused/team.h"

static_assert(TILES == 1);
using OwnPart = Part<>;

// Each thread has slots of its own, so they need no barrier.
enum Slot { X, DY };
DEVICE Values* slot(int step, Slot tensor) {
    return (Values*)dynamic_shared() + (step * (BACKWARD ? 2 : 1) + tensor) * THREADS + thread();
}

// Asynchronous copies come in four stages, so that one can be summed while the next is still in flight.
#if HAS_ASYNC_COPY
constexpr int STAGES = 4;
#else
constexpr int STAGES = 1;
#endif
struct Stage {
    int first, count;  // of steps

    DEVICE Stage(Sizes sizes, int number) {
        const int length = (KEPT + STAGES - 1) / STAGES;
        first = number * length, count = lesser(KEPT - first, length);
    }
};
#define FOR_STAGES(stage) _Pragma("unroll 1") for (int stage = 0; stage < STAGES; stage++)

// What is kept is not read again, so it should leave the cache before the data that is.
DEVICE void keep(Values* to, const T* from) {
#if defined(__CUDA_ARCH__) && HAS_ASYNC_COPY
    if constexpr (sizeof(Values) == 16) {
        u64 policy;
        asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
        asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2;"
                     ::"r"(u32(__cvta_generic_to_shared(to))), "l"(from), "l"(policy) : "memory");
        return;
    }
#endif
    copy_async(to, (const Values*)from);
}

DEVICE void fetch_stage(const Operands& o, const OwnPart& part, int number) {
    const Stage stage(o.sizes, number);
#if HAS_ASYNC_COPY
    _Pragma("unroll 2") for (int step = stage.first; step < stage.first + stage.count; step++)
        if (Position at = part.at(step); at.live) {
            keep(slot(step, X), o.x + at.offset);
            if (BACKWARD) keep(slot(step, DY), o.dy + at.offset);
        }
#else  // the copies go through registers, several at a time
    in_batches<BACKWARD ? 2 : 4, 1>(
        part, stage.first, stage.count,
        [&](Position at, int) { return Item{read(o.x, at), BACKWARD ? read(o.dy, at) : Values{}}; },
        [&](Position, const Item& item, int step) {
            store(slot(step, X)->at, item.x);
            if (BACKWARD) store(slot(step, DY)->at, item.dy);
        });
#endif
    copy_commit();
}

// The residual is never kept, since most problems read it in only one pass.
template <Pass PASS, class Visit>
DEVICE void visit_stage(const Operands& o, const OwnPart& part, int number, Visit visit) {
    const Stage stage(o.sizes, number);
    in_batches<READS_RESIDUAL<PASS> ? 4 : 2, 1>(
        part, stage.first, stage.count,
        [&](Position at, int) { return READS_RESIDUAL<PASS> ? Item{{}, {}, read(o.residual, at)} : Item{}; },
        [&](Position at, Item& item, int step) {
            item.x = load<VECTOR>(slot(step, X)->at);
            if (BACKWARD) item.dy = load<VECTOR>(slot(step, DY)->at);
            visit(at, item, step);
        });
}

KERNEL BOUNDS(THREADS, PER_CU) NAME(OPERANDS, u32* counters, float* partials, float* terms SIZE_PARAMETERS) {
    __shared__ TileState state;
    const Sizes sizes{SIZE_ARGUMENTS};
    const Operands o = GATHER_OPERANDS;
    const int member = blockIdx.x % TEAM;
    const Index last_start = CLUSTERED ? 0 : SLABS - TEAMS;

    await_earlier();
    OwnChannel own(o, OwnPart(sizes, blockIdx.x / TEAM, member));
    FOR_STAGES(stage) fetch_stage(o, OwnPart(sizes, blockIdx.x / TEAM, member), stage);
    for (Index slab = blockIdx.x / TEAM;; slab += TEAMS) {
        const OwnPart part(sizes, slab, member), next(sizes, slab + TEAMS, member);
        own.prepare_first_pass(state);
        FirstPass first(o, state);
        stream<FIRST>(o, part, KEPT, first);
        FOR_STAGES(stage) {
            if (stage == 0) copy_wait<STAGES - 1>();
            if (stage == 1) copy_wait<2>();
            if (stage == 2) copy_wait<1>();
            if (stage == 3) copy_wait<0>();
            visit_stage<FIRST>(o, part, stage, [&](Position at, Item& item, int step) {
                first.add<false>(at, item);
                if (EARLY_DZ) store(slot(step, DY)->at, item.dy);
            });
        }
        first.reduce(state, part, own, terms);
        if (TEAM > 1) exchange_totals(sizes, state, partials, counters, slab, member);
        own.prepare_second_pass(state, o, member == 0);

        const bool more = slab < last_start;
        if (more) own = OwnChannel(o, next);
        SecondPass second(o, state);
        if (more && BACKWARD && ACTIVATED) __syncthreads();  // the next first pass sets coefficients too
        stream<SECOND>(o, part, KEPT, second);
        FOR_STAGES(stage) {
            visit_stage<SECOND>(o, part, stage, [&](Position at, const Item& item, int) { second(at, item); });
            if (more) fetch_stage(o, next, stage);
        }
        if (!more) return leave_team();
    }
}
