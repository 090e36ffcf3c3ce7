// The pixels that a product covers: BATCH images of PIXEL_GRID_D × PIXEL_GRID_H × PIXEL_GRID_W, in panels of 64.
//
// A panel normally continues from one image into the next. With PLANAR, the tensors are channels-first and read in
// place, so a panel's rows are channels and each image starts a new panel.

constexpr u32 PLANE = PIXEL_GRID_D * PIXEL_GRID_H * PIXEL_GRID_W, PIXELS = u32(BATCH) * PLANE;
constexpr u32 PANELS_PER_IMAGE = ceil_div(PLANE, 64);
constexpr u32 PIXEL_PANELS = PLANAR ? BATCH * PANELS_PER_IMAGE : ceil_div(PIXELS, 64);

// (w, h, d, n)
DEVICE Vec<int, 4> coordinates(u32 pixel) {
    return {int(pixel % PIXEL_GRID_W), int(pixel / PIXEL_GRID_W % PIXEL_GRID_H), int(pixel / (PIXEL_GRID_W * PIXEL_GRID_H) % PIXEL_GRID_D),
            int(pixel / PLANE)};
}

// 64 channels of a panel's pixels, from a tensor that has COUNT channels and exactly the grid's pixels.
template <int COUNT> DEVICE void load_plain(char* to, const TensorMap& map, Barrier& barrier, u32 panel, int channel) {
    if (PLANAR) load_box(to, map, barrier, panel % PANELS_PER_IMAGE * 64, channel, panel / PANELS_PER_IMAGE);
    else load_box(to, map, barrier, channel, panel * 64, 0);
}

// Gathered from a channels-first tensor whose planes are whole 8-byte runs. The panel's rows are channels.
template <int COUNT> DEVICE void load_plain(char* to, T* tensor, Barrier&, u32 panel, int channel) {
    constexpr u32 RUN = PLANE % 8 ? 4 : 8, RUNS_PER_ROW = 64 / RUN, ROW_STEP = 128 / RUNS_PER_ROW;
    const u32 top = threadIdx.x % 128 / RUNS_PER_ROW, column = threadIdx.x % RUNS_PER_ROW * RUN, pixel = panel * 64 + column;
    const T* from = tensor + (i64(pixel / PLANE) * COUNT + channel + top) * PLANE + pixel % PLANE;
    const int rows = pixel < PIXELS ? COUNT - channel - top : 0;
    UNROLL for (int row = 0; row < 64; row += ROW_STEP)
        copy_async((Vec<T, RUN>*)(to + swizzled(top, column) + row * 128), (const Vec<T, RUN>*)(from + i64(row) * PLANE), row < rows);
}

// The same from the tensor that the filter slides over, where a pixel reads at LOWER + STEP · its coordinates + `tap`.
template <int COUNT, class From>
DEVICE void load_window(char* to, const From& from, Barrier& barrier, u32 panel, int channel, Vec<short, 4> tap) {
    if constexpr (POINTWISE) load_plain<COUNT>(to, from, barrier, panel, channel);
    else {
        Vec<int, 4> at = coordinates(panel * 64);
        at = {LOWER_W + STEP_W * at[0], LOWER_H + STEP_H * at[1], LOWER_D + STEP_D * at[2], at[3]};
        load_pixels<DIMS>(to, from, barrier, channel, at, tap);
    }
}
