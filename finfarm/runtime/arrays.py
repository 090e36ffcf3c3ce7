"""Run a plan on NumPy arrays."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from typing import Any

import numpy as np

from finfarm.backends.base import Device
from finfarm.backends.plan import WORKSPACE, Plan
from finfarm.problems import BatchNorm, Problem, RefusedError, Role, Tensor
from finfarm.problems.batchnorm import SCALARS
from finfarm.problems.tensor import Array
from finfarm.runtime.program import Program


def run_arrays(
    device: Device, problem: Problem, plan: Plan, binaries: Sequence[bytes], inputs: Mapping[str, Any]
) -> dict[str, Array]:
    """Copy the inputs in, launch, and return the outputs, updated running statistics included."""
    arrays = _checked(problem, inputs)
    settings = {name: float(inputs.get(name, default)) for name, default in SCALARS.items()}
    with ExitStack() as stack:
        program = stack.enter_context(closing(Program(device, plan, binaries)))
        addresses = {}
        for name, nbytes in {
            WORKSPACE: plan.workspace,
            **{t.name: t.nbytes for t in problem.tensors},
        }.items():
            addresses[name] = device.allocate(nbytes)
            stack.callback(device.free, addresses[name])
        for name, array in arrays.items():
            device.upload(addresses[name], array.tobytes())
        program(addresses, settings)
        return {
            t.name: t.unpack(
                np.frombuffer(device.download(addresses[t.name], t.nbytes), t.dtype.numpy).copy()
            )
            for t in problem.tensors
            if t.role is not Role.IN
        }


def _checked(problem: Problem, inputs: Mapping[str, Any]) -> dict[str, Array]:
    wanted = {tensor.name: tensor for tensor in problem.tensors if tensor.role is not Role.OUT}
    given = inputs.keys() - (SCALARS if isinstance(problem, BatchNorm) else ())
    if given != wanted.keys():
        raise RefusedError(
            f"this problem takes {', '.join(wanted)}; got {', '.join(sorted(given)) or 'none'}"
        )
    return {name: _packed(tensor, np.asarray(inputs[name])) for name, tensor in wanted.items()}


def _packed(tensor: Tensor, array: Array) -> Array:
    if array.shape != tensor.shape:
        raise RefusedError(f"{tensor.name} must have the shape {tensor.shape}, not {array.shape}")
    if array.dtype != tensor.dtype.numpy:
        raise RefusedError(f"{tensor.name} must be {tensor.dtype.numpy}, not {array.dtype}")
    return tensor.pack(array)
