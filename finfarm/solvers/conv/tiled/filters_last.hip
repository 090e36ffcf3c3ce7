// Copies filters from (filter, channel, tap) order to (filter, tap, channel), one element per thread.

KERNEL BOUNDS(THREADS, 1)
finfarm_conv_filters_to_channels_last(const T* from, T* to) {
    const u32 i = blockIdx.x * THREADS + threadIdx.x;
    const u32 channel = i % CHANNELS, tap = i / CHANNELS % TAPS, filter = i / CHANNELS / TAPS;
    await_earlier();
    if (i < SIZE) to[i] = from[(filter * CHANNELS + channel) * TAPS + tap];
}
