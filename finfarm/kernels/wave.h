#ifndef FINFARM_WAVE
#define FINFARM_WAVE

// Exchanges between lanes that AMD does without a shuffle's trip through LDS.

// The word that the `member`-th lane of this lane's four holds. `member` must be a constant once loops are unrolled.
DEVICE u32 quad_broadcast(u32 word, int member) {
#if __AMDGCN__
#define FROM(lane) __builtin_amdgcn_mov_dpp(word, 0x55 * lane, 15, 15, true)
    return member == 0 ? FROM(0) : member == 1 ? FROM(1) : member == 2 ? FROM(2) : FROM(3);
#undef FROM
#else
    return shuffle_word(word, threadIdx.x % WAVE / 4 * 4 + member);
#endif
}

// This wave's index in its block. On AMD it is in a scalar register, as is all that is computed from it.
DEVICE u32 wave_index() {
#if __AMDGCN__
    return __builtin_amdgcn_readfirstlane(threadIdx.x / WAVE);
#else
    return threadIdx.x / WAVE;
#endif
}
#endif
