// AMD's matrix instructions. tile.h documents what they compute.
//
// A fragment may be deeper than the instruction, which then runs on one piece of it after another. The order of
// the terms does not matter, as both operands use the same. A and B are swapped, so a lane's sums lie along a row.

template <class V, int COUNT> using Lanes = V __attribute__((ext_vector_type(COUNT)));

#define MULTIPLY(In, Sum, instruction, ...)                                                             \
    DEVICE void multiply_add(In, Vec<Sum, SUMS>& sums, const Fragment& rows, const Fragment& columns) { \
        using Piece = __VA_ARGS__;                                                                      \
        constexpr int pieces = sizeof(Fragment) / sizeof(Piece);                                        \
        struct Pieces { Piece at[pieces]; };                                                               \
        auto c = __builtin_bit_cast(Lanes<Sum, SUMS>, sums);                                            \
        UNROLL for (int i = 0; i < pieces; i++) {                                                       \
            Piece a = __builtin_bit_cast(Pieces, columns).at[i], b = __builtin_bit_cast(Pieces, rows).at[i];  \
            c = __builtin_amdgcn_##instruction;                                                         \
        }                                                                                               \
        sums = __builtin_bit_cast(Vec<Sum, SUMS>, c);                                                   \
    }

#if HAS_WMMA_GFX11
MULTIPLY(half, float, wmma_f32_16x16x16_f16_w32(a, b, c), Lanes<_Float16, 16>)
MULTIPLY(bfloat16, float, wmma_f32_16x16x16_bf16_w32(a, b, c), Lanes<short, 16>)
MULTIPLY(i8, int, wmma_i32_16x16x16_iu8_w32(true, a, true, b, c, false), Lanes<int, 4>)
#elif HAS_WMMA_GFX12
MULTIPLY(half, float, wmma_f32_16x16x16_f16_w32_gfx12(a, b, c), Lanes<_Float16, 8>)
MULTIPLY(bfloat16, float, wmma_f32_16x16x16_bf16_w32_gfx12(a, b, c), Lanes<short, 8>)
MULTIPLY(i8, int, wmma_i32_16x16x16_iu8_w32_gfx12(true, a, true, b, c, false), Lanes<int, 2>)
#elif HAS_MFMA_WIDE
MULTIPLY(half, float, mfma_f32_16x16x32_f16(a, b, c, 0, 0, 0), Lanes<_Float16, 8>)
MULTIPLY(bfloat16, float, mfma_f32_16x16x32_bf16(a, b, c, 0, 0, 0), Lanes<__bf16, 8>)
MULTIPLY(i8, int, mfma_i32_16x16x64_i8(a, b, c, 0, 0, 0), Lanes<int, 4>)
#elif HAS_MFMA
MULTIPLY(half, float, mfma_f32_16x16x16f16(a, b, c, 0, 0, 0), Lanes<_Float16, 4>)
#if HAS_MFMA_BF16_1K
MULTIPLY(bfloat16, float, mfma_f32_16x16x16bf16_1k(a, b, c, 0, 0, 0), Lanes<short, 4>)
#else
MULTIPLY(bfloat16, float, mfma_f32_16x16x8bf16(a, b, c, 0, 0, 0), Lanes<short, 2>)
#endif
#if HAS_MFMA_XF32
MULTIPLY(float, float, mfma_f32_16x16x8_xf32(a, b, c, 0, 0, 0), Lanes<float, 2>)
#endif
#if HAS_MFMA_I8_K32
MULTIPLY(i8, int, mfma_i32_16x16x32_i8(a, b, c, 0, 0, 0), long)
#elif HAS_MFMA_I8_K16
MULTIPLY(i8, int, mfma_i32_16x16x16i8(a, b, c, 0, 0, 0), int)
#endif
#endif
#undef MULTIPLY
