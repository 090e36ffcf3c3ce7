static pthread_mutex_t loading = PTHREAD_MUTEX_INITIALIZER;

static int load_plan(const struct plan *plan, void **functions) {
    int same_arch, compute_units;
    TRY(describe_device(&same_arch, &compute_units));
    if (!same_arch) return FINFARM_WRONG_ARCH;
    if (compute_units < plan->compute_units) return FINFARM_TOO_FEW_COMPUTE_UNITS;
    for (int i = 0; i < plan->step_count; i++)
        if (plan->steps[i].code) TRY(load(&plan->steps[i], &functions[i]));
    return 0;
}

static int find_or_load(const struct plan *plan, uint64_t context, struct loaded **found) {
    for (*found = *plan->loaded; *found; *found = (*found)->next)
        if ((*found)->context == context) return 0;
    struct loaded *added = calloc(1, sizeof *added + (size_t)plan->step_count * sizeof(void *));
    int failure = added ? load_plan(plan, added->functions) : FINFARM_OUT_OF_MEMORY;
    if (failure) {
        free(added);
        return failure;
    }
    added->context = context;
    added->next = *plan->loaded;
    *found = *plan->loaded = added;
    return 0;
}

static int run_step(const struct step *step, void *function, const void **buffers, const float *scalars, void *stream) {
    _Alignas(64) uint64_t slots[MAX_ARGUMENTS][16]; /* each has room for a tensor map */
    void *pointers[MAX_ARGUMENTS];
    for (int i = 0; i < step->argument_count; i++) {
        const struct argument *argument = &step->arguments[i];
        int in_buffer = argument->kind == BUFFER || argument->kind == TENSOR_MAP;
        uint64_t value = argument->value + (in_buffer ? (uintptr_t)buffers[argument->index] : 0);
        if (!step->code) return clear(value, step->cleared_bytes, stream);
        pointers[i] = slots[i];
        if (argument->kind == TENSOR_MAP) TRY(encode(slots[i], argument->map, value));
        else if (argument->kind == SCALAR) memcpy(slots[i], &scalars[argument->index], sizeof(float));
        else slots[i][0] = value;
    }
    return launch(step, function, pointers, stream);
}

/* `buffers` has the tensors, and then the workspace if the plan needs one. */
static int run(const struct plan *plan, const void **buffers, const float *scalars, void *stream) {
    uint64_t context;
    struct loaded *loaded;
    for (int i = 0; i < plan->buffer_count; i++)
        if (!buffers[i] || (uintptr_t)buffers[i] % plan->alignment) return FINFARM_BAD_POINTER;
    TRY(current_context(stream, &context));
    pthread_mutex_lock(&loading);
    int failure = find_or_load(plan, context, &loaded);
    pthread_mutex_unlock(&loading);
    TRY(failure);
    for (int i = 0; i < plan->step_count; i++)
        TRY(run_step(&plan->steps[i], loaded->functions[i], buffers, scalars, stream));
    return 0;
}
