"""The NumPy reference against PyTorch's operators in float64."""

from dataclasses import replace
from random import Random

import numpy as np
import pytest

from finfarm.core import Role
from finfarm.core.registry import reference
from finfarm.operations.batchnorm.problem import Phase
from finfarm.operations.batchnorm.sweep import random_batchnorm
from finfarm.operations.conv.problem import Conv, Direction
from finfarm.operations.conv.sweep import random_conv
from finfarm.operations.epilogue import NO_EPILOGUE

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def torch():
    return pytest.importorskip("torch")


def convolve(torch, p: Conv, x, w):
    """Pad explicitly, so that any output size can be had."""
    ends = [
        (pad, max(0, (out - 1) * stride + (taps - 1) * dilation + 1 - pad - size))
        for size, out, taps, pad, stride, dilation in zip(
            p.image, p.out, p.filter, p.pad, p.stride, p.dilation, strict=True
        )
    ]
    padded = torch.nn.functional.pad(x, [n for pair in reversed(ends) for n in pair])
    conv = torch.nn.functional.conv2d if p.dims == 2 else torch.nn.functional.conv3d
    return conv(padded, w, None, p.stride, 0, p.dilation, p.groups)[..., *map(slice, p.out)]


@pytest.mark.parametrize("seed", range(60))
def test_convolution(torch, seed):
    random = Random(seed)
    p = next(p for p in iter(lambda: random_conv(random), None) if p.flops < 1e8)
    x, w, dy = (np.random.default_rng(seed).normal(size=t.shape) for t in (p.x, p.w, p.y))
    leaves = [torch.tensor(array, requires_grad=True) for array in (x, w)]
    y = convolve(torch, p, *leaves)
    dx, dw = torch.autograd.grad(y, leaves, torch.tensor(dy))
    expected = {Direction.FORWARD: y.detach(), Direction.BACKWARD_DATA: dx, Direction.BACKWARD_WEIGHTS: dw}
    inputs = {
        t.name: array for t, array in zip((p.x, p.w, p.y), (x, w, dy), strict=True) if t.role is Role.IN
    }
    inputs |= {t.name: np.random.default_rng(seed).normal(size=t.shape) for t in p.tensors[3:]}
    if p.epilogue:
        bias = inputs["bias"].reshape(-1, *[1] * p.dims) if p.epilogue.bias else 0
        scale = inputs["scale"].reshape(-1, *[1] * p.dims) if p.epilogue.scale else 1
        z = torch.tensor(y.detach().numpy() * scale + bias + inputs.get("residual", 0))
        activation = p.epilogue.activation
        expected[p.direction] = getattr(torch.nn.functional, activation)(z) if activation else z
    (found,) = reference(p, inputs).values()
    np.testing.assert_allclose(found, expected[p.direction], atol=1e-10)


@pytest.mark.parametrize("seed", range(60))
def test_batch_norm(torch, seed):
    p = random_batchnorm(Random(seed))
    p = replace(p, n=max(p.n, 2), epilogue=NO_EPILOGUE)  # norm/test_pytorch.py has the epilogues
    random = np.random.default_rng(seed)
    given = {name: random.normal(size=p.x.shape) for name in ("x", "dy")}
    given |= {
        name: random.uniform(0.5, 2, p.features) for name in ("scale", "bias", "running_mean", "running_var")
    }
    t = {name: torch.tensor(array, requires_grad="running" not in name) for name, array in given.items()}
    x = t["x"].reshape(p.n, p.features, -1)  # per activation, every position is a channel
    training = p.phase is not Phase.INFERENCE
    y, mean, inv_std = torch.native_batch_norm(
        x, t["scale"], t["bias"], t["running_mean"], t["running_var"], training, 0.3, 1e-3
    )
    gradients = torch.autograd.grad(y, [t["x"], t["scale"], t["bias"]], t["dy"].reshape(y.shape))
    saved = {"saved_mean": mean, "saved_inv_std": inv_std}
    expected = {**t, **saved, "y": y, **dict(zip(("dx", "dscale", "dbias"), gradients, strict=True))}

    given |= {name: value.numpy() for name, value in saved.items()}
    inputs = {
        each.name: given[each.name].reshape(each.shape) for each in p.tensors if each.role is not Role.OUT
    }
    for name, found in reference(p, inputs, {"epsilon": 1e-3, "momentum": 0.3}).items():
        np.testing.assert_allclose(found.ravel(), expected[name].detach().ravel(), atol=1e-9, err_msg=name)
