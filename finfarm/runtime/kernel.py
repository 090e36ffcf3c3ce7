"""A prepared kernel: what `finfarm.prepare` and a bundle return."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from threading import Lock
from typing import Any

from finfarm.backends import open_device
from finfarm.core import Problem, RefusedError, Role
from finfarm.core.plan import Plan
from finfarm.runtime import native
from finfarm.runtime.arrays import Copying, InPlace
from finfarm.runtime.libraries import Torch, gpu_of, library_of, place
from finfarm.runtime.program import Program

Launcher = Callable[[dict[str, Any]], dict[str, Any]]


class Kernel:
    """Call it with a problem's inputs by name, from any thread, to get a dict of its outputs.

    `names` maps the caller's names for the tensors to the problem's, where they differ.
    """

    def __init__(
        self,
        device: str,
        problem: Problem,
        plan: Plan,
        binaries: Sequence[bytes],
        names: Mapping[str, str] | None = None,
    ) -> None:
        platform, _, index = device.partition(":")
        self._device = "cpu" if platform == "cpu" else f"{platform}:{int(index or 0)}"
        self._program = Program(open_device(device), plan, binaries, problem.scalars, resident=True)
        self._lock = Lock()
        theirs = {ours: name for name, ours in (names or {}).items()}
        self._tensors = {theirs.get(t.name, t.name): t for t in problem.tensors}
        self._wanted = {name: t for name, t in self._tensors.items() if t.role is not Role.OUT}.keys()
        self._settings = list(problem.scalars)
        self._allowed = self._wanted | self._settings
        self._first = next(iter(self._wanted))
        self._launchers: dict[type, Launcher] = {}
        self._quick: Callable[[dict[str, Any]], dict[str, Any] | None] | None = None

    def __call__(self, **inputs: Any) -> dict[str, Any]:
        return (self._quick and self._quick(inputs)) or self._launch(inputs, again=True)

    def _launch(self, inputs: dict[str, Any], again: bool) -> dict[str, Any]:
        """In Python. If the kernel may be called `again`, later calls on tensors go through C++."""
        if not self._wanted <= inputs.keys() <= self._allowed:
            given = ", ".join(sorted(inputs)) or "none"
            raise RefusedError(f"this problem takes {', '.join(self._wanted)}; got {given}")
        first = inputs[self._first]
        with self._lock:
            return (self._launchers.get(type(first)) or self._launcher(first, again))(inputs)

    def _launcher(self, first: object, again: bool) -> Launcher:
        """The first input's library is the outputs'."""
        if (library := library_of(first)) is None:
            return Copying(self._program, self._tensors)
        if place(first) != self._device:
            raise RefusedError(f"{self._first} must be on {self._device}, not {place(first)}")
        if again and isinstance(library, Torch) and self._native:
            self._quick = self._native.prepared(list(self._tensors), self._settings)
        launcher = self._launchers[type(first)] = InPlace(self._program, self._tensors, library, self._device)
        return launcher

    @cached_property
    def _native(self) -> Any:
        return native.launcher(self._program, self._tensors, Torch.on(self._device))


def native_launcher(kernel: Kernel) -> Any:
    """The kernel as C++ can launch it, or None."""
    return kernel._native


def run_once(prepare: Callable[[str | None], Kernel], inputs: dict[str, Any]) -> dict[str, Any]:
    """Prepare a kernel on the GPU that holds the inputs, if one does, and call it."""
    with gpu_of(inputs.values()) as device:
        return prepare(device)._launch(inputs, again=False)
