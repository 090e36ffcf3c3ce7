// Runs a grid on the CPU. kernels/prelude/cpu.h is the kernels' side of it.
//
// A worker is an OS thread that runs one block at a time, and a block's threads are fibers. A wave runs as far
// ahead as it can before the next one starts, so a missing barrier gives a wrong result, and always the same one.
// Waves and blocks start in ascending order, or in descending order if the launch is `reversed`.

using u32 = unsigned;
using u64 = unsigned long;

extern "C" {
int pthread_create(u64*, const void*, void* (*)(void*), void*), pthread_join(u64, void**);
int dprintf(int, const char*, ...), usleep(u32);
void *calloc(u64, u64), *realloc(void*, u64), *aligned_alloc(u64, u64), free(void*), abort();
void *mmap(void*, u64, int, int, int, long), *__tls_get_addr(const u64*);
}

#define VISIBLE __attribute__((visibility("default")))
#define EXPORT extern "C" VISIBLE
#define PER_WORKER __thread __attribute__((tls_model("initial-exec")))

constexpr u32 MAX_THREADS = 1024, MAX_WORKERS = 4096, MAX_SHARED = 256 << 10, GATHER_BYTES = 256;
constexpr u64 STACK_BYTES = (256 << 10) + 320;  // the odd part spreads the stacks over the cache's sets
constexpr int POISON = 0xff;                    // NaN in every floating-point type
constexpr u32 SHARED_GUARD = 4096;              // bytes of poison behind shared memory, as in device.py

struct Index { u32 x, y, z; };

// One launch. device.py fills in a structure with the same fields.
struct Grid {
    void (*kernel)();
    u64 module;  // the id of the kernel's thread-local block, which is its static shared memory
    Index size, block;
    u32 threads, wave, cluster, workers, static_bytes, dynamic_bytes, reversed, word_count;
    u64 words[64];
    float floats[8];
};

struct Barrier { u32 arrived, round; };
struct Copy { void* to; u32 bytes, group; char data[16]; };

struct Thread {
    void* context;           // null unless the thread has begun and not ended
    const Barrier* awaited;  // with `round`, what it waits for; null after a yield
    u32 round, cluster_rounds, groups, copy_count, copy_room;
    Copy* copies;
    Barrier vote;  // it waits here in finfarm_vote
    u32 voters;    // how many lanes it expects there; 0 unless it waits
    u64 ballot;
};

// The outcome of one of CUDA's shuffles or votes. kernels/library/warp.h has the same structure.
struct Votes { u64 active, values[64]; };

struct Worker {
    u64 handle;
    u32 number, begun, live, fibers, cluster_rounds;
    u64 block, events;  // an event is a barrier that opens or a thread that ends
    void* scheduler;
    char *stacks, *shared, *gathered;
    Barrier block_barrier, wave_barriers[MAX_THREADS / 32];
    Votes votes[MAX_THREADS / 32];
    Thread threads[MAX_THREADS];
};

static Grid grid;
static u32 start_order[MAX_THREADS];  // the threads' ranks
static Index thread_indices[MAX_THREADS];
static u32 busy_workers, *cluster_arrivals;
static PER_WORKER Worker* worker;
VISIBLE PER_WORKER Index finfarm_thread, finfarm_block;
VISIBLE PER_WORKER u32 finfarm_rank;
VISIBLE Index finfarm_block_size, finfarm_grid_size;

static void fail(const char* why) {
    dprintf(2, "%s (block %u, %u, %u)\n", why, finfarm_block.x, finfarm_block.y, finfarm_block.z);
    abort();
}
EXPORT void finfarm_fail(const char* why) { fail(why); }
EXPORT void __ubsan_handle_type_mismatch_minimal_abort() { fail("misaligned address"); }

// Push the registers that a call preserves, leave the stack pointer in *from, and pop those of `to`.
extern "C" void switch_stack(void** from, void* to);
#if __x86_64__
constexpr int FRAME_WORDS = 8, RETURN_WORD = 6;
asm(R"(.text
switch_stack:
    push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
    mov %rsp, (%rdi); mov %rsi, %rsp
    pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
    ret)");
#else
constexpr int FRAME_WORDS = 20, RETURN_WORD = 11;
asm(R"(.text
.p2align 2
switch_stack:
    sub sp, sp, 160
    stp x19, x20, [sp]; stp x21, x22, [sp, 16]; stp x23, x24, [sp, 32]; stp x25, x26, [sp, 48]
    stp x27, x28, [sp, 64]; stp x29, x30, [sp, 80]
    stp d8, d9, [sp, 96]; stp d10, d11, [sp, 112]; stp d12, d13, [sp, 128]; stp d14, d15, [sp, 144]
    mov x2, sp; str x2, [x0]; mov sp, x1
    ldp x19, x20, [sp]; ldp x21, x22, [sp, 16]; ldp x23, x24, [sp, 32]; ldp x25, x26, [sp, 48]
    ldp x27, x28, [sp, 64]; ldp x29, x30, [sp, 80]
    ldp d8, d9, [sp, 96]; ldp d10, d11, [sp, 112]; ldp d12, d13, [sp, 128]; ldp d14, d15, [sp, 144]
    add sp, sp, 160
    ret)");
#endif

// Both calling conventions place integers and floats independently of each other and ignore extra arguments,
// so one signature fits every kernel.
template <class... Words> static void call_with(Words... words) {
    const float* f = grid.floats;
    using Kernel = void (*)(float, float, float, float, float, float, float, float, Words...);
    ((Kernel)grid.kernel)(f[0], f[1], f[2], f[3], f[4], f[5], f[6], f[7], words...);
}
static void call_kernel() {
    const u64* w = grid.words;
#define FOUR(i) w[i], w[i + 1], w[i + 2], w[i + 3]
#define SIXTEEN(i) FOUR(i), FOUR(i + 4), FOUR(i + 8), FOUR(i + 12)
    if (grid.word_count <= 16) call_with(SIXTEEN(0));
    else call_with(SIXTEEN(0), SIXTEEN(16), SIXTEEN(32), SIXTEEN(48));
}

static Thread& this_thread() { return worker->threads[finfarm_rank]; }

static void select_thread(u32 rank) {
    finfarm_rank = rank;
    finfarm_thread = thread_indices[rank];
}

// The last wave of a block may lack some lanes.
static u32 lanes_in(u32 wave) {
    u32 rest = grid.threads - wave * grid.wave;
    return rest < grid.wave ? rest : grid.wave;
}

static void open(Barrier& barrier) {
    barrier = {0, barrier.round + 1};
    worker->events++;
}

static void suspend(const Barrier* awaited) {
    Thread& thread = this_thread();
    thread.awaited = awaited;
    if (awaited) thread.round = awaited->round;
    switch_stack(&thread.context, worker->scheduler);
}

static bool arrive(Barrier& barrier, u32 expected) {
    bool last = ++barrier.arrived == expected;
    last ? open(barrier) : suspend(&barrier);
    return last;
}

// A fiber takes on threads until one has to wait, so a kernel without barriers runs as a plain loop.
static void fiber() {
    Worker& w = *worker;
    while (w.begun < grid.threads) {
        select_thread(start_order[w.begun++]);
        Thread& thread = this_thread();
        thread.copy_count = thread.groups = thread.cluster_rounds = 0;
        call_kernel();
        thread.context = nullptr;
        w.events++;
        if (--w.live == w.block_barrier.arrived && w.live) open(w.block_barrier);
    }
    void* ended;
    switch_stack(&ended, w.scheduler);
}

// Give each thread of a wave a turn. Returns whether one of them polls, which time alone may satisfy.
static bool run_wave(u32 first, u32 lanes) {
    Worker& w = *worker;
    bool polling = false;
    for (u32 place = first; place < first + lanes; place++) {
        Thread& thread = w.threads[start_order[place]];
        if (place == w.begun) {
            void** frame = (void**)(w.stacks + ++w.fibers * STACK_BYTES) - FRAME_WORDS;
            frame[RETURN_WORD] = (void*)fiber;
            switch_stack(&w.scheduler, frame);
        } else if (thread.context && !(thread.awaited && thread.awaited->round == thread.round)) {
            select_thread(start_order[place]);
            switch_stack(&w.scheduler, thread.context);
        }
        polling |= thread.context && !thread.awaited;
    }
    return polling;
}

// CUDA's shuffles are among whichever lanes reach them, so one happens when its wave can get no further without it.
// The lanes with the narrowest mask go first, since those with a wider one may be waiting for them.
static void count_votes(u32 wave) {
    Thread* lanes = worker->threads + wave * grid.wave;
    u32 fewest = ~0u;
    for (u32 lane = 0; lane < grid.wave; lane++)
        if (lanes[lane].voters && lanes[lane].voters < fewest) fewest = lanes[lane].voters;
    if (fewest == ~0u) return;
    Votes& votes = worker->votes[wave];
    __builtin_memset(&votes, POISON, sizeof(votes));
    votes.active = 0;
    for (u32 lane = 0; lane < grid.wave; lane++) {
        if (lanes[lane].voters != fewest) continue;
        votes.active |= 1ul << lane;
        votes.values[lane] = lanes[lane].ballot;
        lanes[lane].voters = 0;
        open(lanes[lane].vote);
    }
}

static bool run_waves() {
    bool polling = false;
    for (u32 first = 0; first < grid.threads;) {
        u32 wave = start_order[first] / grid.wave;
        for (u64 before = ~0ul; before != worker->events;) {
            before = worker->events;
            polling |= run_wave(first, lanes_in(wave));
            if (before == worker->events) count_votes(wave);
        }
        first += lanes_in(wave);
    }
    return polling;
}

// Threads that poll may be waiting for another block. It is a deadlock once every worker has idled for long.
static void run_until_event() {
    constexpr int SPINS = 100, NAPS = 10000;
    u64 before = worker->events;
    int idle = 0;
    for (int naps = 0;; idle++) {
        bool polling = run_waves();
        if (worker->events != before) break;
        if (!polling && idle) fail("deadlock: some threads wait at a barrier or a shuffle that others never reach");
        if (idle == SPINS) __atomic_fetch_sub(&busy_workers, 1, __ATOMIC_RELAXED);
        if (idle < SPINS) continue;
        naps = __atomic_load_n(&busy_workers, __ATOMIC_RELAXED) ? 0 : naps + 1;
        if (naps == NAPS) fail("deadlock: every running block waits for another");
        usleep(100);
    }
    if (idle > SPINS) __atomic_fetch_add(&busy_workers, 1, __ATOMIC_RELAXED);
}

static void check_guard(const char* guard) {
    char bits = POISON;
    for (u32 i = 0; i < SHARED_GUARD; i++) bits &= guard[i];
    if (bits != char(POISON)) fail("it wrote past the end of its shared memory");
}

static void run_block(u64 block) {
    Worker& w = *worker;
    u64 row = block / grid.size.x, static_shared[] = {grid.module, 0};
    finfarm_block = {u32(block % grid.size.x), u32(row % grid.size.y), u32(row / grid.size.y)};
    w.block = block;
    w.begun = w.fibers = w.cluster_rounds = 0;
    w.live = grid.threads;
    char* statics = grid.static_bytes ? (char*)__tls_get_addr(static_shared) : nullptr;
    __builtin_memset(w.shared, POISON, grid.dynamic_bytes + SHARED_GUARD);
    if (statics) __builtin_memset(statics, POISON, grid.static_bytes + SHARED_GUARD);
    while (w.live) run_until_event();
    check_guard(w.shared + grid.dynamic_bytes);
    if (statics) check_guard(statics + grid.static_bytes);
}

static u64 block_count() { return u64(grid.size.x) * grid.size.y * grid.size.z; }

// Workers come in whole clusters, so the blocks of a cluster run at the same time.
static void* work(void* argument) {
    worker = (Worker*)argument;
    for (u64 block = worker->number; block < block_count(); block += grid.workers)
        run_block(grid.reversed ? block_count() - 1 - block : block);
    __atomic_fetch_sub(&busy_workers, 1, __ATOMIC_RELAXED);
    return nullptr;
}

static Worker* new_worker(u32 number) {
    constexpr int READ_WRITE = 3, PRIVATE_ANONYMOUS_UNRESERVED = 0x4022;
    Worker* w = (Worker*)calloc(1, sizeof(Worker));
    w->number = number;
    w->stacks = (char*)mmap(nullptr, MAX_THREADS * STACK_BYTES, READ_WRITE, PRIVATE_ANONYMOUS_UNRESERVED, -1, 0);
    if (w->stacks == (char*)-1) fail("no memory for the threads' stacks");
    w->shared = (char*)aligned_alloc(MAX_SHARED, MAX_SHARED);
    w->gathered = (char*)aligned_alloc(GATHER_BYTES, 2 * MAX_THREADS * GATHER_BYTES);
    return w;
}

static void order_threads() {
    u32 waves = (grid.threads + grid.wave - 1) / grid.wave, place = 0;
    for (u32 turn = 0; turn < waves; turn++) {
        u32 wave = grid.reversed ? waves - 1 - turn : turn;
        for (u32 lane = 0; lane < lanes_in(wave); lane++) start_order[place++] = wave * grid.wave + lane;
    }
    for (u32 rank = 0; rank < grid.threads; rank++)
        thread_indices[rank] = {rank % grid.block.x, rank / grid.block.x % grid.block.y, rank / grid.block.x / grid.block.y};
}

// Returns when the grid is done. One launch at a time.
EXPORT void finfarm_launch(const Grid* launch) {
    static Worker* workers[MAX_WORKERS];
    grid = *launch;
    finfarm_grid_size = grid.size;
    finfarm_block_size = grid.block;
    order_threads();
    busy_workers = grid.workers;
    cluster_arrivals = (u32*)calloc(block_count() / grid.cluster, sizeof(u32));
    if (grid.workers > MAX_WORKERS) fail("too many blocks for a cooperative launch");
    for (u32 i = 0; i < grid.workers; i++) {
        if (!workers[i]) workers[i] = new_worker(i);
        if (i && pthread_create(&workers[i]->handle, nullptr, work, workers[i])) fail("cannot start an OS thread");
    }
    work(workers[0]);
    for (u32 i = 1; i < grid.workers; i++) pthread_join(workers[i]->handle, nullptr);
    free(cluster_arrivals);
}

EXPORT char* finfarm_dynamic_shared() { return worker->shared; }
EXPORT void finfarm_yield() { suspend(nullptr); }
EXPORT void finfarm_block_sync() { arrive(worker->block_barrier, worker->live); }
EXPORT void finfarm_wave_sync() {
    u32 wave = finfarm_rank / grid.wave;
    arrive(worker->wave_barriers[wave], lanes_in(wave));
}

// The result lasts until this thread's next vote.
EXPORT const Votes* finfarm_vote(u64 value, u32 voters) {
    Thread& thread = this_thread();
    thread.ballot = value, thread.voters = voters;
    suspend(&thread.vote);
    return &worker->votes[finfarm_rank / grid.wave];
}

EXPORT void finfarm_cluster_sync() {
    u32* arrivals = &cluster_arrivals[worker->block / grid.cluster];
    u32 expected = ++this_thread().cluster_rounds * grid.cluster;
    finfarm_block_sync();
    if (worker->cluster_rounds * grid.cluster < expected) {  // the first thread through speaks for the block
        worker->cluster_rounds++;
        __atomic_fetch_add(arrivals, 1, __ATOMIC_RELEASE);
    }
    while (__atomic_load_n(arrivals, __ATOMIC_ACQUIRE) < expected) suspend(nullptr);
}

// Where the wave's lanes put their values before the next wave_sync. Two buffers take turns, because a lane may
// write its next value while others still read the last.
EXPORT char* finfarm_gather_buffer() {
    u32 wave = finfarm_rank / grid.wave, turn = worker->wave_barriers[wave].round % 2;
    char* buffer = worker->gathered + (2 * wave + turn) * grid.wave * GATHER_BYTES;
    bool lacks_lanes = lanes_in(wave) < grid.wave, first = !worker->wave_barriers[wave].arrived;
    if (lacks_lanes && first) __builtin_memset(buffer, POISON, grid.wave * GATHER_BYTES);
    return buffer;
}

// A copy may land at any time until its wait, so until then its destination holds poison.
EXPORT void finfarm_copy_async(void* to, const void* from, u32 bytes) {
    Thread& thread = this_thread();
    if (thread.copy_count == thread.copy_room)
        thread.copies = (Copy*)realloc(thread.copies, (thread.copy_room += 64) * sizeof(Copy));
    Copy& copy = thread.copies[thread.copy_count++] = {to, bytes, thread.groups};
    __builtin_memcpy(copy.data, from, bytes);
    __builtin_memset(to, POISON, bytes);
}
EXPORT void finfarm_copy_commit() { this_thread().groups++; }
EXPORT void finfarm_copy_wait(u32 pending_groups) {
    Thread& thread = this_thread();
    Copy *copy = thread.copies, *end = copy + thread.copy_count;
    for (; copy < end && copy->group + pending_groups < thread.groups; copy++)
        __builtin_memcpy(copy->to, copy->data, copy->bytes);
    thread.copy_count = end - copy;
    __builtin_memmove(thread.copies, copy, thread.copy_count * sizeof(Copy));
}
