"""Tune a kernel of your own, with no packaging: python examples/softmax.py"""

import numpy as np

import finfarm
from finfarm.sdk import CustomKernel, DType, Role, Tensor, combinations


class Softmax(CustomKernel):
    rows: int
    columns: int
    dtype: DType = DType.FP32

    source = """
    // A block keeps one row in registers, so that each element is read once. A thread moves `width` at a time.
    extern "C" __global__ void __launch_bounds__(block_size_x) softmax(const DTYPE* x, DTYPE* y) {
        constexpr int STRIDE = block_size_x * width, STEPS = (COLUMNS + STRIDE - 1) / STRIDE;
        i64 first = i64(blockIdx.x) * COLUMNS + threadIdx.x * width;
        #define EACH_STEP UNROLL for (int s = 0; s < STEPS; s++) if (s * STRIDE + threadIdx.x * width < COLUMNS)
        #define EACH_VALUE UNROLL for (int i = 0; i < width; i++)
        Vec<DTYPE, width> row[STEPS];
        Vec<float, width> powers[STEPS];
        float top = -INFINITY, sum = 0;
        EACH_STEP row[s] = load<width>(x + first + s * STRIDE);
        EACH_STEP EACH_VALUE top = fmaxf(top, row[s][i]);
        top = block_max(top);
        EACH_STEP EACH_VALUE sum += powers[s][i] = expf(row[s][i] - top);
        float scale = 1 / block_sum(sum);
        EACH_STEP EACH_VALUE powers[s][i] *= scale;
        EACH_STEP store(y + first + s * STRIDE, narrow<DTYPE>(powers[s]));
    }"""

    @property
    def tensors(self):
        shape = (self.rows, self.columns)
        return Tensor("x", self.dtype, shape, Role.IN), Tensor("y", self.dtype, shape, Role.OUT)

    def reference(self, x):
        powers = np.exp(x - x.max(axis=1, keepdims=True))
        return {"y": powers / powers.sum(axis=1, keepdims=True)}

    def space(self, target):
        widths = [width for width in (8, 4, 2, 1) if self.columns % width == 0]
        return combinations(width=widths, block_size_x=(128, 64, 256, 512))

    def grid(self, params):
        return (self.rows,)

    def vendor(self, x):
        return {"y": x.softmax(dim=1)}


if __name__ == "__main__":
    problem = Softmax(rows=512, columns=1024)
    [result] = finfarm.tune(problem).results
    print(f"{result.best.params} is the fastest of {len(result.candidates)}: {result.best.time_ms:.3g} ms")
    y = finfarm.run(problem, x=np.zeros((512, 1024), np.float32))["y"]
    print("The first row adds up to", y[0].sum())
