// How threads divide the tensor.
//
// An image's channels are cut into slabs of whole groups, and a team of blocks shares a slab. A block covers TILE
// channels: the whole slab, unless a group is wider than that. A thread always visits the same channels.
// There are SLABS in all. TEAM blocks share a tile, and each of their threads visits STEPS vectors.

constexpr Index SLAB = greater<Index>(TILE, GROUP), SLABS_PER_IMAGE = ceil_div(CHANNELS, SLAB);
constexpr int TILES = ceil_div(SLAB, TILE);  // across a slab

// threadIdx.x. In a loop over slabs, this stops LLVM hoisting index arithmetic, which spills on AMD.
DEVICE u32 thread() {
    u32 number = threadIdx.x;
#if defined(__AMDGCN__) && defined(TEAMS)
    asm volatile("" : "+v"(number));
#endif
    __builtin_assume(number < THREADS);
    return number;
}

DEVICE constexpr int power_of_two_within(i64 limit) { return limit < 2 ? 1 : 2 * power_of_two_within(limit / 2); }

// Where one vector lies.
struct Position {
    Index offset;
    bool live;
    int first, end;  // the elements of the vector that belong to this thread's channels
    DEVICE bool has(int element) const { return element >= first && element < end; }
};

#if COLUMNS
// A tile is COLUMNS vectors wide. A thread stays in one column and goes down the rows, so each element of its
// vectors always has the same channel. For channels-last, per-activation, and batch norm's small planes.
constexpr int SETS = VECTOR;  // of sums and coefficients, in each thread
constexpr int ROWS_AT_ONCE = THREADS / COLUMNS;

DEVICE int channel_of(int set) { return (thread() % COLUMNS * VECTOR + set) / PLANE; }

DEVICE Position position(Sizes sizes, Index image, Index first_channel, u32 channels, Index step) {
    Index row = step * ROWS_AT_ONCE + thread() / COLUMNS;
    u32 column = thread() % COLUMNS * VECTOR;
    bool live = thread() < ROWS_AT_ONCE * COLUMNS && row < ROWS && column < channels * PLANE;
    return {((image * ROWS + row) * CHANNELS + first_channel) * PLANE + column, live, 0, VECTOR};
}
#else
// PER_CHANNEL neighbouring threads walk one channel's planes end to end, PER_PLANE vectors in each. Where a plane may
// be RAGGED, not a whole number of aligned vectors, the ones that straddle its ends are loaded whole and masked.
constexpr int SETS = 1;
constexpr int PER_CHANNEL = power_of_two_within(THREADS / TILE);

DEVICE u32 own_channel() { return PER_CHANNEL == THREADS ? 0 : thread() / PER_CHANNEL; }
DEVICE int channel_of(int) { return lesser<u32>(own_channel(), TILE - 1); }

DEVICE Position position(Sizes sizes, Index image, Index first_channel, u32 channels, Index step) {
    Index vector = step * PER_CHANNEL + (PER_CHANNEL == THREADS ? thread() : thread() % PER_CHANNEL);
    Index row = !GROUP_NORM && (DYNAMIC || ROWS > 1) ? vector / PER_PLANE : 0, along = (vector - row * PER_PLANE) * VECTOR;
    Index start = ((image * ROWS + row) * CHANNELS + first_channel + own_channel()) * PLANE;
    bool live = vector < Index(ROWS) * PER_PLANE && own_channel() < channels;
    if (!RAGGED) return {start + along, live, 0, VECTOR};
    int early = start % VECTOR;
    int end = DYNAMIC ? lesser<int>(Index(PLANE) + early - along, VECTOR) : lesser<i64>(i64(PLANE) + early - i64(along), VECTOR);
    return {start - early + along, live && end > 0, along ? 0 : early, end};
}
#endif

// One block's part of a slab. A team's steps alternate, so that it sweeps through memory together. Blocks that run
// one after another take so many CONSECUTIVE steps, to the same effect.
template <int CONSECUTIVE = 0> struct Part {
    EMPTY_IF_STATIC Sizes sizes;
    Index image, first_channel, turn;
    u32 channels;  // TILE, or fewer at the end of a group or an image

    DEVICE Part(Sizes sizes, Index slab, Index member)
        : sizes(sizes), image(IMAGES > 1 ? slab / SLABS_PER_IMAGE : 0), turn(member / TILES) {
        Index start = (slab - image * SLABS_PER_IMAGE) * SLAB, within = member % TILES * TILE;
        first_channel = start + within;
        constexpr bool EVEN = CHANNELS % SLAB == 0 && SLAB % TILE == 0;
        channels = EVEN ? TILE : lesser<Index>(TILE, lesser<Index>(SLAB, CHANNELS - start) - within);
    }

    DEVICE Position at(int step) const {
        return position(sizes, image, first_channel, channels, CONSECUTIVE ? turn * CONSECUTIVE + step : Index(step) * TEAM + turn);
    }
};
