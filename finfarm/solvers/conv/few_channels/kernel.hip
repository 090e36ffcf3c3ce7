// Direct convolution where a group has too few channels on one side to fill a matrix tile.
//
// A thread computes OUTS target channels of a unit: a strip of columns in one step of rows. It loops over the source
// rows that the unit reads, VEC channels at a time, and reads each row's weights from shared memory. In backward
// weights it accumulates one row of OUTS × VEC filters instead, and loops over units.
//
// A block is LANES threads along the channel tiles (of OUTS channels) times PARTS along the units.

#include "block_order.h"
#include "conv/thread_layout.h"
#include "conv/window.h"

using AxisD = Axis<AXIS_D>;
using AxisH = Axis<AXIS_H>;
constexpr u32 CHANNEL_TILES = GROUPS * TARGET_CHANNELS / OUTS, STEPS_H = (TARGET_H + AxisH::up - 1) / AxisH::up;
constexpr u32 UNITS = u32(N) * TARGET_D * STEPS_H * STRIPS;
constexpr int FILTER_ROWS = SOURCE_CHANNELS / VEC * AxisD::taps * AxisH::taps;

struct Unit {
    int column, step, depth, n;

    DEVICE Unit(u32 index) {
        column = pop_digit(index, STRIPS) * STRIP, step = pop_digit(index, STEPS_H), depth = pop_digit(index, TARGET_D), n = index;
    }

    // The source row that is `row` below the unit's first, in the plane that a tap reaches.
    DEVICE void read(Window& window, const T* channel, int tap_d, int row) const {
        const int stretched = depth * AxisD::down + AxisD::offset + tap_d * AxisD::dilation, d = stretched / AxisD::up;
        const int h = step * AxisH::down + CORNER_H + row, w = column * AxisW::down + CORNER_W;
        const bool inside = (stretched % AxisD::up == 0) & (u32(d) < SOURCE_D) & (u32(h) < SOURCE_H);
        const Index pixel = (Index(d) * SOURCE_H + h) * SOURCE_W + w;
        window.read(channel + (n * SOURCE_IMAGE + pixel * SOURCE_PIXEL), w, inside);
    }

    DEVICE T* strip(T* channel, int row) const {
        const Index pixel = (Index(depth) * TARGET_H + step * AxisH::up + row) * TARGET_W + column * AxisW::up;
        return channel + (n * TARGET_IMAGE + pixel * TARGET_PIXEL);
    }
};

// A filter row is (source channels, tap in depth, tap in height), the last changing fastest.
struct FilterRow {
    int tap_h, tap_d, channel;

    DEVICE FilterRow(u32 index) {
        tap_h = pop_digit(index, AxisH::taps), tap_d = pop_digit(index, AxisD::taps), channel = index * VEC;
    }

    DEVICE Index weight(u32 channel_tile, int out, int v, int stored_w) const {
        const u32 target = channel_tile * OUTS + out;
        const int tap = (AxisD::stored(tap_d) * AxisH::taps + AxisH::stored(tap_h)) * AxisW::taps + stored_w;
        return target / TARGET_CHANNELS * FILTER_GROUP + target % TARGET_CHANNELS * FILTER_TARGET +
               (channel + v) * FILTER_SOURCE + tap * FILTER_TAP;
    }
};

// The filters lie in shared memory as [filter row][lane][tap][source channel][target channel].
DEVICE void stage(const T* filters, u32 first_tile) {
    constexpr u32 USED = AxisW::taps * VEC * OUTS;
    _Pragma("unroll 4") for (u32 i = threadIdx.x; i < FILTER_ROWS * LANES * USED; i += THREADS) {
        u32 rest = i;
        const int tap = pop_digit(rest, AxisW::taps), row = pop_digit(rest, FILTER_ROWS), v = pop_digit(rest, VEC);
        const int out = pop_digit(rest, OUTS), lane = rest;
        if (first_tile + lane < CHANNEL_TILES)
            ((float*)dynamic_shared())[(row * LANES + lane) * ROW_PITCH + (tap * VEC + v) * OUTS + out] =
                filters[FilterRow(row).weight(first_tile + lane, out, v, tap)];
    }
    __syncthreads();
}

// finish(piece, address) applies the epilogue.
template <class Finish> DEVICE void convolve(const Unit& unit, const T* source, T* target, Finish finish) {
    // Without upsampling, only every `dilation`th row is read.
    constexpr int GAP = AxisH::up == 1 ? AxisH::dilation : 1, ROWS = (WINDOW_ROWS - 1) / GAP + 1;
    constexpr int ROW_READS = SOURCE_CHANNELS / VEC * AxisD::taps * ROWS;
    float sums[AxisH::up][OUTS / TARGET_VEC][TARGETS][TARGET_VEC] = {};
    Window next;
    auto load_global = [&](u32 index) {
        const int row = pop_digit(index, ROWS) * GAP, tap_d = pop_digit(index, AxisD::taps);
        unit.read(next, source + index * VEC * SOURCE_CHANNEL, tap_d, row);
    };
    load_global(0);
    _Pragma("unroll 1") for (u32 index = 0; index < ROW_READS; index++) {
        float window[SPAN][VEC];
        next.widen(window);
        if (index + 1 < ROW_READS) load_global(index + 1);
        UNROLL for (int u = 0; u < AxisH::up; u++) {
            const int reach = int(index % ROWS) * GAP * AxisH::up - u * AxisH::down - AxisH::offset;
            if (AxisH::up > 1 && (reach % AxisH::dilation || u32(reach / AxisH::dilation) >= AxisH::taps)) continue;
            const int filter_row = index / ROWS * AxisH::taps + reach / AxisH::dilation;
            const float* weights = (const float*)dynamic_shared() + (filter_row * LANES + channel_index()) * ROW_PITCH;
            for_each_term([&](int t, int j, int s) {
                UNROLL for (int i = 0; i < VEC * OUTS; i++) {
                    const int at = s * VEC * OUTS + i, out = i % OUTS;
                    const float weight = load<4>(weights + at / 4 * 4)[at % 4];
                    sums[u][out / TARGET_VEC][t][out % TARGET_VEC] += weight * window[j][i / OUTS];
                }
            });
        }
    }
    UNROLL for (int u = 0; u < AxisH::up; u++)
        UNROLL for (int out = 0; out < OUTS; out += TARGET_VEC)
            if (TARGET_H % AxisH::up == 0 || unit.step * AxisH::up + u < TARGET_H) {
                T* to = unit.strip(target + out * TARGET_CHANNEL, u);
                Strip::write(to, unit.column * AxisW::up, sums[u][out / TARGET_VEC],
                             [&](const auto& piece, Index distance) { return finish(piece, to + distance); });
            }
}

DEVICE void correlate(const Unit& unit, const FilterRow& row, const T* source, T* target,
                      float (&sums)[OUTS][AxisW::taps][VEC]) {
    Window x;
    Strip dy[OUTS / TARGET_VEC];
    unit.read(x, source + row.channel * SOURCE_CHANNEL, row.tap_d, row.tap_h * AxisH::dilation);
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
finfarm_conv_few_channels(const T* sources, Weight* filters, T* targets EPILOGUE_PARAMETERS) {
    const Epilogue epilogue{EPILOGUE_ARGUMENTS};
    const T* y = targets;
    u32 split = block_in_cache_order();
    const FilterRow row(pop_digit(split, WEIGHT_GRADIENT ? FILTER_ROWS : 1));
    const u32 first_tile = pop_digit(split, (CHANNEL_TILES + LANES - 1) / LANES) * LANES;
    const u32 channel_tile = first_tile + channel_index();
    const bool working = channel_index() < LANES && pixel_index() < PARTS && channel_tile < CHANNEL_TILES;
    sources += Index(channel_tile * OUTS / TARGET_CHANNELS) * SOURCE_CHANNELS * SOURCE_CHANNEL;
    targets += Index(channel_tile) * OUTS * TARGET_CHANNEL;
    await_earlier();
#if WEIGHT_GRADIENT
    float sums[OUTS][AxisW::taps][VEC] = {};
    if (working)
        _Pragma("unroll 1") for (u32 unit = split * PARTS + pixel_index(); unit < UNITS; unit += SPLITS * PARTS)
            correlate(unit, row, sources, targets, sums);
    UNROLL for (int out = 0; out < OUTS; out++)
        reduce_parts(sums[out], [&](int lane, int s, int v, float total) {
            if (first_tile + lane < CHANNEL_TILES)
                filters[split * GROUPS * i64(FILTER_GROUP) + row.weight(first_tile + lane, out, v, s)] = total;
        });
#else
    epilogue.prefetch_bias();
    stage(filters, first_tile);
    if (const u32 unit = split * PARTS + pixel_index(); working && unit < UNITS)
        convolve(unit, sources, targets, [&](const auto& piece, const T* at) { return epilogue.apply_at(piece, at - y); });
#endif
}
