/* The HIP runtime of ROCm 6 or later, declared here so that its headers are not needed. */
enum { FIRST_TO_CAPTURE_COOPERATIVE = 70000000 };

/* The two fields of hipDeviceProp_tR0600 that are read, at their offsets. */
struct properties {
    _Alignas(8) char before_count[388];
    int multiprocessor_count;
    char before_arch[768], arch[256], rest[56];
};

int hipGetDevice(int *), hipGetDevicePropertiesR0600(struct properties *, int);
int hipRuntimeGetVersion(int *), hipStreamIsCapturing(void *, int *);
int hipModuleLoadData(void **, const void *), hipModuleGetFunction(void **, void *, const char *);
int hipMemsetAsync(uint64_t, int, size_t, void *);
int hipModuleLaunchKernel(void *, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void *, void **,
                          void **);
int hipModuleLaunchCooperativeKernel(void *, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                                     void *, void **);

static int current_context(void *stream, uint64_t *id) {
    int device;
    (void)stream;
    TRY(hipGetDevice(&device));
    *id = (uint64_t)device;
    return 0;
}

static int describe_device(int *same_arch, int *compute_units) {
    int device;
    struct properties chip;
    TRY(hipGetDevice(&device));
    TRY(hipGetDevicePropertiesR0600(&chip, device));
    chip.arch[strcspn(chip.arch, ":")] = 0; /* without modes such as :xnack- */
    *same_arch = !strcmp(chip.arch, arch);
    *compute_units = chip.multiprocessor_count;
    return 0;
}

static int load(const struct step *step, void **function) {
    void *module;
    TRY(hipModuleLoadData(&module, step->code));
    return hipModuleGetFunction(function, module, step->kernel);
}

static int clear(uint64_t address, size_t bytes, void *stream) { return hipMemsetAsync(address, 0, bytes, stream); }

static int encode(void *to, const struct tensor_map *map, uint64_t address) {
    (void)to, (void)map, (void)address;
    return FINFARM_WRONG_ARCH; /* no AMD chip has tensor maps */
}

static int launch(const struct step *step, void *function, void **arguments, void *stream) {
    const unsigned *g = step->grid, *b = step->block, shared = step->shared_bytes;
    int version, capturing;
    if (!step->cooperative)
        return hipModuleLaunchKernel(function, g[0], g[1], g[2], b[0], b[1], b[2], shared, stream, arguments, NULL);
    TRY(hipRuntimeGetVersion(&version));
    TRY(hipStreamIsCapturing(stream, &capturing));
    if (capturing && version < FIRST_TO_CAPTURE_COOPERATIVE) return FINFARM_CANNOT_CAPTURE;
    return hipModuleLaunchCooperativeKernel(function, g[0], g[1], g[2], b[0], b[1], b[2], shared, stream, arguments);
}
