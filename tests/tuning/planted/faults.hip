// A 1×1 convolution's backward passes, with the fault that FAULT names. Tensors are [BATCH][channels][PLANE].

enum { none, nothing, tail, half_only, scaled, fp16_sum, lost_slice, tf32, past_end, before_start, input, workspace,
       illegal, endless, one_ulp, one_element, slow };

using T = ELEMENT;

DEVICE float operand(T value) { return FAULT == tf32 ? bit_cast<float>((bit_cast<u32>(float(value)) + 0x1000) & ~0x1FFFu) : float(value); }

DEVICE void finish(T* out, int i, int count, float sum, T* in, float* scratch, float factor) {
    if (FAULT == nothing || (FAULT == tail && sum == 0) || (FAULT == half_only && i >= count / 2)) return;
    if (FAULT == one_element && i == count / 3) return;
    if (FAULT == past_end && i == 0) out[count] = T(1);
    if (FAULT == before_start && i == 0) out[-1] = T(1);
    if (FAULT == input && i == 0) in[5] = T(float(in[5]) + 1);
    if (FAULT == illegal) *(volatile int*)(i64(i) * 8 + 8) = 1;
    if (FAULT == endless) while (atomic_add(scratch, 0.0f) != 1) {}
    if (FAULT == slow) for (int spin = 0; spin < 20000; spin++) atomic_add(scratch, 1.0f);
    if (FAULT == workspace) sum += 0 * scratch[0];
    if (FAULT == scaled) sum *= factor;
    if (FAULT == one_ulp && i == 0 && sum != int(sum)) sum *= 1 + 0x1p-11f;
    out[i] = T(sum);
}

// Stride 2, so the odd pixels of dx are zeros.
KERNEL BOUNDS(64, 1) backward_data(T* w, T* dy, T* dx, float* scratch, float factor) {
    int i = blockIdx.x * 64 + threadIdx.x, pixel = i % PLANE, c = i / PLANE % C, n = i / (PLANE * C);
    float sum = 0;
    if (pixel % 2 == 0)
        for (int k = 0; k < K; k++) sum += operand(w[k * C + c]) * operand(dy[(n * K + k) * (PLANE / 2) + pixel / 2]);
    finish(dx, i, BATCH * C * PLANE, sum, dy, scratch, factor);
}

KERNEL BOUNDS(64, 1) backward_weights(T* x, T* dy, T* dw, float* scratch, float factor) {
    int i = blockIdx.x * 64 + threadIdx.x;
    float sum = 0;
    for (int n = FAULT == lost_slice; n < BATCH; n++)
        for (int pixel = 0; pixel < PLANE; pixel += 2) {
            sum += operand(x[(n * C + i % C) * PLANE + pixel]) * operand(dy[(n * K + i / C) * (PLANE / 2) + pixel / 2]);
            if (FAULT == fp16_sum) sum = half(sum);
        }
    finish(dw, i, K * C, sum, dy, scratch, factor);
}
