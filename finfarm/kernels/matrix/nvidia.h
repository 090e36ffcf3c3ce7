// NVIDIA's matrix instructions. tile.h documents what they compute.

// Lanes 8m to 8m + 7 give the addresses of the rows of matrix m, which is 8 rows of 16 bytes.
template <bool TRANSPOSED> DEVICE Fragment load_matrices(const void* row) {
    Fragment f;
    u32 address = __cvta_generic_to_shared(row);
    if constexpr (TRANSPOSED)
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(f[0]), "=r"(f[1]), "=r"(f[2]), "=r"(f[3]) : "r"(address) : "memory");
    else
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(f[0]), "=r"(f[1]), "=r"(f[2]), "=r"(f[3]) : "r"(address) : "memory");
    return f;
}

#define MULTIPLY(In, Sum, constraint, kind)                                                                     \
    DEVICE void multiply_add(In, Vec<Sum, SUMS>& sums, const Fragment& a, const Fragment& b) {                  \
        UNROLL for (int i = 0; i < 8; i += 4)                                                                   \
            asm("mma.sync.aligned." kind " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"     \
                : constraint(sums[i]), constraint(sums[i + 1]), constraint(sums[i + 2]), constraint(sums[i + 3]) \
                : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[i / 2]), "r"(b[i / 2 + 1]));                \
    }
MULTIPLY(half, float, "+f", "m16n8k16.row.col.f32.f16.f16.f32")
MULTIPLY(bfloat16, float, "+f", "m16n8k16.row.col.f32.bf16.bf16.f32")
MULTIPLY(float, float, "+f", "m16n8k8.row.col.f32.tf32.tf32.f32")
MULTIPLY(i8, int, "+r", "m16n8k32.row.col.s32.s8.s8.s32")
#undef MULTIPLY
