"""Users' operations on rows, right and wrong. Prints the evidence against each. Defining them registers them."""

import json

import numpy as np

import finfarm
from finfarm.sdk import CustomKernel, DType, Role, Tensor


def softmax(x, **_):
    powers = np.exp(x - x.max(axis=1, keepdims=True))
    return powers / powers.sum(axis=1, keepdims=True)


def layer_norm(x, epsilon, **_):
    return (x - x.mean(axis=1, keepdims=True)) / np.sqrt(x.var(axis=1, keepdims=True) + epsilon)


def gather(x, index, **_):
    return x[:, index.astype(int)]


def log(x, **_):
    return np.log(x)


def relu(x, **_):
    return np.maximum(x, 0)


NORMAL = "(v - mean) / sqrtf(variance + epsilon)"
KERNELS = {
    "softmax": (softmax, "expf(v - top) / sum"),
    "layer_norm": (layer_norm, NORMAL),
    "gather": (gather, "row[index[j]]"),
    "log": (log, "logf(v)"),
    "relu": (relu, "v < 0 ? 0 : v"),
    "softmax_overflows": (softmax, "expf(v) / (sum * expf(top))"),
    "fixed_epsilon": (layer_norm, NORMAL.replace("epsilon", "1e-5f")),
    "one_pass": (layer_norm, NORMAL.replace("variance", "squares / columns - mean * mean")),
    "unbiased": (layer_norm, NORMAL.replace("variance", "variance * columns / (columns - 1)")),
    "gather_stops_early": (gather, "row[lesser(index[j], columns - 2)]"),
    "relu_hides_nan": (relu, "fmaxf(v, 0)"),
    "relu_through_fp16": (relu, "v < 0 ? 0 : float(half(v))"),
}
CASES = "".join(f"if (kind == {at}) found = {code};" for at, (_, code) in enumerate(KERNELS.values()))


class Rows(CustomKernel):
    kind: int
    columns: int = 50
    dtype: DType = DType.FP32

    scalars = {"epsilon": 1e-5}  # noqa: RUF012
    arguments = ("x", "index", "y", "kind", "columns", "epsilon")
    source = """
    KERNEL rows(const DTYPE* x, const int* index, DTYPE* y, int kind, int columns, float epsilon) {
        const DTYPE* row = x + blockIdx.x * columns;
        #define EACH for (int j = 0; j < columns; j++) if (float v = row[j]; true)
        float top = -INFINITY, sum = 0, mean = 0, squares = 0, variance = 0, found;
        EACH top = fmaxf(top, v), mean += v, squares += v * v;
        mean /= columns;
        EACH sum += expf(v - top), variance += (v - mean) * (v - mean);
        variance /= columns;
        EACH { CASES y[blockIdx.x * columns + j] = found; }
    }""".replace("CASES", CASES)

    @property
    def height(self):
        return 1 if self.columns > 50 else 8

    @property
    def tensors(self):
        shape, index = (self.height, self.columns), Tensor("index", DType.INT32, (self.columns,), Role.IN)
        return Tensor("x", self.dtype, shape, Role.IN), index, Tensor("y", self.dtype, shape, Role.OUT)

    def reference(self, **inputs):
        return {"y": list(KERNELS.values())[self.kind][0](**inputs)}

    def space(self, target):
        return [{"block_size_x": 1}]

    def grid(self, params):
        return [self.height]


if __name__ == "__main__":
    problems = {name: Rows(at) for at, name in enumerate(KERNELS)}
    for name in ("softmax", "relu_through_fp16"):
        problems[name] = Rows(problems[name].kind, dtype=DType.BF16)
    problems["unbiased"] = Rows(problems["unbiased"].kind, columns=100_352)
    results = finfarm.tune(*problems.values()).results
    print(
        json.dumps({name: each.candidates[0].evidence for name, each in zip(problems, results, strict=True)})
    )
