// The sizes that a kernel's dynamic form takes at run time, and that its static form has as constants.
//
// solvers/sizes.py gives the macros. A kernel ends its parameter list with SIZE_PARAMETERS, and makes a
// `const Sizes sizes{SIZE_ARGUMENTS}`. In the dynamic form, a macro such as BATCH expands to an element of `sizes`, so
// that name must be in scope wherever the macro is used. SIZED declares a variable or a member that is computed from
// such macros: it is a compile-time constant in the static form. There `Sizes` is empty, and costs nothing as long
// as it is passed by value and members of its type are marked EMPTY_IF_STATIC.

#ifndef FINFARM_SIZES
#define FINFARM_SIZES
#ifndef DYNAMIC
#define DYNAMIC 0
#endif

#if DYNAMIC
#define SIZED const
#define EMPTY_IF_STATIC
struct Sizes { SIZE_TYPE at[SIZE_COUNT]; };
#else
#define SIZED static constexpr
#define EMPTY_IF_STATIC [[no_unique_address]]
#define SIZE_PARAMETERS
#define SIZE_ARGUMENTS
struct Sizes {};
#endif

#if DYNAMIC && !WIDE_SIZES
// A size that the kernel divides by. With the host's multiplier, that takes one multiplication and one shift.
// The dividend must be at least 0 and below 2³¹.
struct Divisor {
    int value, multiplier, shift;
    DEVICE constexpr operator int() const { return value; }
};
template <class V> DEVICE V operator/(V number, Divisor by) { return u32(u64(u32(number)) * u32(by.multiplier) >> by.shift); }
template <class V> DEVICE V operator%(V number, Divisor by) { return number - number / by * by.value; }
#define DIVISOR_ONE Divisor{1, 1, 0}
#else
#if DYNAMIC
using Divisor = i64;
#else
using Divisor = int;
#endif
#define DIVISOR_ONE 1
#endif
#endif
