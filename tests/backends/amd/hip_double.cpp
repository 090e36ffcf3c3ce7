// Stands in for libamdhip64: one gfx90a whose memory is the host's. Every kernel takes (int* out, int value)
// and records its launch in `out`. The clock advances by 0.25 ms a launch.

using size_t = unsigned long;
extern "C" void *malloc(size_t), free(void*);
extern "C" char *getenv(const char*), *strcpy(char*, const char*);
extern "C" int strcmp(const char*, const char*);

enum { OK, INVALID = 1, NO_MEMORY = 2, NO_DEVICE = 100, BAD_IMAGE = 200, NOT_FOUND = 500 };
struct Launch { int *out, fields[8]; };

static Launch captured;
static bool capturing;
static float now;
static char stream, module, function;

static int run(const Launch& launch) {
    launch.out[0]++;
    __builtin_memcpy(launch.out + 1, launch.fields, sizeof(launch.fields));
    now += 0.25f;
    return OK;
}
template <class V> static int give(V* to, V value) { return *to = value, OK; }

#define API extern "C" __attribute__((visibility("default"))) int
API hipGetDeviceCount(int* count) { return getenv("HIP_DOUBLE_EMPTY") ? NO_DEVICE : give(count, 1); }
API hipSetDevice(int index) { return index ? INVALID : OK; }
API hipGetDevicePropertiesR0600(char* chip, int) {
    strcpy(chip, "AMD Instinct MI210");
    *(size_t*)(chip + 288) = 64ul << 30;  // totalGlobalMem
    *(int*)(chip + 348) = 1700000;        // clockRate
    *(int*)(chip + 388) = 104;            // multiProcessorCount
    *(int*)(chip + 616) = 8 << 20;        // l2CacheSize
    strcpy(chip + 1160, "gfx90a:sramecc+:xnack-");
    return OK;
}
API hipDeviceGetPCIBusId(char* id, int, int) { return strcpy(id, "0000:03:00.0"), OK; }
API hipStreamCreateWithFlags(char** made, unsigned) { return give(made, &stream); }
API hipStreamSynchronize(char* on) { return on == &stream && !capturing ? OK : INVALID; }

API hipMalloc(void** address, size_t bytes) { return bytes >> 36 ? NO_MEMORY : give(address, malloc(bytes)); }
API hipFree(void* address) { return free(address), OK; }
API hipMemcpyAsync(void* to, void* from, size_t bytes, int, char*) { return __builtin_memcpy(to, from, bytes), OK; }
API hipMemsetAsync(void* to, int byte, size_t bytes, char*) { return __builtin_memset(to, byte, bytes), OK; }

API hipModuleLoadData(char** made, const unsigned char* elf) { return elf[48] == 0x3f ? give(made, &module) : BAD_IMAGE; }
API hipModuleUnload(char* loaded) { return loaded == &module ? OK : INVALID; }
API hipModuleGetFunction(char** found, char* loaded, const char* name) {
    return loaded != &module || strcmp(name, "probe") ? NOT_FOUND : give(found, &function);
}
API hipModuleLaunchKernel(char* f, int x, int y, int z, int tx, int ty, int tz, int shared, char* on, void** args, void* extra) {
    if (f != &function || on != &stream || extra) return INVALID;
    Launch launch = {*(int**)args[0], {*(int*)args[1], x, y, z, tx, ty * tz, shared, 0}};
    return capturing ? give(&captured, launch) : run(launch);
}
// Runs at once even in a capture, as on a runtime that cannot capture it.
API hipModuleLaunchCooperativeKernel(char*, int x, int y, int z, int tx, int ty, int tz, int shared, char*, void** args) {
    return run({*(int**)args[0], {*(int*)args[1], x, y, z, tx, ty * tz, shared, 1}});
}

API hipStreamBeginCapture(char*, int) { return capturing ? INVALID : (captured = {}, give(&capturing, true)); }
API hipStreamEndCapture(char*, Launch** graph) { return capturing = false, give(graph, &captured); }
API hipGraphInstantiateWithFlags(Launch** ready, Launch* graph, size_t) { return give(ready, graph); }
API hipGraphLaunch(Launch* ready, char*) { return ready->out ? run(*ready) : OK; }
API hipGraphExecDestroy(Launch*) { return OK; }
API hipGraphDestroy(Launch*) { return OK; }

API hipEventCreate(float** event) { return give(event, (float*)malloc(sizeof(float))); }
API hipEventRecord(float* event, char*) { return give(event, now); }
API hipEventSynchronize(float*) { return OK; }
API hipEventElapsedTime(float* ms, float* start, float* stop) { return give(ms, *stop - *start); }
