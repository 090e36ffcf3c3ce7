import numpy as np
import pytest

from finfarm.core import Target
from finfarm.operations.epilogue import Activation, Epilogue
from tests.kernels.running import COMPILED_FOR, compiled, run

SOURCE = """
#include "activation.h"
KERNEL both(float* z, float* derivative) {
    int at = blockIdx.x * blockDim.x + threadIdx.x;
    derivative[at] = activation_derivative(z[at], 0.25f);
    z[at] = activate(z[at], 0.25f);
}
"""
SPECIAL = [0, -0.0, 3, -3, 6, 1e-30, -1e-30, 100, -100, 1e30, -1e30, 3e38, -3e38, np.inf, -np.inf, np.nan]
Z = np.concatenate([SPECIAL, np.linspace(-20, 20, 2**16 - len(SPECIAL))]).astype(np.float32)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("activation", [None, *Activation])
def test_an_activation_and_its_derivative_have_the_stated_accuracy(activation):
    epilogue, z = Epilogue(activation=activation), Z.astype(float)
    value, derivative = run(SOURCE, "both", Z, Z, grid=(len(Z) // 64, 1, 1), **epilogue.macros)
    scale = np.where(np.isfinite(z) & (z != 0), abs(z), 1)
    np.testing.assert_allclose(value / scale, epilogue.activate(z, 0.25) / scale, rtol=0, atol=2**-22)
    np.testing.assert_allclose(derivative, epilogue.derivative(z, 0.25), rtol=0, atol=2**-19)


@pytest.mark.parametrize("arch", COMPILED_FOR)
@pytest.mark.parametrize("activation", ["relu6", "silu", "gelu", "hardswish"])
def test_activations_compile_for_gpus(arch, activation):
    assert compiled(SOURCE, Target.parse(arch), **Epilogue.parse(activation).macros).kernels


def test_macros_name_the_steps():
    assert Epilogue().macros == {}
    assert Epilogue.parse("bias,add,leaky_relu").macros == dict.fromkeys(
        ["EPILOGUE_BIAS", "EPILOGUE_ADD", "ACTIVATION_LEAKY_RELU"], 1
    )
