// CUDA's vector types on AMD and the CPU, with CUDA's alignments.
// types: char2 char3 char4 uchar2 uchar3 uchar4 short2 short3 short4 ushort2 ushort3 ushort4
// types: int2 int3 int4 uint2 uint3 uint4 longlong2 longlong3 longlong4 ulonglong2 ulonglong3 ulonglong4
// types: float2 float3 float4 double2 double3 double4
// functions: make_char2 make_char3 make_char4 make_uchar2 make_uchar3 make_uchar4 make_short2 make_short3 make_short4
// functions: make_ushort2 make_ushort3 make_ushort4 make_int2 make_int3 make_int4 make_uint2 make_uint3 make_uint4
// functions: make_longlong2 make_longlong3 make_longlong4 make_ulonglong2 make_ulonglong3 make_ulonglong4
// functions: make_float2 make_float3 make_float4 make_double2 make_double3 make_double4

#ifndef FINFARM_VECTORS
#define FINFARM_VECTORS
#define VECTORS(name, V)                                                                   \
    struct alignas(2 * sizeof(V)) name##2 { V x, y; };                                     \
    struct name##3 { V x, y, z; };                                                         \
    struct alignas(sizeof(V) < 4 ? 4 * sizeof(V) : 16) name##4 { V x, y, z, w; };          \
    template <int = 0> DEVICE name##2 make_##name##2(V x, V y) { return {x, y}; }          \
    template <int = 0> DEVICE name##3 make_##name##3(V x, V y, V z) { return {x, y, z}; }  \
    template <int = 0> DEVICE name##4 make_##name##4(V x, V y, V z, V w) { return {x, y, z, w}; }

VECTORS(char, signed char)
VECTORS(uchar, unsigned char)
VECTORS(short, short)
VECTORS(ushort, unsigned short)
VECTORS(int, int)
VECTORS(uint, unsigned)
VECTORS(longlong, long long)
VECTORS(ulonglong, unsigned long long)
VECTORS(float, float)
VECTORS(double, double)
#undef VECTORS
#endif
