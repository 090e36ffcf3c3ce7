// The pixels that a product covers: BATCH images of PIXEL_GRID_D × PIXEL_GRID_H × PIXEL_GRID_W, divided into panels.
//
// A panel has 64 pixels and LINE channels; or, if PIXELS_ARE_TERMS, LINE pixels and 64 channels. It normally continues
// from one image into the next. With PLANAR, each image is padded to whole lines of LINE pixels instead, so that TMA can
// read a channels-first tensor in place.

constexpr u32 PLANE = PIXEL_GRID_D * PIXEL_GRID_H * PIXEL_GRID_W, PIXELS = u32(BATCH) * PLANE;
constexpr u32 PANEL_LINES = PIXELS_ARE_TERMS ? 1 : 64 / LINE, IMAGE_LINES = ceil_div(PLANE, LINE);
constexpr u32 PIXEL_PANELS = ceil_div(PLANAR ? BATCH * IMAGE_LINES : ceil_div(PIXELS, LINE), PANEL_LINES);

// The number of a panel's i-th pixel. It is PIXELS or more if that is padding.
DEVICE u32 pixel_at(u32 panel, u32 i) {
    if (!PLANAR) return panel * (PANEL_LINES * LINE) + i;
    const u32 line = panel * PANEL_LINES + i / LINE, in_image = line % IMAGE_LINES * LINE + i % LINE;
    return in_image < PLANE ? line / IMAGE_LINES * PLANE + in_image : PIXELS;
}

// (w, h, d, n)
DEVICE Vec<int, 4> coordinates(u32 pixel) {
    constexpr u32 W = PIXEL_GRID_W, H = PIXEL_GRID_H, D = PIXEL_GRID_D;
    return {int(pixel % W), int(pixel / W % H), int(pixel / (W * H) % D), int(pixel / PLANE)};
}

// Calls visit(byte offset in the panel, x, y, z) for each TMA box of a panel, in a tensor that has exactly the grid's
// pixels. A channels-first tensor needs PLANAR, or planes that are whole lines.
template <bool CHANNELS_FIRST, class Visit> DEVICE void for_each_box(u32 panel, int channel, Visit visit) {
    constexpr int BOXES = CHANNELS_FIRST == PIXELS_ARE_TERMS ? 1 : 64 / LINE;
    UNROLL for (int box = 0; box < BOXES; box++) {
        const u32 line = panel * PANEL_LINES + box;
        if (CHANNELS_FIRST) visit(box * PANEL / BOXES, line % IMAGE_LINES * LINE, channel, line / IMAGE_LINES);
        else visit(box * PANEL / BOXES, channel + box * LINE, pixel_at(panel, 0), 0);
    }
}

// Loads a panel from such a tensor, which has COUNT channels.
template <int COUNT, bool CHANNELS_FIRST>
DEVICE void load_plain(char* to, const TensorMap& map, Barrier& barrier, u32 panel, int channel) {
    for_each_box<CHANNELS_FIRST>(panel, channel, [&](int at, int x, int y, int z) { load_box(to + at, map, barrier, x, y, z); });
}

// The same with copy_async, for a 16-bit channels-first tensor whose planes are whole 8-byte runs.
template <int COUNT, bool> DEVICE void load_plain(char* to, T* tensor, Barrier&, u32 panel, int channel) {
    constexpr u32 RUN = PLANE % 8 ? 4 : 8, RUNS_PER_ROW = 64 / RUN, ROW_STEP = 128 / RUNS_PER_ROW;
    const u32 top = threadIdx.x % 128 / RUNS_PER_ROW, column = threadIdx.x % RUNS_PER_ROW * RUN, pixel = panel * 64 + column;
    const T* from = tensor + (i64(pixel / PLANE) * COUNT + channel + top) * PLANE + pixel % PLANE;
    const int rows = pixel < PIXELS ? COUNT - channel - top : 0;
    UNROLL for (int row = 0; row < 64; row += ROW_STEP)
        copy_async((Vec<T, RUN>*)(to + swizzled(top, column) + row * 128), (const Vec<T, RUN>*)(from + i64(row) * PLANE),
                   row < rows);
}

// The same from the tensor that the filter slides over, where a pixel reads at LOWER + STEP · its coordinates + `tap`.
// That tensor is channels-last, unless POINTWISE.
template <int COUNT, bool CHANNELS_FIRST, class From>
DEVICE void load_window(char* to, const From& from, Barrier& barrier, u32 panel, int channel, Vec<short, 4> tap) {
    if constexpr (POINTWISE) load_plain<COUNT, CHANNELS_FIRST>(to, from, barrier, panel, channel);
    else
        for_each_box<false>(panel, channel, [&](int offset, int c, u32 pixel, int) {
            Vec<int, 4> at = coordinates(pixel);
            at = {LOWER_W + STEP_W * at[0], LOWER_H + STEP_H * at[1], LOWER_D + STEP_D * at[2], at[3]};
            load_pixels<DIMS>(to + offset, from, barrier, c, at, tap);
        });
}
