// The matrix instructions imitated on the CPU, each with the lane layout that its vendor documents.
// The layouts are written independently of tile.h's, so that running a kernel here tests those.

// A float operand is TF32: the instructions ignore its low 13 bits. gfx90a reads 16-bit subnormals as zero.
template <class In> DEVICE In as_operand(In value) { return value; }
DEVICE float as_operand(float value) { return bit_cast<float>(bit_cast<u32>(value) & ~0x1fff); }
#if HAS_MFMA_FLUSH
DEVICE half as_operand(half value) { return value.bits & 0x7c00 ? value : half(0); }
DEVICE bfloat16 as_operand(bfloat16 value) { return value.bits & 0x7f80 ? value : bfloat16(0); }
#endif

// Σ a[i] · b[i] over the elements in WORDS words.
template <class In, class Sum, int WORDS> DEVICE Sum dot_words(const u32* a, const u32* b) {
    Sum sum = 0;
    for (int i = 0; i < WORDS * 4 / sizeof(In); i++)
        sum += Sum(as_operand(((const In*)a)[i])) * Sum(as_operand(((const In*)b)[i]));
    return sum;
}

#if HAS_MMA
// ldmatrix: lane l gets word l % 4 of row l / 4 of each matrix, or of its transpose.
template <bool TRANSPOSED> DEVICE Fragment load_matrices(const void* row) {
    const auto* rows = wave_gather(load<8>((const unsigned short*)row));
    int line = threadIdx.x % 32 / 4, pair = threadIdx.x % 4 * 2;
    Fragment fragment;
    for (int m = 0; m < 4; m++) {
        const auto* matrix = rows + 8 * m;
        fragment[m] = TRANSPOSED ? matrix[pair][line] | u32(matrix[pair + 1][line]) << 16
                                 : matrix[line][pair] | u32(matrix[line][pair + 1]) << 16;
    }
    return fragment;
}

// mma.sync m16n8, twice. Four lanes share a row of A and a column of B. A's registers alternate between rows 0 to 7
// and 8 to 15; the last two are the far half of the depth, as is B's second.
template <class In, class Sum>
DEVICE void multiply_add(In, Vec<Sum, SUMS>& sums, const Fragment& a, const Fragment& b) {
    struct Operands { u32 a[2][2], b[2][2]; };
    const Operands* lanes = wave_gather(Operands{{{a[0], a[2]}, {a[1], a[3]}}, {{b[0], b[1]}, {b[2], b[3]}}});
    int line = threadIdx.x % 32 / 4, pair = threadIdx.x % 4 * 2;
    for (int i = 0; i < 8; i++)
        for (int part = 0; part < 4; part++)
            sums[i] += dot_words<In, Sum, 2>(lanes[4 * line + part].a[i / 2 % 2],
                                             lanes[4 * (pair + i % 2) + part].b[i / 4]);
}
#else
// MFMA and WMMA, with A and B swapped as in amd.h. Lane l holds row l % N of A and column l % N of B and of D, where
// N is 16 or 32. Each N lanes hold a part of the depth, but on gfx11 both halves of the wave hold all of it.
template <class In, class Sum>
DEVICE void multiply_add(In, Vec<Sum, SUMS>& sums, const Fragment& rows, const Fragment& columns) {
    struct Operands { Fragment a, b; };
    const Operands* lanes = wave_gather(Operands{columns, rows});
    int column = threadIdx.x % MATRIX_SIDE, group = threadIdx.x % WAVE / MATRIX_SIDE;
    for (int i = 0; i < SUMS; i++) {
#if HAS_WMMA_GFX11
        sums[i] += dot_words<In, Sum, 8>(lanes[16 * group + 2 * i + group].a.at, lanes[16 * group + column].b.at);
#else
        const int row = MATRIX_SIDE == 32 ? 8 * (i / 4) + 4 * group + i % 4 : SUMS * group + i;
        for (int part = 0; part < WAVE; part += MATRIX_SIDE)
            sums[i] += dot_words<In, Sum, 4>(lanes[part + row].a.at, lanes[part + column].b.at);
#endif
    }
}
#endif

#if HAS_LDS_TRANSPOSE
// ds_read_b64_tr_b16: of each sixteen lanes, lane l's element e is element l % 4 of what lane 4e + l / 4 addresses.
DEVICE Vec<u32, 2> read_transposed(const void* quarter) {
    const auto* sixteen = wave_gather(load<4>((const unsigned short*)quarter)) + threadIdx.x % WAVE / 16 * 16;
    Vec<unsigned short, 4> column;
    for (int e = 0; e < 4; e++) column[e] = sixteen[4 * e + threadIdx.x % 16 / 4][threadIdx.x % 4];
    return bit_cast<Vec<u32, 2>>(column);
}
#endif
