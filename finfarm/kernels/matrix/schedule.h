// What surrounds a run of matrix instructions on AMD, by the build's SCHEDULE:
//
//   0  Nothing.
//   1  The wave has priority during the run, so that the SIMD's other waves do their loads in its gaps.
//   2  LLVM spreads the reads and writes of shared memory among the MFMAs, where it would issue them in groups.

DEVICE void begin_products() {
#if SCHEDULE == 1 && !ON_CPU
    __builtin_amdgcn_s_setprio(1);
#elif SCHEDULE == 2 && !ON_CPU
    __builtin_amdgcn_iglp_opt(0);
#endif
}

DEVICE void end_products() {
#if SCHEDULE == 1 && !ON_CPU
    __builtin_amdgcn_s_setprio(0);
#endif
#if (HAS_WMMA_GFX11 || HAS_WMMA_GFX12) && !ON_CPU
    // LLVM would read the fragments of many steps ahead, and spill. Only VALU, SALU and global accesses may pass.
    __builtin_amdgcn_sched_barrier(0x76);
#endif
}
