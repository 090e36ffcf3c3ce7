// The pieces that every batch-norm kernel is made of: the two passes over a slab, and the reductions between.
#include "batchnorm/formulas.h"
#include "batchnorm/walk.h"

using Values = Vec<T, VECTOR>;
using Item = Vec<Values, STREAMS>;  // a vector of x, and the same one of dy

constexpr int TOTALS = SLAB * greater(SUMS, 1);

// What a block knows of its slab's features. It lives in shared memory.
struct Slab {
    Given given[SLAB];
    Affine affine[SLAB];
    float totals[TOTALS];
};

template <class Visit> DEVICE void for_features(Index slab, Visit visit) {
    for (int local = threadIdx.x; local < SLAB && slab * SLAB + local < FEATURES; local += THREADS)
        visit(local, slab * SLAB + local);
}

DEVICE void fetch_slab(Slab& state, const Operands& o, Index slab) {
    for_features(slab, [&](int local, Index feature) { state.given[local] = fetch(o, feature); });
    __syncthreads();
}

DEVICE void conclude_slab(Slab& state, const Operands& o, Index slab, int member) {
    for_features(slab, [&](int local, Index feature) {
        state.affine[local] = conclude(o, feature, state.given[local], state.totals + local * SUMS, member == 0);
    });
    __syncthreads();
}

DEVICE Item read(const Operands& o, Spot spot) {
    Item item;
    item[0] = load<VECTOR>(o.x + spot.offset);
    if (BACKWARD) item[STREAMS - 1] = load<VECTOR>(o.dy + spot.offset);
    return item;
}

// Visit the steps from FIRST on, in either order. The loads of UNROLLED steps are issued before any is used.
template <int FIRST, bool BACKWARDS, class Visit>
DEVICE void stream(const Operands& o, Index slab, int member, Visit visit) {
    _Pragma("unroll 1") for (int done = 0; done < STEPS - FIRST; done += UNROLLED) {
        Spot spots[UNROLLED];
        Item items[UNROLLED];
        UNROLL for (int i = 0; i < UNROLLED; i++) {
            spots[i] = locate(slab, member, BACKWARDS ? STEPS - 1 - done - i : FIRST + done + i);
            spots[i].live &= done + i < STEPS - FIRST;
            if (spots[i].live) items[i] = read(o, spots[i]);
        }
        UNROLL for (int i = 0; i < UNROLLED; i++) if (spots[i].live) visit(spots[i], items[i]);
    }
}

// totals[i] = Σ term(i, j) for j < TERMS, in a fixed order. As many lanes share each total as the block can spare.
template <int TERMS, class Term> DEVICE void add_up(float* totals, Term term) {
    constexpr int SPARE = lesser(lesser(THREADS / TOTALS, TERMS), WAVE);
    constexpr int GROUP = SPARE >= 32 ? 32 : SPARE >= 16 ? 16 : SPARE >= 8 ? 8 : SPARE >= 4 ? 4 : SPARE >= 2 ? 2 : 1;
    for (int first = 0; first < TOTALS; first += THREADS / GROUP) {
        int i = first + threadIdx.x / GROUP;
        float sum = 0;
        if (i < TOTALS) _Pragma("unroll 16") for (int j = threadIdx.x % GROUP; j < TERMS; j += GROUP) sum += term(i, j);
        UNROLL for (int mask = GROUP / 2; mask; mask /= 2) sum += shuffle_xor(sum, mask);
        if (i < TOTALS && threadIdx.x % GROUP == 0) totals[i] = sum;
    }
    __syncthreads();
}

#if !INFERENCE
// The first pass, for one thread.
struct Summer {
    float centers[LANES], sums[LANES][SUMS] = {};

    DEVICE Summer(const Slab& state) {
        UNROLL for (int lane = 0; lane < LANES; lane++) centers[lane] = state.given[feature_of(lane)].center;
    }

    DEVICE void add(Spot spot, const Item& item) {
        UNROLL for (int e = 0; e < VECTOR; e++)
            if (spot.has(e)) accumulate(sums[e % LANES], float(item[0][e]) - centers[e % LANES], item[STREAMS - 1][e]);
    }

    // Add up the block's sums into `totals`: by shuffles where a wave holds whole rows, then in shared memory.
    DEVICE void reduce(float* totals) {
        constexpr int SHARERS = WAVE % PERIOD == 0 ? WAVE : PERIOD, PARTS = THREADS / SHARERS;
        __shared__ float parts[SUMS][PARTS][PERIOD * LANES + 1];
        int part = threadIdx.x / SHARERS, place = threadIdx.x % SHARERS;
        UNROLL for (int s = 0; s < SUMS; s++)
            UNROLL for (int lane = 0; lane < LANES; lane++) {
                float sum = sums[lane][s];
                if constexpr (WAVE % PERIOD == 0) sum = wave_sum<PERIOD>(sum);
                if (part < PARTS && place < PERIOD) parts[s][part][place * LANES + lane] = sum;
            }
        __syncthreads();
        add_up<PARTS * RUN>(totals, [&](int i, int j) { return parts[i % SUMS][j / RUN][i / SUMS * RUN + j % RUN]; });
    }
};

// A team's members exchange their totals through the workspace, which is [SLABS][TEAM][TOTALS].
DEVICE void share_totals(const Slab& state, float* shares, Index slab, int member) {
    for (int i = threadIdx.x; i < TOTALS; i += THREADS) shares[(i64(slab) * TEAM + member) * TOTALS + i] = state.totals[i];
}
DEVICE void collect_totals(Slab& state, const float* shares, Index slab) {
    add_up<TEAM>(state.totals, [&](int i, int member) { return shares[(i64(slab) * TEAM + member) * TOTALS + i]; });
}
#endif

// The second pass, for one thread.
struct Writer {
    Affine forms[LANES];

    DEVICE Writer(const Slab& state) {
        UNROLL for (int lane = 0; lane < LANES; lane++) forms[lane] = state.affine[feature_of(lane)];
    }

    DEVICE void write(const Operands& o, Spot spot, const Item& item) const {
        Vec<float, VECTOR> wide;
        UNROLL for (int e = 0; e < VECTOR; e++) {
            wide[e] = forms[e % LANES].per_x * float(item[0][e]) + forms[e % LANES].constant;
            if (BACKWARD) wide[e] += forms[e % LANES].per_dy * float(item[STREAMS - 1][e]);
        }
        Values values = narrow<T>(wide);
        if (spot.first == 0 && spot.end == VECTOR) store_streaming((Values*)(o.out + spot.offset), values);
        else UNROLL for (int e = 0; e < VECTOR; e++) if (spot.has(e)) o.out[spot.offset + e] = values[e];
    }
};
