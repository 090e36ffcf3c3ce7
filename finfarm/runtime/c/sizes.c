/* The arithmetic on a dynamic kernel's sizes. It is Python's, so divisions round down, and nothing may overflow. */
#define REQUIRE(condition) TRY((condition) ? 0 : FINFARM_BAD_SIZE)

enum operation { ADD, SUBTRACT, MULTIPLY, DIVIDE, MODULO, SHIFT_LEFT, SHIFT_RIGHT, MINIMUM, MAXIMUM, BIT_LENGTH };

static inline int compute(int64_t *to, int64_t a, enum operation operation, int64_t b) {
    int failed = 0;
    switch (operation) {
    case ADD: failed = __builtin_add_overflow(a, b, to); break;
    case SUBTRACT: failed = __builtin_sub_overflow(a, b, to); break;
    case MULTIPLY: failed = __builtin_mul_overflow(a, b, to); break;
    case DIVIDE: if (!(failed = b < 1)) *to = a / b - (a % b < 0); break;
    case MODULO: if (!(failed = b < 1)) *to = a % b + (a % b < 0 ? b : 0); break;
    case SHIFT_LEFT: failed = b < 0 || b > 62 || __builtin_mul_overflow(a, (int64_t)1 << b, to); break;
    case SHIFT_RIGHT: if (!(failed = b < 0 || b > 62)) *to = a >> b; break;
    case MINIMUM: *to = a < b ? a : b; break;
    case MAXIMUM: *to = a < b ? b : a; break;
    case BIT_LENGTH: if (!(failed = a < 0)) *to = a ? 64 - __builtin_clzll((uint64_t)a) : 0; break;
    }
    return failed ? FINFARM_BAD_SIZE : 0;
}
