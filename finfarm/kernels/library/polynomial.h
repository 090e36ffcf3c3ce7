#ifndef FINFARM_POLYNOMIAL
#define FINFARM_POLYNOMIAL
namespace finfarm {

// first + x × (second + x × (…))
DEVICE float polynomial(float, float last) { return last; }
template <class... Rest> DEVICE float polynomial(float x, float first, float second, Rest... rest) {
    return first + x * polynomial(x, second, rest...);
}

}  // namespace finfarm
#endif
