// y[n, k, pixel] = Σ x[n, c, pixel] · w[k, c]
//
// Neighbouring threads take neighbouring pixels, so their loads and stores coalesce. Each keeps the sums of
// FILTERS filters, so that one load of x serves them all.

KERNEL BOUNDS(THREADS, 1) pointwise(const ELEMENT* x, const ELEMENT* w, ELEMENT* y) {
    int thread = blockIdx.x * THREADS + threadIdx.x;
    int pixel = thread % PLANE, first = thread / PLANE * FILTERS % K, n = thread / PLANE * FILTERS / K;
    if (n >= N) return;

    float sums[FILTERS] = {};
    for (int c = 0; c < C; c++) {
        float value = x[(n * C + c) * PLANE + pixel];
        UNROLL for (int f = 0; f < FILTERS; f++) sums[f] += value * float(w[(first + f) * C + c]);
    }
    UNROLL for (int f = 0; f < FILTERS; f++) y[(n * K + first + f) * PLANE + pixel] = ELEMENT(sums[f]);
}
