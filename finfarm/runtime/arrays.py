"""Launching a program on arrays: host arrays are copied, and a library's are used in place."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np

from finfarm.core import DType, RefusedError, Role, Tensor
from finfarm.core.plan import WORKSPACE
from finfarm.runtime.libraries import Library, place
from finfarm.runtime.program import Program

Arrays = Mapping[str, Any]


@dataclass(frozen=True)
class Copying:
    """Copies host arrays in, launches, and copies the outputs back. `tensors` has the caller's names."""

    program: Program
    tensors: Mapping[str, Tensor]

    def __call__(self, inputs: Arrays) -> dict[str, Any]:
        device, tensors = self.program.device, self.tensors.items()
        data = {t.name: _packed(name, t, inputs[name]) for name, t in tensors if t.role is not Role.OUT}
        sizes = {WORKSPACE: self.program.plan.workspace, **{t.name: t.nbytes for _, t in tensors}}
        device.activate()
        with ExitStack() as stack:
            addresses = {}
            for name, nbytes in sizes.items():
                addresses[name] = device.allocate(nbytes)
                stack.callback(device.free, addresses[name])
            for name, content in data.items():
                device.upload(addresses[name], content)
            self.program(addresses, inputs)
            return {
                name: t.unpack(
                    np.frombuffer(device.download(addresses[t.name], t.nbytes), t.dtype.numpy).copy()
                )
                for name, t in tensors
                if t.role is not Role.IN
            }


class InPlace:
    """Launches on a library's arrays, on its current stream, with outputs and workspace from its allocator.

    The constructor does as much as it can, since `__call__` runs for every layer of a training step.
    """

    def __init__(
        self, program: Program, tensors: Mapping[str, Tensor], library: Library, device: str
    ) -> None:
        self._program, self._tensors, self._library, self._device = program, tensors, library, device
        self._alignment = program.plan.alignment
        self._read, self._made, self._updated = [], [], []
        for name, t in tensors.items():
            if t.role is Role.OUT:
                self._made.append((name, t.name, library.maker(t)))
            else:
                self._read.append((name, t.name, library.matcher(t)))
            if t.role is Role.INOUT:
                self._updated.append(name)
        workspace = Tensor(WORKSPACE, DType.INT8, (program.plan.workspace,), Role.OUT)
        self._workspace = library.scratch_maker(workspace) if workspace.size else None

    def __call__(self, inputs: dict[str, Any]) -> dict[str, Any]:
        """`inputs` takes any copies that are made, and so keeps them until the launch is enqueued."""
        library = self._library
        if library.current() != library.index:
            with library.selected():
                return self(inputs)
        addresses, outputs, address_of = {}, {}, library.address
        for name, ours, matches in self._read:
            array = inputs[name]
            if not matches(array) or (address := address_of(array)) % self._alignment:
                inputs[name] = self._conformed(name, array)
                address = address_of(inputs[name])
            addresses[ours] = address
        for name, ours, make in self._made:
            outputs[name] = array = make()
            addresses[ours] = address_of(array)
        for name in self._updated:
            outputs[name] = inputs[name]
        if self._workspace:
            workspace = self._workspace()
            addresses[WORKSPACE] = address_of(workspace)
        self._program.device.activate()  # a new thread, such as autograd's, has no context yet
        self._program(addresses, inputs, library.stream())
        return outputs

    def _conformed(self, name: str, array: Any) -> Any:
        """The array in this library, copied if its order in memory or its alignment is not the kernel's."""
        library, tensor = self._library, self._tensors[name]
        if not hasattr(array, "__dlpack__"):
            raise RefusedError(f"{name} must be an array on {self._device}, not a {type(array).__name__}")
        if place(array) != self._device:
            raise RefusedError(f"{name} must be on {self._device}, not {place(array)}")
        if not isinstance(array, library.array):
            array = library.from_dlpack(array)
        (shape, dtype, strides, _), wanted = library.signature(array), library.expected(tensor)
        _check(name, (tuple(shape), dtype), wanted[:2])
        ordered = all(size == 1 or a == b for size, a, b in zip(shape, strides, wanted[2], strict=True))
        if ordered and library.address(array) % self._alignment == 0:
            return array
        if tensor.role is Role.INOUT:
            raise RefusedError(
                f"{name} is updated in place, so it must be dense and aligned to {self._alignment} bytes"
            )
        copy = library.scratch_maker(tensor)()
        copy[...] = array
        return copy


def _packed(name: str, tensor: Tensor, given: Any) -> bytes:
    if place(given) != "cpu":
        raise RefusedError(f"{name} is on {place(given)}, but the first input is on the host")
    array = np.asarray(given)
    _check(name, (array.shape, array.dtype), (tensor.shape, tensor.dtype.numpy))
    return tensor.pack(array).tobytes()


def _check(name: str, found: tuple[object, object], wanted: tuple[object, object]) -> None:
    """Both are a shape and a type."""
    if found[0] != wanted[0]:
        raise RefusedError(f"{name} must have the shape {wanted[0]}, not {found[0]}")
    if found[1] != wanted[1]:
        raise RefusedError(f"{name} must be {wanted[1]}, not {found[1]}")
