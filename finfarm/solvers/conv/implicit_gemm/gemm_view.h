// A convolution as a matrix product: dest[pixel, feature] = Σ source[pixel, tap] · filter[feature, tap].
//
// Forward and in backward weights, the source is x and the dest is y; in backward data they are exchanged. The TAPS
// axis has an index for each filter position and each of a group's CHANNELS in the source. An element's offset is the
// sum of one term for each of its two axes. So is its position in the source, which shows whether it is padding.
//
// Strided backward data is one product for each phase (dx's position modulo the stride). Only some filter positions
// contribute to a phase's pixels. The others are skipped, so no zeros are multiplied.

enum { PIXELS, TAPS, FEATURES };

using In = ELEMENT;
using Out = RESULT;
using Offset = OFFSET;  // these three have 32 bits where that is enough
using Count = UNSIGNED_OFFSET;
using Packed = PACKED;

// One of three spatial axes. `pixels` is the count in a phase, and `unit` is 1 in this axis's field of a Packed.
struct Span { Divisor pixels; int taps, source, dest, stride, pad, dilation, common_factor; Packed unit; };
DEVICE constexpr Span span(Sizes sizes, int axis) {
    return axis == 0 ? Span{SPAN_0} : axis == 1 ? Span{SPAN_1} : Span{SPAN_2};
}

// In elements. `outer` is the stride between images, or between the filter's features.
struct Strides { Offset group, outer, channel, position; };

// `at` is a position in the source, with a bit field for each axis that may leave it. GUARDS has the top bit of
// each field, which stays set after adding a coordinate of at least 0, and LIMITS has the source's sizes.
struct Location { Offset offset; Packed at; bool valid; };
DEVICE bool inside(Sizes sizes, Packed at) {
    return ((~(at + Packed(GUARDS)) | (at + Packed(GUARDS - LIMITS))) & Packed(GUARDS)) == 0;
}

// An upper bound of an axis's length, which is exact but for two cases. With phases, each has fewer TAPS. In the
// dynamic form, MAX_PIXELS is 2³¹ − 1, which is longer than any axis and a multiple of no tile.
DEVICE constexpr Count max_length(int axis) {
    return axis == PIXELS ? MAX_PIXELS : axis == TAPS ? FILTER_SIZE * CHANNELS : FEATURE_COUNT;
}

DEVICE constexpr Count length(Sizes sizes, int axis) {
    return axis == PIXELS ? PIXEL_COUNT : axis == TAPS ? FILTER_SIZE * CHANNELS : FEATURE_COUNT;
}

// One group's product, in one phase.
struct View {
    struct AxisPhase { int first_pixel, first_tap, taps, origin; } axis_phases[3];
    EMPTY_IF_STATIC Sizes sizes;
    Offset group;
    Count taps = CHANNELS;

    DEVICE View(Sizes sizes, u32 group, u32 phase) : sizes(sizes), group(group) {
        UNROLL for (int axis = 2; axis >= 0; axis--) {
            const Span s = span(sizes, axis);
            AxisPhase& axis_phase = axis_phases[axis] = {0, 0, s.taps, BACKWARD_DATA ? s.pad : -s.pad};
            if (BACKWARD_DATA && s.stride > 1) {
                int period = s.stride / s.common_factor, reach = phase % s.stride + s.pad, tap = 0;
                while (tap < period && (reach - tap * s.dilation) % s.stride) tap++;
                int count = tap < period ? (s.taps - tap + period - 1) / period : 0;
                axis_phase = {int(phase % s.stride), tap, count, (reach - tap * s.dilation) / s.stride};
                phase /= s.stride;
            }
            taps *= axis_phase.taps;
        }
    }

    // The offset and position terms of index `first + ahead` along AXIS, in the tensor whose other axis is OTHER. `first` is a multiple
    // of TILE, and `ahead` is less than TILE.
    template <int AXIS, int OTHER, int TILE> DEVICE Location locate(Count first, u32 ahead) const {
        constexpr Strides filter{FILTER_STRIDES};
        SIZED Strides source{SOURCE_STRIDES}, dest{DEST_STRIDES};
        Count index = first + ahead;
        if constexpr (AXIS == FEATURES) {
            SIZED Offset stride = OTHER == TAPS ? filter.outer : dest.channel;
            return {group * (OTHER == TAPS ? filter.group : dest.group) + Offset(index) * stride, 0, true};
        } else if constexpr (AXIS == PIXELS) {
            Location location = OTHER == TAPS ? source_pixel(index % PLANE) : dest_pixel(index % PLANE);
            SIZED Strides tensor = OTHER == TAPS ? source : dest;
            constexpr bool dense = OTHER == TAPS ? POINTWISE : PHASES == 1;
            Offset position = dense ? Offset(index % PLANE) : location.offset;
            constexpr bool even = dense && (OTHER == TAPS ? EVEN_SOURCE : EVEN_DEST);
            if (even) location.offset = Offset(index) * tensor.position;
            else location.offset = Offset(index / PLANE) * tensor.outer + position * tensor.position;
            if (OTHER == TAPS) location.offset += group * source.group;
            return location;
        } else {
            Count tap = index % FILTER_SIZE, channel = index / FILTER_SIZE;
            if (FILTER_SIZE > 1 && TAP_MAJOR) tap = index / CHANNELS, channel = index % CHANNELS;
            // A tile within one filter position needs its divisions once, not once for each element.
            if (FILTER_SIZE > 1 && TAP_MAJOR && CHANNELS % TILE == 0)
                tap = first / CHANNELS, channel = first % CHANNELS + ahead;
            SIZED Strides tensor = OTHER == PIXELS ? source : filter;
            Location location = OTHER == PIXELS ? source_tap(tap) : filter_tap(tap);
            location.offset = location.offset * tensor.position + Offset(channel) * tensor.channel;
            constexpr bool dense = TAP_MAJOR ? filter.channel == 1 && filter.position == CHANNELS
                                             : filter.position == 1 && filter.channel == FILTER_SIZE;
            if (OTHER == FEATURES && PHASES == 1 && dense) location.offset = index;
            // The source's channels may be padded where the filter's are not.
            location.valid = OTHER == PIXELS || CHANNELS <= FILTER_CHANNELS || channel < FILTER_CHANNELS;
            return location;
        }
    }

  private:
    // In the dynamic form, pixels and taps have different types.
    template <int AXIS> static DEVICE auto extent(const Span& s, const AxisPhase& axis_phase) {
        if constexpr (AXIS == PIXELS) return s.pixels;
        else return Count(greater(axis_phase.taps, 1));
    }

    // Splits a pixel's or a tap's index by axis, from the innermost, and calls visit(span, axis_phase, coordinate).
    template <int AXIS, class Visit> DEVICE void each_axis(Count index, Visit visit) const {
        UNROLL for (int axis = 2; axis >= 0; axis--) {
            const Span s = span(sizes, axis);
#if DYNAMIC
            const auto size = extent<AXIS>(s, axis_phases[axis]);
#else
            Count size = AXIS == PIXELS ? s.pixels : greater(axis_phases[axis].taps, 1);
#endif
            bool outermost =
                axis == 0 || (axis == 1 && (AXIS == PIXELS ? span(sizes, 0).pixels : span(sizes, 0).taps) == 1);
            visit(s, axis_phases[axis], int(outermost ? index : index % size));
            index = outermost ? 0 : index / size;
        }
    }

    // These four count their offsets in positions.
    DEVICE Location source_pixel(Count pixel) const {
        Location location = {0, 0, true};
        Offset pitch = 1;
        each_axis<PIXELS>(pixel, [&](Span s, AxisPhase axis_phase, int i) {
            int at = i * (BACKWARD_DATA ? 1 : s.stride) + axis_phase.origin;
            location.offset += at * pitch, location.at += at * s.unit, pitch *= s.source;
        });
        return location;
    }
    DEVICE Location source_tap(Count tap) const {
        Location location = {0, 0, true};
        Offset pitch = 1;
        each_axis<TAPS>(tap, [&](Span s, AxisPhase, int i) {
            int at = i * (BACKWARD_DATA ? -s.dilation / s.common_factor : s.dilation);
            location.offset += at * pitch, location.at += at * s.unit, pitch *= s.source;
        });
        return location;
    }
    DEVICE Location dest_pixel(Count pixel) const {
        Location location = {0, 0, true};
        Offset pitch = 1;
        each_axis<PIXELS>(pixel, [&](Span s, AxisPhase axis_phase, int i) {
            int at = BACKWARD_DATA ? i * s.stride + axis_phase.first_pixel : i;
            location.valid &= !BACKWARD_DATA || s.dest % s.stride == 0 || at < s.dest;
            location.offset += at * pitch, pitch *= s.dest;
        });
        return location;
    }
    DEVICE Location filter_tap(Count tap) const {
        if (PHASES == 1) return {Offset(tap), 0, true};
        Location location = {0, 0, true};
        Offset pitch = 1;
        each_axis<TAPS>(tap, [&](Span s, AxisPhase axis_phase, int i) {
            location.offset += (axis_phase.first_tap + i * (s.stride / s.common_factor)) * pitch, pitch *= s.taps;
        });
        return location;
    }
};
