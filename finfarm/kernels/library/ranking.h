// A template whose parameters end in a pack ranks below any other that fits. Empty<sizeof...(pack)> keeps the pack empty.

#ifndef FINFARM_RANKING
#define FINFARM_RANKING
namespace finfarm {

template <int COUNT> struct IfZero;
template <> struct IfZero<0> { using type = int; };
template <int COUNT> using Empty = typename IfZero<COUNT>::type;

}  // namespace finfarm
#endif
