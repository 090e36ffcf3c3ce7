// Every direction as a filter from a source to a target.
//
// Forward, the source is x and the target y. Backward data is the same filtering from dy to dx, with the taps
// FLIPPED and the stride stretching the source instead of thinning the target. Backward weights reads both.

DEVICE constexpr int common_divisor(int a, int b) { return b ? common_divisor(b, a % b) : a; }

// Removes and returns the lowest digit.
DEVICE int take(u32& number, u32 base) {
    const u32 digit = number % base;
    number /= base;
    return digit;
}

// Tap f brings source (t·DOWN + OFFSET + f·DILATION) / UP to target t, where that is a whole number. So a
// step of UP targets moves on by DOWN sources, and every `period`th tap reaches the same targets.
template <int TAPS, int DILATION, int UP, int DOWN, int OFFSET> struct Axis {
    static constexpr int taps = TAPS, dilation = DILATION, up = UP, down = DOWN, offset = OFFSET;
    static constexpr int period = UP / common_divisor(UP, DILATION);

    // Negative if there is none, given an OFFSET that counts from the first source that any tap reaches.
    static DEVICE constexpr int source(int target, int tap) {
        const int stretched = target * DOWN + OFFSET + tap * DILATION;
        return stretched % UP ? -1 : stretched / UP;
    }
    static DEVICE constexpr int stored(int tap) { return FLIPPED ? TAPS - 1 - tap : tap; }
};
