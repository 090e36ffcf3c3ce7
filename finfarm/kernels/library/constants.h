// The constants of math.h, float.h and limits.h.
// constants: INFINITY NAN FLT_MAX FLT_MIN FLT_EPSILON DBL_MAX DBL_MIN DBL_EPSILON
// constants: M_E M_LOG2E M_LN2 M_PI M_SQRT2 M_SQRT1_2 INT_MAX INT_MIN UINT_MAX

constexpr float INFINITY = __builtin_bit_cast(float, 0x7f800000), NAN = __builtin_bit_cast(float, 0x7fc00000);
constexpr float FLT_MAX = 0x1.fffffep127f, FLT_MIN = 0x1p-126f, FLT_EPSILON = 0x1p-23f;
constexpr double DBL_MAX = 0x1.fffffffffffffp1023, DBL_MIN = 0x1p-1022, DBL_EPSILON = 0x1p-52;
constexpr double M_E = 2.718281828459045, M_LOG2E = 1.4426950408889634, M_LN2 = 0.6931471805599453;
constexpr double M_PI = 3.141592653589793, M_SQRT2 = 1.4142135623730951, M_SQRT1_2 = 0.7071067811865476;
constexpr int INT_MAX = 0x7fffffff, INT_MIN = -INT_MAX - 1;
constexpr unsigned UINT_MAX = ~0u;
