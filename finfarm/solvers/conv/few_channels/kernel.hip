// Direct convolution where a group has too few channels on one side to fill a matrix product's tile.
//
// A thread makes OUTS target channels of a unit: a strip of columns in one step of rows. It walks over the
// source rows that reach the unit, VEC channels at a time, and takes each row's weights from shared memory.
// In backward weights it keeps one row of OUTS × VEC filters instead, and walks over units.
//
// A block is LANES threads along the bundles (of OUTS channels) times PARTS along the units.

#include "conv/lanes.h"
#include "conv/window.h"

using Deep = Axis<AXIS_D>;
using Down = Axis<AXIS_H>;
constexpr u32 BUNDLES = GROUPS * TARGET_CHANNELS / OUTS, STEPS_H = (TARGET_H + Down::up - 1) / Down::up;
constexpr u32 UNITS = u32(N) * TARGET_D * STEPS_H * STRIPS;
constexpr int FILTER_ROWS = SOURCE_CHANNELS / VEC * Deep::taps * Down::taps;

struct Unit {
    int column, step, depth, n;

    DEVICE Unit(u32 index) {
        column = take(index, STRIPS) * STRIP, step = take(index, STEPS_H), depth = take(index, TARGET_D), n = index;
    }

    // The source row that is `row` below the unit's first, in the plane that a tap reaches.
    DEVICE void read(Window& window, const T* channel, int tap_d, int row) const {
        const int stretched = depth * Deep::down + Deep::offset + tap_d * Deep::dilation, d = stretched / Deep::up;
        const int h = step * Down::down + CORNER_H + row, w = column * Across::down + CORNER_W;
        const bool inside = (stretched % Deep::up == 0) & (u32(d) < SOURCE_D) & (u32(h) < SOURCE_H);
        const Index pixel = (Index(d) * SOURCE_H + h) * SOURCE_W + w;
        window.read(channel + (n * SOURCE_IMAGE + pixel * SOURCE_PIXEL), w, inside);
    }

    DEVICE T* strip(T* channel, int row) const {
        const Index pixel = (Index(depth) * TARGET_H + step * Down::up + row) * TARGET_W + column * Across::up;
        return channel + (n * TARGET_IMAGE + pixel * TARGET_PIXEL);
    }
};

// A filter row is (source channels, tap in depth, tap in height), the last changing fastest.
struct FilterRow {
    int tap_h, tap_d, channel;

    DEVICE FilterRow(u32 index) {
        tap_h = take(index, Down::taps), tap_d = take(index, Deep::taps), channel = index * VEC;
    }

    DEVICE Index weight(u32 bundle, int out, int v, int stored_w) const {
        const u32 target = bundle * OUTS + out;
        const int tap = (Deep::stored(tap_d) * Down::taps + Down::stored(tap_h)) * Across::taps + stored_w;
        return target / TARGET_CHANNELS * FILTER_GROUP + target % TARGET_CHANNELS * FILTER_TARGET +
               (channel + v) * FILTER_SOURCE + tap * FILTER_TAP;
    }
};

// The filters lie in shared memory as [filter row][lane][tap][source channel][target channel].
DEVICE void stage(const T* filters, u32 first_bundle) {
    constexpr u32 USED = Across::taps * VEC * OUTS;
    _Pragma("unroll 4") for (u32 i = threadIdx.x; i < FILTER_ROWS * LANES * USED; i += THREADS) {
        u32 rest = i;
        const int tap = take(rest, Across::taps), row = take(rest, FILTER_ROWS), v = take(rest, VEC);
        const int out = take(rest, OUTS), lane = rest;
        if (first_bundle + lane < BUNDLES)
            ((float*)dynamic_shared())[(row * LANES + lane) * ROW_PITCH + (tap * VEC + v) * OUTS + out] =
                filters[FilterRow(row).weight(first_bundle + lane, out, v, tap)];
    }
    __syncthreads();
}

DEVICE void convolve(const Unit& unit, const T* source, T* target) {
    // Without a stride to undo, only every `dilation`th row is reached.
    constexpr int GAP = Down::up == 1 ? Down::dilation : 1, ROWS = (WINDOW_ROWS - 1) / GAP + 1;
    constexpr int VISITS = SOURCE_CHANNELS / VEC * Deep::taps * ROWS;
    float sums[Down::up][OUTS / TARGET_VEC][TARGETS][TARGET_VEC] = {};
    Window next;
    auto request = [&](u32 visit) {
        const int row = take(visit, ROWS) * GAP, tap_d = take(visit, Deep::taps);
        unit.read(next, source + visit * VEC * SOURCE_CHANNEL, tap_d, row);
    };
    request(0);
    _Pragma("unroll 1") for (u32 visit = 0; visit < VISITS; visit++) {
        float window[SPAN][VEC];
        next.widen(window);
        if (visit + 1 < VISITS) request(visit + 1);
        UNROLL for (int u = 0; u < Down::up; u++) {
            const int reach = int(visit % ROWS) * GAP * Down::up - u * Down::down - Down::offset;
            if (Down::up > 1 && (reach % Down::dilation || u32(reach / Down::dilation) >= Down::taps)) continue;
            const int filter_row = visit / ROWS * Down::taps + reach / Down::dilation;
            const float* weights = (const float*)dynamic_shared() + (filter_row * LANES + own_lane()) * ROW_PITCH;
            for_each_term([&](int t, int j, int s) {
                UNROLL for (int i = 0; i < VEC * OUTS; i++) {
                    const int at = s * VEC * OUTS + i, out = i % OUTS;
                    const float weight = load<4>(weights + at / 4 * 4)[at % 4];
                    sums[u][out / TARGET_VEC][t][out % TARGET_VEC] += weight * window[j][i / OUTS];
                }
            });
        }
    }
    UNROLL for (int u = 0; u < Down::up; u++)
        UNROLL for (int out = 0; out < OUTS; out += TARGET_VEC)
            if (TARGET_H % Down::up == 0 || unit.step * Down::up + u < TARGET_H)
                Strip::write(unit.strip(target + out * TARGET_CHANNEL, u), unit.column * Across::up,
                             sums[u][out / TARGET_VEC]);
}

DEVICE void correlate(const Unit& unit, const FilterRow& row, const T* source, T* target,
                      float (&sums)[OUTS][Across::taps][VEC]) {
    Window x;
    Strip dy[OUTS / TARGET_VEC];
    unit.read(x, source + row.channel * SOURCE_CHANNEL, row.tap_d, row.tap_h * Down::dilation);
    UNROLL for (int out = 0; out < OUTS; out += TARGET_VEC)
        dy[out / TARGET_VEC].read(unit.strip(target + out * TARGET_CHANNEL, 0), unit.column, true);
    float window[SPAN][VEC], strip[TARGETS][TARGET_VEC];
    x.widen(window);
    UNROLL for (int out = 0; out < OUTS; out += TARGET_VEC) {
        dy[out / TARGET_VEC].widen(strip);
        for_each_term([&](int t, int j, int s) {
            UNROLL for (int i = 0; i < TARGET_VEC * VEC; i++)
                sums[out + i / VEC][s][i % VEC] += strip[t][i / VEC] * window[j][i % VEC];
        });
    }
}

KERNEL BOUNDS(THREADS, 1)
finfarm_conv_few_channels(const T* sources, Weight* filters, T* targets) {
    u32 split = blockIdx.x;
    const FilterRow row(take(split, WEIGHT_GRADIENT ? FILTER_ROWS : 1));
    const u32 first_bundle = take(split, (BUNDLES + LANES - 1) / LANES) * LANES, bundle = first_bundle + own_lane();
    const bool working = own_lane() < LANES && own_part() < PARTS && bundle < BUNDLES;
    sources += Index(bundle * OUTS / TARGET_CHANNELS) * SOURCE_CHANNELS * SOURCE_CHANNEL;
    targets += Index(bundle) * OUTS * TARGET_CHANNEL;
    await_earlier();
#if WEIGHT_GRADIENT
    float sums[OUTS][Across::taps][VEC] = {};
    if (working)
        _Pragma("unroll 1") for (u32 unit = split * PARTS + own_part(); unit < UNITS; unit += SPLITS * PARTS)
            correlate(unit, row, sources, targets, sums);
    UNROLL for (int out = 0; out < OUTS; out++)
        add_parts(sums[out], [&](int lane, int s, int v, float total) {
            if (first_bundle + lane < BUNDLES)
                filters[split * GROUPS * i64(FILTER_GROUP) + row.weight(first_bundle + lane, out, v, s)] = total;
        });
#else
    stage(filters, first_bundle);
    if (const u32 unit = split * PARTS + own_part(); working && unit < UNITS) convolve(unit, sources, targets);
#endif
}
