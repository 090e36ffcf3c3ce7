// The pieces that every batch-norm kernel is made of: the two passes over a slab, and the reductions between.
#include "batchnorm/formulas.h"
#include "batchnorm/walk.h"

using Values = Vec<T, VECTOR>;
using Item = Vec<Values, STREAMS>;  // a vector of x, and the same one of dy

constexpr int TOTALS = SLAB * greater(SUMS, 1);

// What a block knows of its slab's features. It lives in shared memory.
struct Slab {
    float centers[SLAB], totals[TOTALS];
    Affine affine[SLAB];
};

// Thread i of a block looks after feature i of its slab, if there is one.
struct Keeper {
    Index feature;
    bool active;
    Given given;

    DEVICE Keeper(const Operands& o, Index slab) : feature(slab * SLAB + thread()) {
        active = thread() < SLAB && feature < FEATURES;
        if (active) given = fetch(o, feature);
    }

    DEVICE void post_center(Slab& state) const {
        if (active) state.centers[thread()] = given.center();
        __syncthreads();
    }

    DEVICE void post_affine(Slab& state, const Operands& o, int member) const {
        if (active) state.affine[thread()] = conclude(o, feature, given, state.totals + thread() * SUMS, member == 0);
        __syncthreads();
    }
};

DEVICE Item read(const Operands& o, Spot spot) {
    Item item;
    item[0] = load<VECTOR>(o.x + spot.offset);
    if (BACKWARD) item[STREAMS - 1] = load<VECTOR>(o.dy + spot.offset);
    return item;
}

// Visit `count` steps from `first` on, or down from it. BATCH of them are fetched before any is used.
template <int BATCH, int DIRECTION = 1, class Fetch, class Visit>
DEVICE void in_batches(Index slab, int member, int first, int count, Fetch get, Visit visit) {
    _Pragma("unroll 1") for (int done = 0; done < count; done += BATCH) {
        Spot spots[BATCH];
        Item items[BATCH];
#ifdef __AMDGCN__  // an item that may stay unset would keep its registers all round the enclosing loops
        UNROLL for (Item& item : items) item = {};
#endif
        UNROLL for (int i = 0; i < BATCH; i++) {
            spots[i] = locate(slab, member, first + DIRECTION * (done + i));
            spots[i].live &= done + i < count;
            if (spots[i].live) items[i] = get(spots[i], first + DIRECTION * (done + i));
        }
        UNROLL for (int i = 0; i < BATCH; i++) if (spots[i].live) visit(spots[i], items[i]);
    }
}

// Visit the steps from `first` on, from memory: forwards, or with a DIRECTION of -1 backwards.
template <int DIRECTION, class Visit> DEVICE void stream(const Operands& o, Index slab, int member, int first, Visit& visit) {
    in_batches<UNROLLED, DIRECTION>(
        slab, member, DIRECTION > 0 ? first : STEPS - 1, STEPS - first, [&](Spot spot, int) { return read(o, spot); },
        [&](Spot spot, const Item& item) { visit(spot, item); });
}

// totals[i] = Σ term(i, j) for j < TERMS, in a fixed order. As many lanes share each total as the block can spare.
template <int TERMS, class Term> DEVICE void add_up(float* totals, Term term) {
    constexpr int SPARE = lesser(lesser(THREADS / TOTALS, TERMS), WAVE);
    constexpr int GROUP = SPARE >= 32 ? 32 : SPARE >= 16 ? 16 : SPARE >= 8 ? 8 : SPARE >= 4 ? 4 : SPARE >= 2 ? 2 : 1;
    for (int first = 0; first < TOTALS; first += THREADS / GROUP) {
        int i = first + thread() / GROUP;
        float sum = 0;
        if (i < TOTALS) _Pragma("unroll 16") for (int j = thread() % GROUP; j < TERMS; j += GROUP) sum += term(i, j);
        UNROLL for (int mask = GROUP / 2; mask; mask /= 2) sum += shuffle_xor(sum, mask);
        if (i < TOTALS && thread() % GROUP == 0) totals[i] = sum;
    }
    __syncthreads();
}

#if !INFERENCE
// The first pass, for one thread.
struct Summer {
    float centers[LANES], sums[LANES][SUMS] = {};

    DEVICE Summer(const Slab& state) {
        UNROLL for (int lane = 0; lane < LANES; lane++) centers[lane] = state.centers[feature_of(lane)];
    }

    DEVICE void operator()(Spot spot, const Item& item) {
        UNROLL for (int e = 0; e < VECTOR; e++)
            if (spot.has(e)) accumulate(sums[e % LANES], float(item[0][e]) - centers[e % LANES], item[STREAMS - 1][e]);
    }

    // Add up the block's sums into `totals`: by shuffles where a wave holds whole rows, then in shared memory.
    // A vector that is shorter than a plane has two features at most, so a thread first folds its sums into two.
    DEVICE void reduce(float* totals) {
        constexpr int SHARERS = WAVE % PERIOD == 0 ? WAVE : PERIOD, PARTS = THREADS / SHARERS;
        constexpr bool FOLDED = RUN > LANES && LANES > 2;
        constexpr int SETS = FOLDED ? 2 : LANES, SPAN = FOLDED ? RUN / LANES + 2 : RUN;
        __shared__ float parts[SUMS][PARTS][PERIOD * SETS + 1];
        int part = thread() / SHARERS, place = thread() % SHARERS;
        UNROLL for (int s = 0; s < SUMS; s++)
            UNROLL for (int set = 0; set < SETS; set++) {
                float sum = FOLDED ? 0 : sums[set][s];
                if (FOLDED) UNROLL for (int lane = 0; lane < LANES; lane++)
                    if (feature_of(lane) - feature_of(0) == set) sum += sums[lane][s];
                if constexpr (WAVE % PERIOD == 0) sum = wave_sum<PERIOD>(sum);
                if (part < PARTS && place < PERIOD) parts[s][part][place * SETS + set] = sum;
            }
        __syncthreads();
        add_up<PARTS * SPAN>(totals, [&](u32 i, u32 j) {
            const float* row = parts[i % SUMS][j / SPAN];
            u32 start = i / SUMS * RUN, column = start / LANES + j % SPAN;
            if (!FOLDED) return row[start + j % SPAN];
            return column * LANES < start + RUN ? row[2 * column + (column * LANES < start)] : 0;
        });
    }
};

// A team's members exchange their totals through the workspace, which is [SLABS][TEAM][TOTALS]. For a large team
// it is quicker to add them up there, in no fixed order; with ATOMIC it is [SLABS][TOTALS], and starts as zeros.
constexpr int SHARES = ATOMIC ? 1 : TEAM;

DEVICE void share_totals(const Slab& state, float* shares, Index slab, int member) {
    shares += (i64(slab) * SHARES + member % SHARES) * TOTALS;
    for (int i = thread(); i < TOTALS; i += THREADS)
        if (ATOMIC) atomic_add(shares + i, state.totals[i]);
        else shares[i] = state.totals[i];
}
DEVICE void collect_totals(Slab& state, const float* shares, Index slab) {
    add_up<SHARES>(state.totals, [&](int i, int member) { return shares[(i64(slab) * SHARES + member) * TOTALS + i]; });
}
#endif

// The second pass, for one thread.
struct Writer {
    T* out;
    Affine forms[LANES];

    DEVICE Writer(const Slab& state, T* out) : out(out) {
        UNROLL for (int lane = 0; lane < LANES; lane++) forms[lane] = state.affine[feature_of(lane)];
    }

    DEVICE void operator()(Spot spot, const Item& item) const {
        Vec<float, VECTOR> wide;
        UNROLL for (int e = 0; e < VECTOR; e++) {
            wide[e] = forms[e % LANES].per_x * float(item[0][e]) + forms[e % LANES].constant;
            if (BACKWARD) wide[e] += forms[e % LANES].per_dy * float(item[STREAMS - 1][e]);
        }
        Values values = narrow<T>(wide);
        if (spot.first == 0 && spot.end == VECTOR) store_streaming((Values*)(out + spot.offset), values);
        else UNROLL for (int e = 0; e < VECTOR; e++) if (spot.has(e)) out[spot.offset + e] = values[e];
    }
};
