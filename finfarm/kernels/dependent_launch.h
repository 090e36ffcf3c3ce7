// Lets the next launch, if it is marked `early`, be scheduled once every block has called this or exited. That launch
// still waits in await_earlier() for this kernel's writes.
//
// Call it after the main loop. Any sooner, and the next kernel's blocks crowd onto the few compute units that are free.
DEVICE void allow_next_launch() {
#if HAS_EARLY_START && !ON_CPU
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Keeps the compiler from moving a value's arithmetic down to its use, after await_earlier().
template <class V> DEVICE void compute_now(V& value) {
#if HAS_EARLY_START && !ON_CPU
    if constexpr (sizeof(V) == 8) asm volatile("" : "+l"(value));
    else asm volatile("" : "+r"(value));
#endif
}
