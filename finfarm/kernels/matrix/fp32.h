// True fp32 on MFMA, four terms at a time, for DOWN × ACROSS tiles of 16 × 16.
//
// Lane l gives term l / 16 of row l % 16 of each tile in `rows`, and of column l % 16 in `columns`. Its sum i of a
// tile is in row l / 16 · 4 + i and column l % 16.

using FourSums = float __attribute__((ext_vector_type(4)));

template <int DOWN, int ACROSS>
DEVICE void multiply_add_fp32(FourSums (&sums)[DOWN][ACROSS], const Vec<float, DOWN>& rows, const Vec<float, ACROSS>& columns) {
#if ON_CPU
    struct Operands { Vec<float, DOWN> a; Vec<float, ACROSS> b; };
    const Operands* lanes = wave_gather(Operands{rows, columns});
    for (int k = 0; k < 4; k++)
        for (int i = 0; i < DOWN; i++)
            for (int j = 0; j < ACROSS; j++)
                for (int r = 0; r < 4; r++)
                    sums[i][j][r] += lanes[16 * k + finfarm_lane() / 16 * 4 + r].a[i] * lanes[16 * k + finfarm_lane() % 16].b[j];
#else
    UNROLL for (int i = 0; i < DOWN; i++)
        UNROLL for (int j = 0; j < ACROSS; j++)
            sums[i][j] = __builtin_amdgcn_mfma_f32_16x16x4f32(rows[i], columns[j], sums[i][j], 0, 0, 0);
#endif
}
