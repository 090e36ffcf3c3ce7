"""What the PyTorch tests share. They run on the CPU, or on FINFARM_TEST_DEVICE."""

import os

import pytest

DEVICE = "cpu" if os.environ.get("FINFARM_TEST_DEVICE", "cpu") == "cpu" else "cuda"
on_gpu = pytest.mark.skipif(DEVICE == "cpu", reason="FINFARM_TEST_DEVICE names no GPU")


def assert_agree(found, wanted, half=False):
    for a, b in zip(found, wanted, strict=True):
        assert (a.dtype, a.shape) == (b.dtype, b.shape)
        assert (a.double() - b.double()).norm() <= (1e-2 if half else 1e-4) * b.double().norm()


def step(model, x, autocast=False, learn=True):
    """All that one step gives: the outputs, the gradients if it learns, and the buffers."""
    import torch

    x = x.clone().requires_grad_(learn)
    model.zero_grad()
    with torch.set_grad_enabled(learn), torch.autocast(DEVICE, torch.float16, autocast, cache_enabled=False):
        y = model(x)
    if learn:
        y.backward(torch.arange(y.numel(), device=DEVICE).sin().view(y.shape).to(y.dtype))
    gradients = [each.grad for each in (x, *model.parameters()) if each.grad is not None]
    return [y.detach(), *gradients, *(each.clone() for each in model.buffers())]


def assert_as_accurate(ours, theirs, x, **options):
    """Both take a step, and ours must be about as close to float64 as PyTorch's is, with the same types."""
    from copy import deepcopy

    exact = step(deepcopy(theirs).double(), x.double(), learn=options.get("learn", True))
    found, wanted = step(ours, x, **options), step(theirs, x, **options)
    assert found[0].stride() == wanted[0].stride()
    roundoff = 2.0**-10 if options.get("autocast") or x.element_size() == 2 else 2.0**-19
    for index, (a, b, true) in enumerate(zip(found, wanted, exact, strict=True)):
        assert (a.dtype, a.shape) == (b.dtype, b.shape)
        errors = [float((each.double() - true).norm()) for each in (a, b)]
        assert errors[0] <= 3 * errors[1] + roundoff * float(true.double().norm()), index


def ran():
    """The report, as each pass's layer and its problem's direction and epilogue, if finfarm ran it."""
    import finfarm.torch
    from finfarm.formats import parse_problem

    def short(problem):
        kind = getattr(problem, "direction", None) or getattr(problem, "phase", None)
        return " ".join([kind or ("Bwd" if problem.backward else "Fwd"), *problem.epilogue.steps])

    rows = [row for row in finfarm.torch.report(clear=True).rows if row.solver]
    return [f"{row.layer}: {short(parse_problem(row.problem)[0].problem)}" for row in rows]
