// The index that a block should work on, so that neighbouring indices share an L2 cache.
//
// MI300 and later chips deal blocks out in turn to eight dies (XCDs), each with an L2 of its own. This gives each die
// one contiguous range of the indices.

DEVICE u32 block_in_cache_order() {
#if HAS_XCDS
    const u32 die = blockIdx.x % 8;
    return die * (gridDim.x / 8) + lesser(die, gridDim.x % 8) + blockIdx.x / 8;
#else
    return blockIdx.x;
#endif
}
