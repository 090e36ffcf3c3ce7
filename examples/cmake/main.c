/* A convolution with bias and ReLU, a batch norm, and a depthwise convolution on any size, as finfarm exported them. */
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "any_size.h"
#include "gpu.h"
#include "kernels.h"

#define convolve kernels_32_14_14_1x1_32_14_14_8_0x0_1x1_1x1_0_NCHW_FP32_F_bias_relu
#define CONVOLVE_WORKSPACE kernels_32_14_14_1x1_32_14_14_8_0x0_1x1_1x1_0_NCHW_FP32_F_bias_relu_WORKSPACE_BYTES
#define normalise kernels_2x8x32x14x14x1x0x0x0xNCHWxInfxFP32x1
#define depthwise any_size_32_16_16_3x3_32_14_14_8_0x0_1x1_1x1_0_NCHW_FP32_F_g32_dynamic
#define depthwise_workspace any_size_32_16_16_3x3_32_14_14_8_0x0_1x1_1x1_0_NCHW_FP32_F_g32_dynamic_workspace_bytes

enum { N = 8, C = 32, W_SIZE = C * C, SIZE = N * C * 14 * 14, CALLS = 100 };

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

static int wrong_values(const void *on_device, size_t count, float expected) {
    int wrong = 0;
    float *found = malloc(count * sizeof(float));
    check(gpu_download(found, on_device, count * sizeof(float)));
    for (size_t i = 0; i < count; i++) wrong += !(found[i] > expected - 0.01f && found[i] < expected + 0.01f);
    free(found);
    return wrong;
}

static double microseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1e6 + now.tv_nsec / 1e3;
}

/* Makes a call, checks that it fills `output` with `expected`, and then times it. */
#define SHOW(what, call, output, count, expected)                                                             \
    do {                                                                                                      \
        check(call);                                                                                          \
        int wrong = wrong_values(output, count, expected);                                                    \
        double began = microseconds();                                                                        \
        for (int i = 0; i < CALLS; i++) check(call);                                                          \
        printf("%s: %d wrong, %.1f us of host time a call\n", what, wrong, (microseconds() - began) / CALLS); \
        failed |= wrong > 0;                                                                                  \
    } while (0)

int main(void) {
    check(gpu_open());
    void *x = filled(SIZE, 1), *w = filled(W_SIZE, 0.5f), *bias = filled(C, 24), *hidden = filled(SIZE, 0);
    void *scale = filled(C, 3), *mean = filled(C, 20), *variance = filled(C, 3), *y = filled(SIZE, 0);
    void *workspace = filled(CONVOLVE_WORKSPACE / sizeof(float) + 1, 0), *stream = NULL;
    const float epsilon = 1, momentum = 0;
    int failed = 0;

    /* The convolution gives 32 * 0.5 + 24 = 40, and the norm 3 * (40 - 20) / 2 + 24 = 54. */
    SHOW("convolution", convolve(x, w, hidden, bias, workspace, stream), hidden, SIZE, 40);
    SHOW("norm", normalise(hidden, scale, bias, mean, variance, y, epsilon, momentum, NULL, stream), y, SIZE, 54);

    for (int width = 3; width < 40; width += 17) {
        const int batch = 3, height = 11;
        size_t outputs = (size_t)batch * C * (height - 2) * (width - 2), bytes;
        char what[32];
        check(depthwise_workspace(batch, height, width, &bytes));
        void *scratch = filled(bytes / sizeof(float) + 1, 0), *out = filled(outputs, 0);
        snprintf(what, sizeof what, "depthwise, width %d", width);
        SHOW(what, depthwise(x, w, out, batch, height, width, scratch, stream), out, outputs, 4.5f);
    }
    return failed || depthwise(x, w, y, 1, 2, 2, workspace, stream) != FINFARM_BAD_SIZE;
}
