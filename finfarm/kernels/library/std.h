// The commonest names of <cmath> and <cstdint>.
// types: std

namespace std {
using ::abs, ::ceil, ::cos, ::erf, ::exp, ::exp2, ::fabs, ::floor, ::fma, ::fmax, ::fmin, ::isfinite, ::isinf, ::isnan;
using ::log, ::log2, ::max, ::min, ::pow, ::round, ::sin, ::sqrt, ::tanh;
using ::int8_t, ::int16_t, ::int32_t, ::int64_t, ::uint8_t, ::uint16_t, ::uint32_t, ::uint64_t, ::ptrdiff_t, ::size_t;
}  // namespace std
