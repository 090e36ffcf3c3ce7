// Where a tile's pixels lie in the result, and the source pixels that they read in its patch. patch.py has the sizes.

// Along one axis, target t reads source t·STRIDE + tap·DILATION − PAD. A patch holds PHASES runs of `length` sources
// that are STRIDE apart, and tap f reads run f % PHASES. So neighbouring targets read neighbours in the patch, and a
// stride or a dilation loads no pixels that it skips. Neighbours are PITCH elements apart in shared memory.
template <u32 SOURCES, u32 TARGETS, u32 TAPS, u32 STRIDE, u32 DILATION, int PAD, u32 TILE, u32 PHASES, u32 PITCH> struct Axis {
    static constexpr u32 sources = SOURCES, targets = TARGETS, taps = TAPS, tile = TILE, pitch = PITCH;
    static constexpr u32 tiles = ceil_div(TARGETS, TILE), shift = PHASES * DILATION / STRIDE;
    static constexpr u32 length = TILE + (TAPS - 1) / PHASES * shift, extent = PHASES * length;

    static DEVICE u32 source(u32 first_target, u32 index) {
        return (first_target + index % length) * STRIDE + index / length * DILATION - PAD;
    }
    static DEVICE u32 index_of_tap(u32 tap) { return tap % PHASES * length + tap / PHASES * shift; }
};

// From the innermost outwards. The batch is an axis with one tap.
template <class Visit> DEVICE void each_axis(Visit visit) {
    visit(Axis<AXIS_W>()), visit(Axis<AXIS_H>()), visit(Axis<AXIS_D>()), visit(Axis<AXIS_N>());
}

// Returns number % base, and divides `number` by `base`.
DEVICE u32 pop_digit(u32& number, u32 base) {
    const u32 digit = number % base;
    number /= base;
    return digit;
}

struct Pixel {
    u32 number = 0;  // in its tensor
    u32 place = 0;   // its offset in the patch
    bool inside = true;
};

DEVICE Pixel source_pixel(u32 tile, u32 index) {
    Pixel pixel;
    u32 scale = 1;
    each_axis([&](auto axis) {
        const u32 i = pop_digit(index, axis.extent), at = axis.source(pop_digit(tile, axis.tiles) * axis.tile, i);
        pixel.number += at * scale, pixel.place += i * axis.pitch, pixel.inside &= at < axis.sources;
        scale *= axis.sources;
    });
    return pixel;
}

// Its `place` is that of the source pixel under its first tap.
DEVICE Pixel target_pixel(u32 tile, u32 row) {
    Pixel pixel;
    u32 scale = 1;
    each_axis([&](auto axis) {
        const u32 i = pop_digit(row, axis.tile), at = pop_digit(tile, axis.tiles) * axis.tile + i;
        pixel.number += at * scale, pixel.place += i * axis.pitch, pixel.inside &= at < axis.targets;
        scale *= axis.targets;
    });
    return pixel;
}

DEVICE u32 tap_offset(u32 tap) {
    u32 offset = 0;
    each_axis([&](auto axis) { offset += axis.index_of_tap(pop_digit(tap, axis.taps)) * axis.pitch; });
    return offset;
}
