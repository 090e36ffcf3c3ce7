/* A plan as tables. A platform's part follows, then the code that walks the tables, then the tables themselves. */
#include <pthread.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define TRY(call)                  \
    do {                           \
        int status = (call);       \
        if (status) return status; \
    } while (0)

struct tensor_map {
    int type, swizzle, im2col;
    uint32_t rank, box[5], steps[5];
    uint64_t shape[5], strides[4];
    int lower[3], upper[3];
};

struct argument {
    enum { BUFFER, SCALAR, CONSTANT, TENSOR_MAP } kind;
    int index;      /* among the caller's buffers or scalars */
    uint64_t value; /* an offset into the buffer, or the constant's bits */
    const struct tensor_map *map;
};

/* A launch, or with no code a clear of the first argument. */
struct step {
    const unsigned char *code;
    const char *kernel;
    unsigned grid[3], block[3], shared_bytes, cluster;
    int cooperative, early;
    size_t cleared_bytes;
    int argument_count;
    const struct argument *arguments;
};

/* A plan's kernels in one context. They stay loaded, since a captured graph may launch them at any later time. */
struct loaded {
    struct loaded *next;
    uint64_t context;
    void *functions[];
};

struct plan {
    const struct step *steps;
    int step_count, buffer_count;
    uintptr_t alignment;
    int compute_units; /* that must run at once */
    struct loaded **loaded;
};
