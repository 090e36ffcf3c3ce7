/* A convolution with bias and ReLU, and then a batch norm, from the kernels that finfarm exported. */
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "gpu.h"
#include "kernels.h"

#define convolve kernels_32_16_16_3x3_32_14_14_8_0x0_1x1_1x1_0_NCHW_FP32_F_bias_relu
#define CONVOLVE_WORKSPACE kernels_32_16_16_3x3_32_14_14_8_0x0_1x1_1x1_0_NCHW_FP32_F_bias_relu_WORKSPACE_BYTES
#define normalise kernels_2x8x32x14x14x1x0x0x0xNCHWxInfxFP32x1

enum { N = 8, C = 32, X_SIZE = N * C * 16 * 16, W_SIZE = C * C * 3 * 3, Y_SIZE = N * C * 14 * 14, CALLS = 200 };

static void check(int status) {
    if (!status) return;
    fprintf(stderr, "a call failed with status %d\n", status);
    exit(2);
}

static void *filled(size_t count, float value) {
    void *on_device;
    float *values = malloc(count * sizeof(float));
    for (size_t i = 0; i < count; i++) values[i] = value;
    check(gpu_allocate(&on_device, count * sizeof(float)));
    check(gpu_upload(on_device, values, count * sizeof(float)));
    free(values);
    return on_device;
}

int main(void) {
    check(gpu_open());
    void *x = filled(X_SIZE, 1), *w = filled(W_SIZE, 0.5f), *bias = filled(C, -44), *hidden = filled(Y_SIZE, 0);
    void *scale = filled(C, 3), *mean = filled(C, 20), *variance = filled(C, 3), *y = filled(Y_SIZE, 0);
    void *workspace = filled(CONVOLVE_WORKSPACE / sizeof(float) + 1, 0), *stream = NULL;
    const float epsilon = 1, momentum = 0;

    check(convolve(x, w, hidden, bias, workspace, stream));
    check(normalise(hidden, scale, bias, mean, variance, y, epsilon, momentum, NULL, stream));

    /* The convolution gives 288 * 0.5 - 44 = 100, and the norm 3 * (100 - 20) / 2 - 44 = 76. */
    static float found[Y_SIZE];
    int wrong = 0;
    check(gpu_download(found, y, sizeof found));
    for (int i = 0; i < Y_SIZE; i++) wrong += !(found[i] > 75.99f && found[i] < 76.01f);

    struct timespec start, stop;
    timespec_get(&start, TIME_UTC);
    for (int i = 0; i < CALLS; i++)
        check(normalise(hidden, scale, bias, mean, variance, y, epsilon, momentum, NULL, stream));
    timespec_get(&stop, TIME_UTC);
    double microseconds = (stop.tv_sec - start.tv_sec) * 1e6 + (stop.tv_nsec - start.tv_nsec) / 1e3;
    printf("%d wrong values, %.1f us of host time a launch\n", wrong, microseconds / CALLS);
    return wrong > 0;
}
