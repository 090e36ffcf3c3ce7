// AMD's matrix instructions. tile.h documents what they compute.
//
// A fragment may be deeper than the instruction, which then runs on one piece of it after another. The order of
// the terms does not matter, as both operands use the same. A and B are swapped, so a lane's sums lie along a row.

template <class V, int COUNT> using Lanes = V __attribute__((ext_vector_type(COUNT)));

#define MULTIPLY(In, Sum, instruction, ...)                                                             \
    DEVICE void multiply_add(In, Vec<Sum, SUMS>& sums, const Fragment& rows, const Fragment& columns) { \
        using Piece = __VA_ARGS__;                                                                      \
        constexpr int pieces = sizeof(Fragment) / sizeof(Piece);                                        \
        struct Pieces { Piece at[pieces]; };                                                            \
        auto c = __builtin_bit_cast(Lanes<Sum, SUMS>, sums);                                            \
        UNROLL for (int i = 0; i < pieces; i++) {                                                       \
            Piece a = __builtin_bit_cast(Pieces, columns).at[i], b = __builtin_bit_cast(Pieces, rows).at[i];  \
            c = __builtin_amdgcn_##instruction;                                                         \
        }                                                                                               \
        sums = __builtin_bit_cast(Vec<Sum, SUMS>, c);                                                   \
    }

#if MFMA_32
#define MFMA(In, Sum, small, large, ...) MULTIPLY(In, Sum, mfma_##large(a, b, c, 0, 0, 0), __VA_ARGS__)
#else
#define MFMA(In, Sum, small, large, ...) MULTIPLY(In, Sum, mfma_##small(a, b, c, 0, 0, 0), __VA_ARGS__)
#endif

#if HAS_WMMA_GFX11
MULTIPLY(half, float, wmma_f32_16x16x16_f16_w32(a, b, c), Lanes<_Float16, 16>)
MULTIPLY(bfloat16, float, wmma_f32_16x16x16_bf16_w32(a, b, c), Lanes<short, 16>)
MULTIPLY(i8, int, wmma_i32_16x16x16_iu8_w32(true, a, true, b, c, false), Lanes<int, 4>)
#elif HAS_WMMA_GFX12
MULTIPLY(half, float, wmma_f32_16x16x16_f16_w32_gfx12(a, b, c), Lanes<_Float16, 8>)
MULTIPLY(bfloat16, float, wmma_f32_16x16x16_bf16_w32_gfx12(a, b, c), Lanes<short, 8>)
MULTIPLY(i8, int, wmma_i32_16x16x16_iu8_w32_gfx12(true, a, true, b, c, false), Lanes<int, 2>)
#elif HAS_MFMA_WIDE
MFMA(half, float, f32_16x16x32_f16, f32_32x32x16_f16, Lanes<_Float16, 8>)
MFMA(bfloat16, float, f32_16x16x32_bf16, f32_32x32x16_bf16, Lanes<__bf16, 8>)
MFMA(i8, int, i32_16x16x64_i8, i32_32x32x32_i8, Lanes<int, 4>)
#elif HAS_MFMA
MFMA(half, float, f32_16x16x16f16, f32_32x32x8f16, Lanes<_Float16, 4>)
#if HAS_MFMA_BF16_1K
MFMA(bfloat16, float, f32_16x16x16bf16_1k, f32_32x32x8bf16_1k, Lanes<short, 4>)
#else
MFMA(bfloat16, float, f32_16x16x8bf16, f32_32x32x4bf16, Lanes<short, 2>)
#endif
#if HAS_MFMA_XF32
MFMA(float, float, f32_16x16x8_xf32, f32_32x32x4_xf32, Lanes<float, 2>)
#endif
#if HAS_MFMA_I8_K32
MFMA(i8, int, i32_16x16x32_i8, i32_32x32x16_i8, long)
#elif HAS_MFMA_I8_K16
MFMA(i8, int, i32_16x16x16i8, i32_32x32x8i8, int)
#endif
#endif
#undef MFMA
#undef MULTIPLY

#if HAS_LDS_TRANSPOSE
// Each sixteen lanes transpose 4 × 16 elements of 16 bits. Lane 4r + q gives the address of row r's q-th quarter, and
// lane c gets column c. The wave must be whole.
DEVICE Vec<u32, 2> read_transposed(const void* quarter) {
    const auto shared = (__attribute__((address_space(3))) Lanes<short, 4>*)quarter;
    return __builtin_bit_cast(Vec<u32, 2>, __builtin_amdgcn_ds_read_tr16_b64_v4i16(shared));
}
#endif
