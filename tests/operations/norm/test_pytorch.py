"""The fused norms' references against PyTorch's autograd in float64."""

from dataclasses import replace
from random import Random

import numpy as np
import pytest

from finfarm.core import Role
from finfarm.core.registry import reference
from finfarm.operations.batchnorm.problem import Phase
from finfarm.operations.batchnorm.sweep import random_batchnorm
from finfarm.operations.groupnorm.sweep import random_groupnorm

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def torch():
    return pytest.importorskip("torch")


def compare(torch, p, normalise):
    """`normalise` gives the norm's result, its mean and its inverse deviation."""
    random = np.random.default_rng(0)
    shapes = dict.fromkeys(("x", "dy", "residual"), p.x.shape) | dict.fromkeys(("scale", "bias"), (p.c,))
    t = {
        name: torch.tensor(3 * random.normal(size=shape), requires_grad=True)
        for name, shape in shapes.items()
    }
    z, mean, inv_std = normalise(t)
    z = z + t["residual"] if p.epilogue.add else z
    y = getattr(torch.nn.functional, p.epilogue.activation)(z) if p.epilogue.activation else z
    y.backward(t["dy"])
    t |= {
        "y": y,
        "saved_mean": mean,
        "saved_inv_std": inv_std,
        **{f"d{name}": t[name].grad for name in t if name != "dy"},
    }
    inputs = {each.name: t[each.name].detach().numpy() for each in p.tensors if each.role is Role.IN}
    for name, found in reference(p, inputs).items():
        np.testing.assert_allclose(found, t[name].detach(), atol=1e-7, err_msg=name)


@pytest.mark.parametrize("seed", range(30))
def test_group_norm(torch, seed):
    p = random_groupnorm(Random(seed))

    def normalise(t):
        scale, bias = (t[name] if p.affine else None for name in ("scale", "bias"))
        return torch.native_group_norm(t["x"], scale, bias, p.n, p.c, p.pixels, p.groups, 1e-5)

    compare(torch, p, normalise)


@pytest.mark.parametrize("seed", range(20))
def test_fused_batch_norm(torch, seed):
    p = random_batchnorm(Random(seed))
    p = replace(p, n=p.n + 1, spatial=True, running=False, phase=(Phase.TRAINING, Phase.BACKWARD)[seed % 2])
    compare(
        torch, p, lambda t: torch.native_batch_norm(t["x"], t["scale"], t["bias"], None, None, True, 0, 1e-5)
    )
