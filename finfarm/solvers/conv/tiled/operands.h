// A convolution's tensors as the operands of a matrix product.
//
// An operand's element lies at the sum of two locations: a fixed one for its row or column of the target, and a
// moving one for its term of the sum. NEXT_FIXED and NEXT_MOVING are the distances between neighbouring locations
// of a step, or 0 where they vary or are not constants. Its SIZE is always a multiple of MULTIPLE. Source and
// target are as in axis.h.
//
//   forward, backward data:  Filters (channel) × Patches (pixel), over the source's channels and the taps
//   backward weights:        Gradients (channel) × Taps (a filter's element), over the pixels

#include "conv/axis.h"

struct Location {
    Index offset = 0;
    int at[3] = {};  // along depth, height and width
    bool valid = true;
};

#if DYNAMIC
DEVICE int pop_digit(u32& number, Divisor base) {
    const u32 digit = number % base;
    number = number / base;
    return digit;
}
#endif

template <int ID, class V> DEVICE constexpr V of_axis(V depth, V height, V width) {
    return ID == 0 ? depth : ID == 1 ? height : width;
}

// An axis with its sizes, its strides in the three tensors, and whether any tap may reach into the padding.
template <int ID, class Base> struct Side : Base {
    EMPTY_IF_STATIC Sizes sizes;
    static constexpr int id = ID;
    SIZED int sources = of_axis<ID, int>(SOURCE_SIZES), targets = of_axis<ID, int>(TARGET_SIZES);
    SIZED Divisor steps = of_axis<ID, Divisor>(STEP_COUNTS);
    SIZED Index source_step = of_axis<ID, Index>(SOURCE_STEPS), target_step = of_axis<ID, Index>(TARGET_STEPS);
    static constexpr Index filter_step = of_axis<ID, Index>(FILTER_STEPS);
    static constexpr bool padded = of_axis<ID, bool>(PADDED_AXES);

    DEVICE Side(Sizes given) : sizes(given) {}
};

using Width = Side<2, Axis<AXIS_W>>;

template <class Visit> DEVICE void for_each_axis(Sizes sizes, Visit visit) {
    visit(Width(sizes)), visit(Side<1, Axis<AXIS_H>>(sizes)), visit(Side<0, Axis<AXIS_D>>(sizes));
}

// The targets that are equal modulo the stride, in backward data. Only every `period`th tap reaches them, so
// with a product for each phase no zero is multiplied. The other directions have one phase.
struct Phase {
    int remainder[3], first_tap[3], taps[3], first_source[3];
    u32 inverse[3];  // 2³¹ / taps, rounded up

    DEVICE Phase(Sizes sizes, u32 index) {
        for_each_axis(sizes, [&](auto axis) {
            const int a = axis.id, stretched = (remainder[a] = pop_digit(index, axis.up)) * axis.down + axis.offset;
            first_tap[a] = axis.taps;
            UNROLL for (int tap = 0; tap < lesser(axis.period, axis.taps); tap++)
                if ((stretched + tap * axis.dilation) % axis.up == 0) first_tap[a] = tap;
            taps[a] = (axis.taps - first_tap[a] + axis.period - 1) / axis.period;
            first_source[a] = (stretched + first_tap[a] * axis.dilation) / axis.up;
            inverse[a] = 0x7fffffffu / greater(taps[a], 1) + 1;
        });
    }

    DEVICE u32 terms(Sizes sizes) const {
        return WEIGHT_GRADIENT ? PIXELS : ceil_div(SOURCE_CHANNELS, CHUNK) * CHUNK * taps[0] * taps[1] * taps[2];
    }

    template <class A> DEVICE int take_tap(u32& number, A axis) const {
        if (axis.taps <= axis.period) return 0;
        if (axis.up == 1) return pop_digit(number, axis.taps);
        const u32 rest = u64(2 * number) * inverse[axis.id] >> 32, digit = number - rest * taps[axis.id];
        number = rest;
        return digit;
    }
};

DEVICE bool in_source(Sizes sizes, const Location& one, const Location& other) {
    bool inside = true;
    for_each_axis(sizes, [&](auto axis) {
        inside &= !axis.padded || u32(one.at[axis.id] + other.at[axis.id]) < axis.sources;
    });
    return inside;
}

// The corner of a pixel's patch in the source.
DEVICE Location patch(Sizes sizes, u32 pixel, const Phase& phase) {
    Location location;
    if (POINTWISE) location.offset = pop_digit(pixel, PLANE) * Width(sizes).source_step;
    else for_each_axis(sizes, [&](auto axis) {
        location.at[axis.id] = pop_digit(pixel, axis.steps) * axis.down + phase.first_source[axis.id];
        location.offset += location.at[axis.id] * axis.source_step;
    });
    location.offset += Index(pixel) * SOURCE_IMAGE;
    return location;
}

DEVICE Location target_pixel(Sizes sizes, u32 pixel, const Phase& phase) {
    Location location;
    if (PHASES * CELLS == 1) location.offset = pop_digit(pixel, PLANE) * Width(sizes).target_step;
    else for_each_axis(sizes, [&](auto axis) {
        const int at = location.at[axis.id] = pop_digit(pixel, axis.steps) * axis.up + phase.remainder[axis.id];
        location.offset += at * axis.target_step;
        location.valid &= axis.targets % axis.up == 0 || at < axis.targets;
    });
    location.offset += Index(pixel) * TARGET_IMAGE;
    return location;
}

// With one tap and a stride, only the first phase has terms, and only it is launched. Each of its targets also writes
// the zeros of its stride × stride cell, so that whole cache lines are written. This locates one of a cell's CELLS.
DEVICE Location in_cell(Sizes sizes, u32 index, const Location& row, const Location& column) {
    Location location{row.offset + column.offset};
    if (CELLS > 1) for_each_axis(sizes, [&](auto axis) {
        const int within = pop_digit(index, axis.up);
        location.offset += within * axis.target_step;
        location.valid &= axis.targets % axis.up == 0 || row.at[axis.id] + column.at[axis.id] + within < axis.targets;
    });
    return location;
}

// Terms run over CHUNK channels, then the taps, then the chunks. Where a chunk fills a step, a step has one
// tap and one test for padding; and the next steps find the same channels in the cache.
struct Term {
    Location source, filter;

    DEVICE Term(Sizes sizes, int step, int term, const Phase& phase) {
        u32 number = CHUNK == DEPTH ? step : u32(step * DEPTH + term) / CHUNK;
        for_each_axis(sizes, [&](auto axis) {
            const int a = axis.id, tap = phase.take_tap(number, axis);
            source.at[a] = tap * (axis.period * axis.dilation / axis.up);
            source.offset += source.at[a] * axis.source_step;
            filter.offset += axis.stored(phase.first_tap[a] + tap * axis.period) * axis.filter_step;
        });
        const int channel = int(number) * CHUNK + (CHUNK == DEPTH ? term : u32(term) % CHUNK);
        source.offset += channel * SOURCE_CHANNEL;
        filter.offset += channel * FILTER_SOURCE;
        source.valid = filter.valid = SOURCE_CHANNELS % DEPTH == 0 || channel < SOURCE_CHANNELS;
    }
};

struct Filters {
    EMPTY_IF_STATIC Sizes sizes;
    static constexpr int SIZE = TARGET_CHANNELS, MULTIPLE = SIZE;
    static constexpr Index GROUP = FILTER_GROUP, NEXT_FIXED = FILTER_TARGET;
    static constexpr Index NEXT_MOVING = CHUNK == DEPTH ? FILTER_SOURCE : 0;
    DEVICE Location fixed(int channel, const Phase&) const { return {channel * FILTER_TARGET}; }
    DEVICE Location moving(int step, int term, const Phase& phase) const { return Term(sizes, step, term, phase).filter; }
    DEVICE bool inside(const Location&, const Location&) const { return true; }
    DEVICE Location target(int channel, const Phase&) const { return {channel * TARGET_CHANNEL}; }
};

struct Patches {
    EMPTY_IF_STATIC Sizes sizes;
    SIZED int SIZE = PIXELS;
    SIZED Index GROUP = SOURCE_CHANNELS * SOURCE_CHANNEL;
    static constexpr int MULTIPLE = PIXEL_MULTIPLE;
    static constexpr Index NEXT_FIXED = NEXT_SOURCE_PIXEL, NEXT_MOVING = CHUNK == DEPTH ? NEXT_SOURCE_CHANNEL : 0;
    DEVICE Location fixed(int pixel, const Phase& phase) const { return patch(sizes, pixel, phase); }
    DEVICE Location moving(int step, int term, const Phase& phase) const { return Term(sizes, step, term, phase).source; }
    DEVICE bool inside(const Location& fixed, const Location& moving) const { return in_source(sizes, fixed, moving); }
    DEVICE Location target(int pixel, const Phase& phase) const { return target_pixel(sizes, pixel, phase); }
};

DEVICE Location before_end(Sizes sizes, Location location, int pixel) {
    location.valid = PIXEL_MULTIPLE % DEPTH == 0 || pixel < PIXELS;
    return location;
}

struct Gradients {
    EMPTY_IF_STATIC Sizes sizes;
    static constexpr int SIZE = TARGET_CHANNELS, MULTIPLE = SIZE;
    SIZED Index GROUP = TARGET_CHANNELS * TARGET_CHANNEL;
    static constexpr Index NEXT_FIXED = NEXT_TARGET_CHANNEL, NEXT_MOVING = NEXT_TARGET_PIXEL;
    DEVICE Location fixed(int channel, const Phase&) const { return {channel * TARGET_CHANNEL}; }
    DEVICE Location moving(int step, int term, const Phase& phase) const {
        return before_end(sizes, target_pixel(sizes, step * DEPTH + term, phase), step * DEPTH + term);
    }
    DEVICE bool inside(const Location&, const Location&) const { return true; }
    DEVICE Location target(int channel, const Phase&) const { return {channel * FILTER_TARGET}; }
};

// A filter's elements are numbered in memory order.
struct Taps {
    EMPTY_IF_STATIC Sizes sizes;
    static constexpr int SIZE = FILTER_TARGET, MULTIPLE = SIZE;
    SIZED Index GROUP = SOURCE_CHANNELS * SOURCE_CHANNEL;
    static constexpr Index NEXT_FIXED = SIZE == SOURCE_CHANNELS ? NEXT_SOURCE_CHANNEL : 0, NEXT_MOVING = NEXT_SOURCE_PIXEL;
    DEVICE Location fixed(int element, const Phase&) const {
        if (SIZE == SOURCE_CHANNELS) return {element * SOURCE_CHANNEL};
        Location location{int(u32(element) / u32(FILTER_SOURCE) % SOURCE_CHANNELS) * SOURCE_CHANNEL};
        for_each_axis(sizes, [&](auto axis) {
            location.at[axis.id] = u32(element) / u32(axis.filter_step) % axis.taps * axis.dilation;
            location.offset += location.at[axis.id] * axis.source_step;
        });
        return location;
    }
    DEVICE Location moving(int step, int term, const Phase& phase) const {
        return before_end(sizes, patch(sizes, step * DEPTH + term, phase), step * DEPTH + term);
    }
    DEVICE bool inside(const Location& fixed, const Location& moving) const { return in_source(sizes, fixed, moving); }
    DEVICE Location target(int element, const Phase&) const { return {element}; }
};
