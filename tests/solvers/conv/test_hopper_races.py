"""Races in the Hopper pipeline. The CPU imitation cannot show them, since its copies complete at once."""

from contextlib import ExitStack, closing

import numpy as np
import pytest

from finfarm.backends import open_device
from finfarm.core.plan import WORKSPACE
from finfarm.formats import parse_problem
from finfarm.runtime.program import Program
from finfarm.solvers import registry
from tests.solvers.spelling import LAST

LAUNCHES = 30


@pytest.mark.parametrize("layout", ["", LAST])
@pytest.mark.parametrize(("groups", "strips", "width"), [(2, 1, 1), (2, 1, 4), (3, 2, 2)])
def test_a_residual_is_read_before_its_stage_is_refilled(groups, strips, width, layout, pool):
    """The bias is zero and x · w is too, so y must be the residual."""
    device, solver = open_device(), registry()["ConvHopperData"]
    target = device.info.target
    if not target.has("wgmma"):
        pytest.skip("FINFARM_TEST_DEVICE names no Hopper GPU")
    command = f"convfp16 -n 4 -c 64 -H 128 -W 128 -k 256 -y 1 -x 1 -F 1 --epilogue bias,add {layout}"
    p = parse_problem(command)[0].problem
    params = solver.space(p, target)[0] | {"groups": groups, "strips": strips, "width": width, "outgoing": 1}
    plan = solver.plan(p, target, params)
    residual = np.random.default_rng(0).integers(1, 1000, p.y.size).astype(np.float16).tobytes()
    with ExitStack() as stack:
        addresses = {WORKSPACE: 0}
        for tensor in p.tensors:
            addresses[tensor.name] = address = device.allocate(tensor.nbytes)
            stack.callback(device.free, address)
            device.fill(address, 0, tensor.nbytes, device.stream)
        device.upload(addresses["residual"], residual)
        binaries = [code.binary for code in pool.compile(plan, target)]
        program = stack.enter_context(closing(Program(device, plan, binaries, p.scalars)))
        wrong = 0
        for _ in range(LAUNCHES):
            program(addresses)
            wrong += device.download(addresses["y"], p.y.nbytes) != residual
    assert not wrong
