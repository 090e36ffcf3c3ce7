// The pixels that a product runs over: BATCH images of LATTICE_D × LATTICE_H × LATTICE_W, cut into panels of 64.
//
// Panels normally run on from one image into the next. With PLANAR, the tensors are channels-first and read as
// they are, so a panel's rows are channels and each image starts a new one.

constexpr u32 PLANE = LATTICE_D * LATTICE_H * LATTICE_W, PIXELS = u32(BATCH) * PLANE;
constexpr u32 PANELS_PER_IMAGE = ceil_div(PLANE, 64);
constexpr u32 PIXEL_PANELS = PLANAR ? BATCH * PANELS_PER_IMAGE : ceil_div(PIXELS, 64);

// (w, h, d, n)
DEVICE Vec<int, 4> coordinates(u32 pixel) {
    return {int(pixel % LATTICE_W), int(pixel / LATTICE_W % LATTICE_H), int(pixel / (LATTICE_W * LATTICE_H) % LATTICE_D),
            int(pixel / PLANE)};
}

// 64 channels of a panel's pixels, from a tensor that has COUNT channels and just the lattice's pixels.
template <int COUNT> DEVICE void load_plain(char* to, const TensorMap& map, Barrier& landed, u32 panel, int channel) {
    if (PLANAR) load_box(to, map, landed, panel % PANELS_PER_IMAGE * 64, channel, panel / PANELS_PER_IMAGE);
    else load_box(to, map, landed, channel, panel * 64, 0);
}

// Gathered from a channels-first tensor whose planes are whole 8-byte runs. The panel's rows are channels.
template <int COUNT> DEVICE void load_plain(char* to, T* tensor, Barrier&, u32 panel, int channel) {
    constexpr u32 RUN = PLANE % 8 ? 4 : 8, ACROSS = 64 / RUN, DOWN = 128 / ACROSS;
    const u32 top = threadIdx.x % 128 / ACROSS, column = threadIdx.x % ACROSS * RUN, pixel = panel * 64 + column;
    const T* from = tensor + (i64(pixel / PLANE) * COUNT + channel + top) * PLANE + pixel % PLANE;
    const int rows = pixel < PIXELS ? COUNT - channel - top : 0;
    UNROLL for (int row = 0; row < 64; row += DOWN)
        copy_async((Vec<T, RUN>*)(to + swizzled(top, column) + row * 128), (const Vec<T, RUN>*)(from + i64(row) * PLANE), row < rows);
}

// The same from the tensor under the filter, where a pixel reads at LOWER + STEP · its coordinates + `tap`.
template <int COUNT, class From>
DEVICE void load_window(char* to, const From& from, Barrier& landed, u32 panel, int channel, Vec<short, 4> tap) {
    if constexpr (POINTWISE) load_plain<COUNT>(to, from, landed, panel, channel);
    else {
        Vec<int, 4> at = coordinates(panel * 64);
        at = {LOWER_W + STEP_W * at[0], LOWER_H + STEP_H * at[1], LOWER_D + STEP_D * at[2], at[3]};
        load_pixels<DIMS>(to, from, landed, channel, at, tap);
    }
}
