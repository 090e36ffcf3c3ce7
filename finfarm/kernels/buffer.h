#ifndef FINFARM_BUFFER
#define FINFARM_BUFFER

// Loads from `tensor + offset` that give zeros where `valid` is false. `tensor` must be the same in all lanes, as
// must `ahead`, a further offset that costs no instruction.
//
// With BUFFER_LOADS they are AMD's buffer loads, which add a lane's 32-bit offset to the wave's address and give
// zeros past the buffer's end. That saves the 64-bit addition and selection of each address. Both offsets must
// be at least 0, and together under 2 GiB; solvers/buffer_loads.py leaves larger tensors to plain pointers.

#if BUFFER_LOADS
constexpr u32 BUFFER_BYTES = 1u << 31;

template <class Element> DEVICE u32 buffer_offset(u32 offset, bool valid) { return valid ? offset * sizeof(Element) : BUFFER_BYTES; }

#if ON_CPU
template <class V> DEVICE V buffer_load(const void* base, u32 offset, u32 ahead = 0) {
    return offset < BUFFER_BYTES ? *(const V*)((const char*)base + offset + ahead) : V{};
}

#if HAS_LDS_LOAD
template <class V> DEVICE void buffer_load_to_shared(V* to, const void* base, u32 offset) {
    if (wave_gather(to)[0] != to) fiber_fail("the lanes of a load to LDS differ in its address");
    const V value = buffer_load<V>(base, offset);
    copy_async(to + finfarm_lane(), &value);
}

DEVICE void await_loads_to_shared() { copy_commit(), copy_wait<0>(); }
#endif
#else
// The last word says that the elements have 32 bits and, on RDNA, that the range is checked in bytes.
DEVICE __amdgpu_buffer_rsrc_t buffer_descriptor(const void* base) {
#if __GFX9__
    constexpr int FORMAT = 0x00020000;
#elif __GFX10__
    constexpr int FORMAT = 0x31014000;
#else
    constexpr int FORMAT = 0x31004000;
#endif
    return __builtin_amdgcn_make_buffer_rsrc((void*)base, 0, BUFFER_BYTES - 1, FORMAT);
}

template <class V> DEVICE V buffer_load(const void* base, u32 offset, u32 ahead) {
    const auto buffer = buffer_descriptor(base);
    if constexpr (sizeof(V) == 16) return __builtin_bit_cast(V, __builtin_amdgcn_raw_buffer_load_b128(buffer, offset, ahead, 0));
    else if constexpr (sizeof(V) == 8) return __builtin_bit_cast(V, __builtin_amdgcn_raw_buffer_load_b64(buffer, offset, ahead, 0));
    else if constexpr (sizeof(V) == 4) return __builtin_bit_cast(V, __builtin_amdgcn_raw_buffer_load_b32(buffer, offset, ahead, 0));
    else if constexpr (sizeof(V) == 2) return __builtin_bit_cast(V, __builtin_amdgcn_raw_buffer_load_b16(buffer, offset, ahead, 0));
    else return __builtin_bit_cast(V, __builtin_amdgcn_raw_buffer_load_b8(buffer, offset, ahead, 0));
}

#if HAS_LDS_LOAD
template <class V> DEVICE void buffer_load_to_shared(V* to, const void* base, u32 offset) {
    const auto shared = (__attribute__((address_space(3))) void*)to;
    __builtin_amdgcn_raw_ptr_buffer_load_lds(buffer_descriptor(base), shared, 16, offset, 0, 0, 0);
}

DEVICE void await_loads_to_shared() { __builtin_amdgcn_s_waitcnt(0x0f70); }  // vmcnt(0)
#endif
#endif

template <class V, class Element, class Offset> DEVICE V load_or_zero(const Element* tensor, Offset offset, bool valid, i64 ahead = 0) {
    return buffer_load<V>(tensor, buffer_offset<Element>(offset, valid), ahead * sizeof(Element));
}

template <class V, class Element, class Offset> DEVICE void copy_async(V* to, const Element* tensor, Offset offset, bool valid) {
    const V value = load_or_zero<V>(tensor, offset, valid);
#if ON_CPU
    copy_async(to, &value);
#else
    using Words = typename Native<sizeof(V)>::type;
    *(Words*)to = __builtin_bit_cast(Words, value);
#endif
}

#if HAS_LDS_LOAD
// Starts copying 16 bytes for each lane of a whole wave to `to[lane]`, through no registers. `to` is the same in all
// lanes. await_loads_to_shared() waits for them. So does LLVM, before any read of shared memory that it cannot tell
// apart from `to`: to overlap the two, pass both addresses to one function as __restrict__ parameters.
template <class V, class Element> DEVICE void load_to_shared(V* to, const Element* tensor, u32 offset, bool valid) {
    static_assert(sizeof(V) == 16);
    buffer_load_to_shared(to, tensor, buffer_offset<Element>(offset, valid));
}
#endif
#else
template <class V, class Element, class Offset> DEVICE V load_or_zero(const Element* tensor, Offset offset, bool valid, i64 ahead = 0) {
    return load_or_zero((const V*)(tensor + offset + ahead), valid);
}

template <class V, class Element, class Offset> DEVICE void copy_async(V* to, const Element* tensor, Offset offset, bool valid) {
    copy_async(to, (const V*)(tensor + offset), valid);
}
#endif

// For a branch that is never taken.
#if !(BUFFER_LOADS && HAS_LDS_LOAD)
DEVICE void await_loads_to_shared() {}
#endif
#endif
