// The pixels that a product covers: PIXELS in all, in images of PLANE = PIXEL_GRID_D × PIXEL_GRID_H × PIXEL_GRID_W.
//
// A panel has 64 pixels and LINE channels; or, if PIXELS_ARE_TERMS, LINE pixels and 64 channels. It normally continues
// from one image into the next. With PLANAR, each image is padded to whole lines of LINE pixels instead, so that TMA can
// read a channels-first tensor in place.

constexpr u32 PANEL_LINES = PIXELS_ARE_TERMS ? 1 : 64 / LINE;
#define IMAGE_LINES u32(ceil_div(PLANE, LINE))

// The number of a panel's i-th pixel. It is PIXELS or more if that is padding.
DEVICE u32 pixel_at(Sizes sizes, u32 panel, u32 i) {
    if (!PLANAR) return panel * (PANEL_LINES * LINE) + i;
    const u32 line = panel * PANEL_LINES + i / LINE, in_image = line % IMAGE_LINES * LINE + i % LINE;
    return in_image < PLANE ? line / IMAGE_LINES * PLANE + in_image : PIXELS;
}

// (w, h, d, n)
DEVICE Vec<int, 4> coordinates(Sizes sizes, u32 pixel) {
    const u32 d = DIMS == 3 ? pixel / PIXEL_GRID_AREA % PIXEL_GRID_D : 0;
    return {int(pixel % PIXEL_GRID_W), int(pixel / PIXEL_GRID_W % PIXEL_GRID_H), int(d), int(pixel / PLANE)};
}

// Calls visit(byte offset in the panel, x, y, z) for each TMA box of a panel, in a tensor that has exactly the grid's
// pixels. A channels-first tensor needs PLANAR, or planes that are whole lines.
template <bool CHANNELS_FIRST, class Visit> DEVICE void for_each_box(Sizes sizes, u32 panel, int channel, Visit visit) {
    constexpr int BOXES = CHANNELS_FIRST == PIXELS_ARE_TERMS ? 1 : 64 / LINE;
    UNROLL for (int box = 0; box < BOXES; box++) {
        const u32 line = panel * PANEL_LINES + box;
        if (CHANNELS_FIRST) visit(box * PANEL / BOXES, line % IMAGE_LINES * LINE, channel, line / IMAGE_LINES);
        else visit(box * PANEL / BOXES, channel + box * LINE, pixel_at(sizes, panel, 0), 0);
    }
}

// Loads a panel from such a tensor, which has COUNT channels.
template <int COUNT, bool CHANNELS_FIRST>
DEVICE void load_plain(Sizes sizes, char* to, const TensorMap& map, Barrier& barrier, u32 panel, int channel) {
    auto load = [&](int at, int x, int y, int z) { load_box(to + at, map, barrier, x, y, z); };
    for_each_box<CHANNELS_FIRST>(sizes, panel, channel, load);
}

#if !DYNAMIC
// The same with copy_async, for a 16-bit channels-first tensor whose planes are whole 8-byte runs.
template <int COUNT, bool> DEVICE void load_plain(Sizes, char* to, T* tensor, Barrier&, u32 panel, int channel) {
    constexpr u32 RUN = PLANE % 8 ? 4 : 8, RUNS_PER_ROW = 64 / RUN, ROW_STEP = 128 / RUNS_PER_ROW;
    const u32 top = threadIdx.x % 128 / RUNS_PER_ROW, column = threadIdx.x % RUNS_PER_ROW * RUN, pixel = panel * 64 + column;
    const T* from = tensor + (i64(pixel / PLANE) * COUNT + channel + top) * PLANE + pixel % PLANE;
    const int rows = pixel < PIXELS ? COUNT - channel - top : 0;
    UNROLL for (int row = 0; row < 64; row += ROW_STEP)
        copy_async((Vec<T, RUN>*)(to + swizzled(top, column) + row * 128), (const Vec<T, RUN>*)(from + i64(row) * PLANE),
                   row < rows);
}
#endif

// The same from the tensor that the filter slides over, where a pixel reads at LOWER + STEP · its coordinates + `tap`.
// That tensor is channels-last, unless POINTWISE.
template <int COUNT, bool CHANNELS_FIRST, class From>
DEVICE void load_window(Sizes sizes, char* to, const From& from, Barrier& barrier, u32 panel, int channel, Vec<short, 4> tap) {
    if constexpr (POINTWISE) load_plain<COUNT, CHANNELS_FIRST>(sizes, to, from, barrier, panel, channel);
    else
        for_each_box<false>(sizes, panel, channel, [&](int offset, int c, u32 pixel, int) {
            Vec<int, 4> at = coordinates(sizes, pixel);
            at = {LOWER_W + STEP_W * at[0], LOWER_H + STEP_H * at[1], LOWER_D + STEP_D * at[2], at[3]};
            load_pixels<DIMS>(to + offset, from, barrier, c, at, tap);
        });
}
