// HIP's shuffles and votes on NVIDIA, whose own need a mask.
// macros: __shfl __shfl_up __shfl_down __shfl_xor __ballot __any __all

#define __shfl(...) __shfl_sync(~0u, __VA_ARGS__)
#define __shfl_up(...) __shfl_up_sync(~0u, __VA_ARGS__)
#define __shfl_down(...) __shfl_down_sync(~0u, __VA_ARGS__)
#define __shfl_xor(...) __shfl_xor_sync(~0u, __VA_ARGS__)
#define __ballot(yes) __ballot_sync(__activemask(), yes)
#define __any(yes) __any_sync(__activemask(), yes)
#define __all(yes) __all_sync(__activemask(), yes)
