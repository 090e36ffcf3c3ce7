// One spatial axis, in a form that describes all three directions as filtering a source into a target.
//
// Forward, the source is x and the target is y. In backward data the source is dy and the target is dx: the taps are
// FLIPPED, and the stride upsamples the source instead of downsampling the target. Backward weights reads both.

DEVICE constexpr int gcd(int a, int b) { return b ? gcd(b, a % b) : a; }

// Returns number % base, and divides `number` by `base`.
DEVICE int pop_digit(u32& number, u32 base) {
    const u32 digit = number % base;
    number /= base;
    return digit;
}

// Through tap f, target t reads source (t·DOWN + OFFSET + f·DILATION) / UP, if that is an integer. A step is UP
// targets and advances by DOWN sources. Taps that are `period` apart contribute to the same targets.
template <int TAPS, int DILATION, int UP, int DOWN, int OFFSET> struct Axis {
    static constexpr int taps = TAPS, dilation = DILATION, up = UP, down = DOWN, offset = OFFSET;
    static constexpr int period = UP / gcd(UP, DILATION);

    // The source index, or -1 if there is none. OFFSET must count from the first source that any tap reads.
    static DEVICE constexpr int source(int target, int tap) {
        const int stretched = target * DOWN + OFFSET + tap * DILATION;
        return stretched % UP ? -1 : stretched / UP;
    }
    static DEVICE constexpr int stored(int tap) { return FLIPPED ? TAPS - 1 - tap : tap; }
};
