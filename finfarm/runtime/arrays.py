"""Run a plan on NumPy arrays."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any

import numpy as np

from finfarm.backends.base import Device
from finfarm.backends.plan import WORKSPACE, Plan
from finfarm.problems import BatchNorm, Problem, RefusedError, Role, Tensor
from finfarm.problems.batchnorm import SCALARS
from finfarm.problems.tensor import Array
from finfarm.runtime.program import Program


def run_arrays(
    device: Device,
    problem: Problem,
    plan: Plan,
    binaries: Sequence[bytes],
    inputs: Mapping[str, Any],
    names: Mapping[str, str] | None = None,
) -> dict[str, Array]:
    """Copy the inputs in, launch, and return the outputs, updated running statistics included.

    `names` maps the caller's names for the tensors to the problem's, where they differ.
    """
    theirs = {t.name: t.name for t in problem.tensors} | {ours: name for name, ours in (names or {}).items()}
    arrays = _checked(problem, inputs, theirs)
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
            theirs[t.name]: t.unpack(
                np.frombuffer(device.download(addresses[t.name], t.nbytes), t.dtype.numpy).copy()
            )
            for t in problem.tensors
            if t.role is not Role.IN
        }


def _checked(problem: Problem, inputs: Mapping[str, Any], theirs: Mapping[str, str]) -> dict[str, Array]:
    wanted = {theirs[tensor.name]: tensor for tensor in problem.tensors if tensor.role is not Role.OUT}
    given = inputs.keys() - (SCALARS if isinstance(problem, BatchNorm) else ())
    if given != wanted.keys():
        raise RefusedError(
            f"this problem takes {', '.join(wanted)}; got {', '.join(sorted(given)) or 'none'}"
        )
    return {t.name: _packed(replace(t, name=name), np.asarray(inputs[name])) for name, t in wanted.items()}


def _packed(tensor: Tensor, array: Array) -> Array:
    if array.shape != tensor.shape:
        raise RefusedError(f"{tensor.name} must have the shape {tensor.shape}, not {array.shape}")
    if array.dtype != tensor.dtype.numpy:
        raise RefusedError(f"{tensor.name} must be {tensor.dtype.numpy}, not {array.dtype}")
    return tensor.pack(array)
