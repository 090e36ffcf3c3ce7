// Stands in for libamdhip64, with the refusals of ROCm 6.2's clr. Its memory is the host's, and it runs no code.
//
// HIP_DOUBLE_CHIPS lists the GPUs' archs, with * after an integrated one. HIP_DOUBLE_VERSION is the runtime's version.
// A kernel called `probe` takes (int* out, int value) and records its launch in `out`. A launch takes 0.25 ms.

using size_t = unsigned long;
extern "C" {
void *malloc(size_t), *calloc(size_t, size_t), free(void*), *memmem(const void*, size_t, const void*, size_t);
char *getenv(const char*), *strcpy(char*, const char*), *strchr(const char*, int);
int strcmp(const char*, const char*), strncmp(const char*, const char*, size_t), atoi(const char*);
int sscanf(const char*, const char*, ...), sprintf(char*, const char*, ...);
size_t strlen(const char*);
}

enum {
    OK, INVALID = 1, NO_MEMORY = 2, BAD_CONFIGURATION = 9, NO_DEVICE = 100, BAD_IMAGE = 200, NOT_FOUND = 500,
    FOREIGN_STREAM = 709, LAUNCH_FAILURE = 719, COOPERATIVE_TOO_LARGE = 720, NOT_WHILE_CAPTURING = 900
};

// `vgprs` are a SIMD's, in units of `granule`. On RDNA `units` counts work-group processors, and yet `lds` is 64 KiB.
struct Chip { const char *arch, *name; int machine, units, wave, waves_per_simd, vgprs, granule, lds; };
constexpr Chip CHIPS[] = {
    {"gfx90a:sramecc+:xnack-", "AMD Instinct MI210", 0x3f, 104, 64, 8, 512, 8, 65536},
    {"gfx942:sramecc+:xnack-", "AMD Instinct MI300X", 0x4c, 304, 64, 8, 512, 8, 65536},
    {"gfx1030", "AMD Radeon RX 6800 XT", 0x36, 36, 32, 16, 1024, 16, 65536},
    {"gfx1036", "AMD Radeon Graphics", 0x45, 1, 32, 16, 1024, 16, 65536},
    {"gfx1100", "AMD Radeon RX 7900 XTX", 0x41, 48, 32, 16, 1536, 24, 65536},
    {"gfx1102", "AMD Radeon RX 7600", 0x47, 16, 32, 16, 1024, 16, 65536},
    {"gfx90c:xnack-", "AMD Radeon Graphics", 0x32, 8, 64, 8, 256, 4, 65536},
};

struct Function { bool probe; int lds, max_threads, sgprs, vgprs; };
struct Launch { int *out, fields[8]; };
struct Graph { int count; Launch launches[8]; void* cleared; size_t bytes; int byte; };

static Graph captured;
static bool capturing;
static float now;
static char stream;
static int current;

template <class V> static int give(V* to, V value) { return *to = value, OK; }
static int lesser(int a, int b) { return a < b ? a : b; }
static int round_up(int a, int unit) { return (a + unit - 1) / unit * unit; }
static int version() { return atoi(getenv("HIP_DOUBLE_VERSION") ?: "60241134"); }

static const Chip* chip_at(int index, bool* integrated = nullptr) {
    const char* rest = getenv("HIP_DOUBLE_CHIPS") ?: "gfx90a";
    char word[32];
    for (int length; index >= 0; index--, rest += length)
        if (sscanf(rest, "%31s%n", word, &length) < 1) return nullptr;
    char* star = strchr(word, '*');
    if (star) *star = 0;
    if (integrated) *integrated = star;
    for (const Chip& chip : CHIPS)
        if (!strncmp(chip.arch, word, strlen(word))) return &chip;
    return nullptr;
}

// A kernel's entry in the code object's msgpack note has its keys in alphabetical order, around its symbol.
static int field(const unsigned char* symbol, const char* key) {
    int step = strcmp(key, ".symbol") < 0 ? -1 : 1;
    while (strncmp((const char*)symbol, key, strlen(key))) symbol += step;
    const unsigned char* value = symbol + strlen(key);
    if (*value < 0x80) return *value;
    int number = 0;
    for (int i = 1; i <= 1 << (*value - 0xcc); i++) number = number << 8 | value[i];
    return number;
}

static int resident_blocks(const Function& f, int threads, int dynamic_bytes) {
    const Chip& chip = *chip_at(current);
    int waves = lesser(chip.waves_per_simd, chip.vgprs / round_up(f.vgprs ?: 1, chip.granule));
    if (chip.wave == 64) waves = lesser(waves, 800 / round_up(f.sgprs ?: 1, 16));
    int blocks = 4 * waves * chip.wave / round_up(threads, chip.wave), lds = f.lds + dynamic_bytes;
    return chip.units * (lds ? lesser(blocks, chip.lds / lds) : blocks);
}

static int run(const Launch& launch) {
    now += 0.25f;
    if (!launch.out) return OK;
    launch.out[0]++;
    __builtin_memcpy(launch.out + 1, launch.fields, sizeof(launch.fields));
    return OK;
}

static int launch(Function* f, size_t x, size_t y, size_t z, int tx, int ty, int tz, int shared, char* on, void** args,
                  bool cooperative) {
    int threads = tx * ty * tz;
    if (on && on != &stream) return FOREIGN_STREAM;
    if (!x || !y || !z || x >> 31 || y > 65536 || z > 65536) return INVALID;
    if (!threads || x * tx >> 32) return BAD_CONFIGURATION;
    if (threads > 1024 || shared > chip_at(current)->lds) return INVALID;
    if (threads > f->max_threads) return LAUNCH_FAILURE;
    if (cooperative && x * y * z > resident_blocks(*f, threads, shared)) return COOPERATIVE_TOO_LARGE;
    Launch launch = {};
    if (f->probe) launch = {*(int**)args[0], {*(int*)args[1], int(x), int(y), int(z), tx, ty * tz, shared, cooperative}};
    if (!capturing || (cooperative && version() < 70000000)) return run(launch);
    return give(&captured.launches[captured.count++], launch);
}

#define API extern "C" __attribute__((visibility("default"))) int
API hipRuntimeGetVersion(int* found) { return give(found, version()); }
API hipGetDeviceCount(int* count) {
    for (*count = 0; chip_at(*count);) ++*count;
    return *count ? OK : NO_DEVICE;
}
API hipSetDevice(int index) { return chip_at(index) ? give(&current, index) : INVALID; }
API hipGetDevicePropertiesR0600(char* properties, int index) {
    bool integrated;
    const Chip& chip = *chip_at(index, &integrated);
    strcpy(properties, chip.name);
    *(size_t*)(properties + 288) = 64ul << 30;  // totalGlobalMem
    *(int*)(properties + 348) = 1700000;        // clockRate
    *(int*)(properties + 388) = chip.units;     // multiProcessorCount
    *(int*)(properties + 396) = integrated;
    *(int*)(properties + 616) = 8 << 20;        // l2CacheSize
    *(int*)(properties + 688) = !getenv("HSA_ENABLE_DXG_DETECTION");  // cooperativeLaunch
    strcpy(properties + 1160, chip.arch);
    return OK;
}
API hipDeviceGetPCIBusId(char* id, int, int) { return strcpy(id, "0000:03:00.0"), OK; }
API hipStreamCreateWithFlags(char** made, unsigned) { return give(made, &stream); }
API hipStreamSynchronize(char* on) { return on != &stream ? FOREIGN_STREAM : capturing ? NOT_WHILE_CAPTURING : OK; }
API hipStreamIsCapturing(char*, int* status) { return give(status, int(capturing)); }

API hipMalloc(void** address, size_t bytes) {
    return capturing ? NOT_WHILE_CAPTURING : bytes >> 36 ? NO_MEMORY : give(address, malloc(bytes));
}
API hipFree(void* address) { return capturing ? NOT_WHILE_CAPTURING : (free(address), OK); }
API hipMemcpyAsync(void* to, void* from, size_t bytes, int, char*) { return __builtin_memcpy(to, from, bytes), OK; }
API hipMemsetAsync(void* to, int byte, size_t bytes, char* on) {
    if (on && on != &stream) return FOREIGN_STREAM;
    if (capturing) captured.cleared = to, captured.byte = byte, captured.bytes = bytes;
    else __builtin_memset(to, byte, bytes);
    return OK;
}
API hipMemsetD8Async(void* to, unsigned char byte, size_t bytes, char* on) { return hipMemsetAsync(to, byte, bytes, on); }

API hipModuleLoadData(const unsigned char** made, const unsigned char* elf) {
    return elf[48] == chip_at(current)->machine ? give(made, elf) : BAD_IMAGE;
}
API hipModuleUnload(const unsigned char*) { return OK; }
API hipModuleGetFunction(Function** found, const unsigned char* elf, const char* name) {
    char text[256];
    size_t bytes = *(size_t*)(elf + 40), length = sprintf(text, "%s.kd", name);  // the section table comes last
    auto symbol = (const unsigned char*)memmem(elf, bytes, text, length);
    if (!symbol) return NOT_FOUND;
    *found = (Function*)malloc(sizeof(Function));
    return give(*found, {!strcmp(name, "probe"), field(symbol, ".group_segment_fixed_size"),
                         field(symbol, ".max_flat_workgroup_size"), field(symbol, ".sgpr_count"), field(symbol, ".vgpr_count")});
}
API hipModuleLaunchKernel(Function* f, unsigned x, unsigned y, unsigned z, int tx, int ty, int tz, int shared, char* on,
                          void** args, void* extra) {
    return extra ? INVALID : launch(f, x, y, z, tx, ty, tz, shared, on, args, false);
}
API hipModuleLaunchCooperativeKernel(Function* f, unsigned x, unsigned y, unsigned z, int tx, int ty, int tz, int shared,
                                     char* on, void** args) {
    return launch(f, x, y, z, tx, ty, tz, shared, on, args, true);
}

API hipStreamBeginCapture(char*, int) { return capturing ? INVALID : (captured = {}, give(&capturing, true)); }
API hipStreamEndCapture(char*, Graph** graph) { return capturing = false, give(graph, &captured); }
API hipGraphInstantiateWithFlags(Graph** ready, Graph* graph, size_t) { return give(ready, graph); }
API hipGraphLaunch(Graph* ready, char*) {
    if (ready->cleared) __builtin_memset(ready->cleared, ready->byte, ready->bytes);
    for (int i = 0; i < ready->count; i++) run(ready->launches[i]);
    return OK;
}
API hipGraphExecDestroy(Graph*) { return OK; }
API hipGraphDestroy(Graph*) { return OK; }

API hipEventCreate(float** event) { return give(event, (float*)malloc(sizeof(float))); }
API hipEventRecord(float* event, char*) { return give(event, now); }
API hipEventSynchronize(float*) { return OK; }
API hipEventElapsedTime(float* ms, float* start, float* stop) { return give(ms, *stop - *start); }
