// A double of libcuda that succeeds at everything, and prints the calls whose arguments matter.

extern "C" {
int printf(const char*, ...), strcmp(const char*, const char*);
char* getenv(const char*);

static int succeed() { return 0; }
static int version(int* value) { return *value = getenv("OLD_DRIVER") ? 12040 : 13000, 0; }
static int attribute(int* value, int which) { return *value = which == 75 ? 9 : which == 76 ? 0 : 132, 0; }
static int name(char* text) { return text[0] = 'H', text[1] = 0, 0; }

struct Attribute { int id, pad, value[16]; };
struct Config { unsigned grid[3], block[3], shared; long stream; Attribute* attributes; unsigned count; };

static int launch(const Config* c, void*, long** arguments) {
    printf("launch %u %u %ux%u shared %u stream %ld", c->grid[0], c->grid[1], c->block[0], c->block[1], c->shared, c->stream);
    for (unsigned i = 0; i < c->count; i++) printf(" attribute %d=%d", c->attributes[i].id, c->attributes[i].value[0]);
    return printf(" first %ld\n", *arguments[0]), 0;
}

static int fill(long address, unsigned char byte, long count, long stream) {
    return printf("fill %ld %d %ld stream %ld\n", address, byte, count, stream), 0;
}

static int tiled(long* map, int, unsigned rank, long address, long* shape, long* strides, unsigned* box) {
    return *map = address, printf("tiled %u %ld %ld %u\n", rank, shape[1], strides[0], box[1]), 0;
}

static int im2col(long* map, int, unsigned rank, long address, long*, long*, int* lower, int* upper, unsigned, unsigned pixels) {
    return *map = address, printf("im2col %u %d %d %u\n", rank, lower[0], upper[1], pixels), 0;
}

static int granularity(long* bytes) { return *bytes = 2 << 20, 0; }
static int reserve(long* address, long bytes) { return *address = 1l << 40, printf("reserve %ld\n", bytes >> 20), 0; }
static int allow(long address, long bytes, const int* access) {
    return printf("allow %ld %ld: %d %d %d\n", (address - (1l << 40)) >> 20, bytes >> 20, access[0], access[1], access[2]), 0;
}

[[gnu::visibility("default")]] int cuGetProcAddress_v2(const char* symbol, void** function, int, long, int* status) {
    if (status) *status = 0;
    *function = !strcmp(symbol, "cuDeviceGetAttribute")      ? (void*)attribute
                : !strcmp(symbol, "cuGetProcAddress")        ? (void*)cuGetProcAddress_v2
                : !strcmp(symbol, "cuDriverGetVersion")      ? (void*)version
                : !strcmp(symbol, "cuDeviceGetName")         ? (void*)name
                : !strcmp(symbol, "cuLaunchKernelEx")        ? (void*)launch
                : !strcmp(symbol, "cuMemsetD8Async")         ? (void*)fill
                : !strcmp(symbol, "cuTensorMapEncodeTiled")  ? (void*)tiled
                : !strcmp(symbol, "cuTensorMapEncodeIm2col") ? (void*)im2col
                : !strcmp(symbol, "cuMemAddressReserve")     ? (void*)reserve
                : !strcmp(symbol, "cuMemSetAccess")          ? (void*)allow
                : !strcmp(symbol, "cuMemGetAllocationGranularity") ? (void*)granularity
                                                             : (void*)succeed;
    return 0;
}
}
