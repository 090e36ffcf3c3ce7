"""The accuracy that docs/dialect.md states. With FINFARM_TEST_DEVICE, a GPU is held to it."""

import math

import numpy as np
import pytest

from finfarm.core import Target
from tests.kernels.running import COMPILED_FOR, compiled, run

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def erf(x):
    return np.vectorize(math.erf)(x.astype(float))


FUNCTIONS = {  # the reference, and the error allowed in ulp for float and for double
    "exp": (np.exp, 2, 2),
    "exp2": (np.exp2, 2, 2),
    "expm1": (np.expm1, 2, 3),
    "log": (np.log, 3, 3),
    "log2": (np.log2, 3, 4),
    "log10": (np.log10, 3, 4),
    "log1p": (np.log1p, 2, 5),
    "tanh": (np.tanh, 3, 4),
    "erf": (erf, 3, 32),
    "sin": (np.sin, 2, 2),
    "cos": (np.cos, 2, 2),
    "sqrt": (np.sqrt, 0.5, 0.501),
    "rsqrt": (lambda x: 1 / np.sqrt(x), 2, 2),
    "fabs": (np.abs, 0, 0),
    "floor": (np.floor, 0, 0),
    "ceil": (np.ceil, 0, 0),
    "trunc": (np.trunc, 0, 0),
    "rint": (np.rint, 0, 0),
    "round": (lambda x: np.trunc(x) + np.trunc(2 * np.modf(x)[0]), 0, 0),
}
EXPRESSIONS = {
    **{f"{name}_float": ("float", f"{name}(x)") for name in FUNCTIONS},
    **{f"{name}_in_c": ("float", f"{name}f(x)") for name in FUNCTIONS},
    **{f"{name}_double": ("double", f"{name}(x)") for name in FUNCTIONS},
    **{f"{name}_fast": ("float", f"__{name}f(x)") for name in ("exp", "log", "log2", "sin", "cos")},
    **{f"{name}_two": ("float", f"{name}(x, y)") for name in ("min", "max", "fminf", "fmaxf", "copysignf")},
    "pow_float": ("float", "powf(x, y)"),
    "pow_double": ("double", "pow(x, y)"),
    "mixed": (
        "float",
        "min(3u, 4) + max(half(x), 1.0) + abs(-2) + pow(y, 2) + exp(half(0)) + isinf(-INFINITY)",
    ),
}
SOURCE = "".join(
    f"KERNEL {name}({ctype}* xs, {ctype}* ys) {{\n"
    f"    int at = blockIdx.x * blockDim.x + threadIdx.x;\n"
    f"    {ctype} x = xs[at], y = ys[at];\n"
    f"    xs[at] = {expression};\n}}\n"
    for name, (ctype, expression) in EXPRESSIONS.items()
)
SPECIAL = [0, -0.0, 1, -1, 0.5, -0.5, 2, 3, -3, 2.5, 17, -17, 0.625, np.inf, -np.inf, np.nan]


def evaluate(kernel, x, y=None):
    return run(SOURCE, kernel, x, x if y is None else y, grid=(len(x) // 64, 1, 1))[0]


def arguments(dtype):
    """Special values, random bits, and the ranges where the functions bend or overflow."""
    random, count = np.random.default_rng(0), 4096
    bits = np.frombuffer(random.bytes((count - len(SPECIAL)) * np.dtype(dtype).itemsize), dtype)
    ranges = [random.uniform(-limit, limit, count) for limit in (1.5, 7, 110, 1100)]
    return np.concatenate([SPECIAL, np.where(np.isnan(bits), 1, bits), *ranges]).astype(dtype)


def ulps(result, exact):
    rounded = exact.astype(result.dtype)
    finite = np.isfinite(rounded)
    np.testing.assert_array_equal(result[~finite], rounded[~finite])
    return np.where(finite, abs(result - exact) / np.spacing(abs(rounded)), 0)


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("form", ["float", "in_c", "double"])
def test_a_function_has_the_stated_accuracy(name, form):
    reference, of_float, of_double = FUNCTIONS[name]
    x = arguments(np.float64 if form == "double" else np.float32)
    if name in ("sin", "cos"):
        x[np.isfinite(x) & (abs(x) >= 2**40)] = 1
    error = ulps(evaluate(f"{name}_{form}", x), reference(x.astype(np.longdouble)))
    assert error.max() <= (of_double if form == "double" else of_float), x[error.argmax()]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_pow_has_the_stated_accuracy(dtype):
    random = np.random.default_rng(1)
    x = np.concatenate([np.repeat(SPECIAL, 16), random.uniform(-1, 9, 4096)]).astype(dtype)
    y = np.concatenate([np.tile(SPECIAL, 16), random.uniform(-20, 20, 4096)]).astype(dtype)
    y[::3] = np.rint(y[::3])
    exact = x.astype(np.longdouble) ** y
    error = ulps(evaluate("pow_float" if dtype is np.float32 else "pow_double", x, y), exact)
    growth = np.nan_to_num(abs(np.log2(abs(exact))), posinf=0)
    assert (error <= (4 if dtype is np.float32 else 4 + 4 * growth)).all()


def test_the_fast_forms_have_the_stated_accuracy():
    x = np.linspace(-80, 80, 8192, dtype=np.float32)
    assert (ulps(evaluate("exp_fast", x), np.exp(x.astype(float))) <= 2 + 1.5 * abs(x)).all()
    x = np.exp(x)
    for name in ("log", "log2"):
        exact = getattr(np, name)(x.astype(float))
        np.testing.assert_allclose(evaluate(f"{name}_fast", x), exact, rtol=2**-21, atol=2**-21)
    x = np.linspace(-np.pi, np.pi, 8192, dtype=np.float32)
    for name in ("sin", "cos"):
        np.testing.assert_allclose(
            evaluate(f"{name}_fast", x), getattr(np, name)(x.astype(float)), atol=2**-19
        )


@pytest.mark.parametrize(
    ("name", "reference"), [("min", np.fmin), ("max", np.fmax), ("fminf", np.fmin), ("fmaxf", np.fmax)]
)
def test_min_and_max_pass_over_nan(name, reference):
    x, y = np.float32(np.repeat(SPECIAL, 16)), np.float32(np.tile(SPECIAL, 16))
    np.testing.assert_array_equal(evaluate(f"{name}_two", x, y), reference(x, y))


def test_copysign():
    x, y = np.float32(np.repeat(SPECIAL, 16)), np.float32(np.tile(SPECIAL, 16))
    assert evaluate("copysignf_two", x, y).tobytes() == np.copysign(x, y).tobytes()


def test_arguments_may_mix_types():
    assert evaluate("mixed", np.full(64, 5, np.float32))[0] == 3 + 5 + 2 + 25 + 1 + 1


@pytest.mark.slow
@pytest.mark.parametrize("arch", COMPILED_FOR)
def test_every_function_compiles_for_gpus(arch):
    assert len(compiled(SOURCE, Target.parse(arch)).kernels) == len(EXPRESSIONS)
