/* The CUDA driver, declared here so that no toolkit is needed. The numbers are those of cuda.h. */
enum { MULTIPROCESSOR_COUNT = 16, CAPABILITY_MAJOR = 75, CAPABILITY_MINOR = 76, MAX_SHARED_BYTES_OPT_IN = 97 };
enum { STATIC_SHARED_BYTES = 1, MAX_DYNAMIC_SHARED_BYTES = 8, NON_PORTABLE_CLUSTER_ALLOWED = 14, PORTABLE_CLUSTER = 8 };
enum { COOPERATIVE = 2, CLUSTER_DIMENSION = 4, PROGRAMMATIC_SERIALIZATION = 6, L2_PROMOTION_128B = 2 };

struct launch_attribute { uint64_t id; unsigned value[16]; };
struct launch_config {
    unsigned grid[3], block[3], shared_bytes;
    void *stream;
    struct launch_attribute *attributes;
    unsigned attribute_count;
};

int cuCtxGetCurrent(void **), cuCtxSetCurrent(void *), cuCtxGetId(void *, uint64_t *), cuCtxGetDevice(int *);
int cuStreamGetCtx(void *, void **), cuDeviceGetAttribute(int *, int, int);
int cuModuleLoadData(void **, const void *), cuModuleGetFunction(void **, void *, const char *);
int cuFuncGetAttribute(int *, int, void *), cuFuncSetAttribute(void *, int, int);
int cuMemsetD8Async(uint64_t, unsigned char, size_t, void *);
int cuLaunchKernelEx(const struct launch_config *, void *, void **, void **);
int cuTensorMapEncodeTiled(void *, int, uint32_t, uint64_t, const uint64_t *, const uint64_t *, const uint32_t *,
                           const uint32_t *, int, int, int, int);
int cuTensorMapEncodeIm2col(void *, int, uint32_t, uint64_t, const uint64_t *, const uint64_t *, const int *,
                            const int *, uint32_t, uint32_t, const uint32_t *, int, int, int, int);

/* A new thread has no context until its first runtime call, so it takes the stream's. */
static int current_context(void *stream, uint64_t *id) {
    void *context;
    TRY(cuCtxGetCurrent(&context));
    if (!context) {
        TRY(cuStreamGetCtx(stream, &context));
        TRY(cuCtxSetCurrent(context));
    }
    return cuCtxGetId(context, id);
}

static int describe_device(int *same_arch, int *compute_units) {
    int device, major, minor;
    TRY(cuCtxGetDevice(&device));
    TRY(cuDeviceGetAttribute(&major, CAPABILITY_MAJOR, device));
    TRY(cuDeviceGetAttribute(&minor, CAPABILITY_MINOR, device));
    *same_arch = 10 * major + minor == atoi(arch + strlen("sm_"));
    return cuDeviceGetAttribute(compute_units, MULTIPROCESSOR_COUNT, device);
}

static int load(const struct step *step, void **function) {
    void *module;
    int device, most, used;
    TRY(cuModuleLoadData(&module, step->code));
    TRY(cuModuleGetFunction(function, module, step->kernel));
    if (step->cluster > PORTABLE_CLUSTER) TRY(cuFuncSetAttribute(*function, NON_PORTABLE_CLUSTER_ALLOWED, 1));
    TRY(cuCtxGetDevice(&device));
    TRY(cuDeviceGetAttribute(&most, MAX_SHARED_BYTES_OPT_IN, device));
    TRY(cuFuncGetAttribute(&used, STATIC_SHARED_BYTES, *function));
    return cuFuncSetAttribute(*function, MAX_DYNAMIC_SHARED_BYTES, most - used); /* other sizes may need more */
}

static int clear(uint64_t address, size_t bytes, void *stream) { return cuMemsetD8Async(address, 0, bytes, stream); }

static int encode(void *to, const struct tensor_map *m, uint64_t address) {
    if (m->im2col)
        return cuTensorMapEncodeIm2col(to, m->type, m->rank, address, m->shape, m->strides, m->lower, m->upper,
                                       m->box[0], m->box[1], m->steps, 0, m->swizzle, L2_PROMOTION_128B, 0);
    return cuTensorMapEncodeTiled(to, m->type, m->rank, address, m->shape, m->strides, m->box, m->steps, 0, m->swizzle,
                                  L2_PROMOTION_128B, 0);
}

static int launch(const struct step *step, void *function, void **arguments, void *stream) {
    struct launch_attribute attributes[3], *next = attributes;
    struct launch_config config = {.shared_bytes = step->shared_bytes, .stream = stream, .attributes = attributes};
    if (step->cluster > 1) *next++ = (struct launch_attribute){CLUSTER_DIMENSION, {step->cluster, 1, 1}};
    if (step->cooperative) *next++ = (struct launch_attribute){COOPERATIVE, {1}};
    if (step->early) *next++ = (struct launch_attribute){PROGRAMMATIC_SERIALIZATION, {1}};
    config.attribute_count = (unsigned)(next - attributes);
    memcpy(config.grid, step->grid, sizeof config.grid);
    memcpy(config.block, step->block, sizeof config.block);
    return cuLaunchKernelEx(&config, function, arguments, NULL);
}
