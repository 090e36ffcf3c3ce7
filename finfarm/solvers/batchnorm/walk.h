// How threads divide the tensor, which is [ROWS][FEATURES][PLANE] in every layout.
//
// The features are cut into slabs of SLAB. A team of TEAM blocks shares a slab, and each thread visits STEPS
// vectors of it. The members' shares interleave, so that a team sweeps through memory together.

constexpr Index SLABS = ceil_div(FEATURES, SLAB);

// This thread's number. Round a loop over slabs, AMD's compiler would hold all that follows from it, and spill.
DEVICE u32 thread() {
    u32 number = threadIdx.x;
#if defined(__AMDGCN__) && defined(TEAMS)
    asm volatile("" : "+v"(number));
    __builtin_assume(number < THREADS);
#endif
    return number;
}

struct Spot {
    Index offset;
    bool live;
    int first, end;  // the elements of the vector that belong to this slab
    DEVICE bool has(int element) const { return element >= first && element < end; }
};

#if COLUMNS
// A slab is COLUMNS vectors wide. A thread stays in one column and goes down the rows, so each element of its
// vectors always has the same feature. For channels-last, per-activation, and small planes.
constexpr int LANES = VECTOR;   // the sets of sums that a thread keeps
constexpr int PERIOD = COLUMNS; // threads this far apart keep sums for the same features
constexpr int RUN = PLANE;      // neighbouring sets that belong to one feature
constexpr int ROWS_AT_ONCE = THREADS / COLUMNS;
constexpr int STEPS = ceil_div(ROWS, ROWS_AT_ONCE * TEAM);

DEVICE Spot locate(Index slab, int member, int step) {
    constexpr Index WIDTH = Index(FEATURES) * PLANE;
    Index row = (Index(step) * TEAM + member) * ROWS_AT_ONCE + thread() / COLUMNS;
    Index column = (slab * COLUMNS + thread() % COLUMNS) * VECTOR;
    return {row * WIDTH + column, thread() < ROWS_AT_ONCE * COLUMNS && row < ROWS && column < WIDTH, 0, VECTOR};
}
#else
// A slab is one feature, and its planes are walked end to end. Where a plane is not a whole number of aligned
// vectors, the ones that straddle its ends are loaded whole and masked.
constexpr int LANES = 1, PERIOD = 1, RUN = 1;
constexpr bool RAGGED = PLANE % VECTOR != 0;
constexpr Index PER_PLANE = RAGGED ? (PLANE + 2 * VECTOR - 2) / VECTOR : PLANE / VECTOR;
constexpr int STEPS = ceil_div(i64(ROWS) * PER_PLANE, THREADS * TEAM);

DEVICE Spot locate(Index slab, int member, int step) {
    Index vector = (Index(step) * TEAM + member) * THREADS + thread(), row = vector / PER_PLANE;
    Index start = (row * FEATURES + slab) * PLANE, along = vector % PER_PLANE * VECTOR;
    bool inside = vector < Index(ROWS) * PER_PLANE;
    if (!RAGGED) return {start + along, inside, 0, VECTOR};
    int early = start % VECTOR, end = lesser<i64>(i64(PLANE) + early - i64(along), VECTOR);
    return {start - early + along, inside && end > 0, along ? 0 : early, end};
}
#endif

// Within the slab, the feature of one of this thread's sets of sums.
DEVICE int feature_of(int lane) { return (thread() % PERIOD * LANES + lane) / RUN; }
