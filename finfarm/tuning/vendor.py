"""A problem as PyTorch computes it: with cuDNN, MIOpen or its own kernels. Importing this imports torch."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import torch

from finfarm.backends.base import Device
from finfarm.core import Problem, RefusedError, Role, Tensor
from finfarm.core.plan import Plan
from finfarm.core.registry import operation_of
from finfarm.operations.vendor import Tensors
from finfarm.runtime import internals
from finfarm.runtime.libraries import torch_type


def empty(tensor: Tensor, device: str | torch.device) -> torch.Tensor:
    return torch.empty_strided(tensor.shape, tensor.strides, dtype=torch_type(tensor.dtype), device=device)


def compute(p: Problem, tensors: Tensors) -> dict[str, torch.Tensor]:
    """New tensors for the outputs; running statistics are updated in place.

    `tensors` has the outputs too, for their shapes and layouts.
    """
    found = operation_of(p).vendor(p, tensors)
    return {t.name: found[t.name] for t in p.tensors if t.role is Role.OUT}


def call_each(problems: Sequence[Problem], device: Device) -> None:
    """On zeros, in new threads. PyTorch remembers its choice of algorithm by thread, so none of them lasts.

    A failure shows later, when the problem is measured.
    """

    def call(problem: Problem) -> None:
        with suppress(Exception):
            compute(problem, {t.name: empty(t, place).zero_() for t in problem.tensors})

    if not torch.version.cuda:
        return
    place = torch.device("cuda", torch.cuda.current_device())
    torch.backends.cudnn.benchmark = True
    largest = max(sum(t.nbytes for t in problem.tensors) for problem in problems)
    count = min(len(os.sched_getaffinity(0)), 1 + device.info.memory // (8 * largest))
    with ThreadPoolExecutor(count) as threads:
        list(threads.map(call, problems))
    torch.cuda.synchronize()
    torch.cuda.empty_cache()


class Vendor:
    """PyTorch as a launchable, on a device's stream and raw addresses. It takes over the process's PyTorch."""

    def __init__(self, problem: Problem, device: Device) -> None:
        self._problem, self._device, self._place = problem, device, torch.device("cpu")
        self.plan = Plan(
            (), deterministic=False, error_gain=operation_of(problem).trials(problem).vendor_gain
        )
        if (platform := device.info.target.platform) != "cpu":
            if not (torch.version.hip if platform == "amd" else torch.version.cuda):
                raise RefusedError(f"PyTorch {torch.__version__} was not built for {device.info.name}")
            self._place = torch.device("cuda", torch.cuda.current_device())  # opening the device set it
            stream = torch.cuda.ExternalStream(device.stream, self._place)  # type: ignore[no-untyped-call]
            torch.cuda.set_stream(stream)
        torch.backends.cudnn.benchmark = True
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False

    def __call__(self, addresses: Mapping[str, int], _scalars: Mapping[str, float], /) -> None:
        """With the default scalars. PyTorch allocates its own outputs, so they are copied to be checked."""
        tensors = self._views(addresses)
        for name, found in compute(self._problem, tensors).items():
            tensors[name].copy_(found)

    @contextmanager
    def record(self, calls: Sequence[Mapping[str, int]]) -> Iterator[Callable[[], None]]:
        """Without that copy. A walk's outputs all stay alive, so that they rotate as any candidate's do."""
        sets = [self._views(addresses) for addresses in calls]
        outputs: list[Tensors] = []

        def walk() -> None:
            outputs[:] = [compute(self._problem, tensors) for tensors in sets]

        if self._place.type == "cpu":
            yield walk
            return
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(capture_error_mode="relaxed")
        try:
            walk()
        finally:
            graph.capture_end()
        yield graph.replay
        graph.reset()
        outputs.clear()
        torch.cuda.empty_cache()  # the next problem is allocated from the driver

    def _views(self, addresses: Mapping[str, int]) -> Tensors:
        def view(t: Tensor) -> torch.Tensor:
            memory = internals.storage_at(addresses[t.name], self._place, t.nbytes)
            blank = torch.empty(0, dtype=torch_type(t.dtype), device=self._place)
            return blank.set_(memory, 0, t.shape, t.strides)

        return {t.name: view(t) for t in self._problem.tensors}
