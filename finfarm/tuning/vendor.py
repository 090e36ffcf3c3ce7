"""A problem as PyTorch computes it: with cuDNN, MIOpen or its own kernels. Importing this imports torch."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch

from finfarm.backends.base import Device
from finfarm.backends.plan import Plan
from finfarm.problems import BatchNorm, Conv, Direction, Phase, Problem, RefusedError, Role, Tensor
from finfarm.problems.batchnorm import SCALARS
from finfarm.runtime.libraries import torch_type

Tensors = Mapping[str, torch.Tensor]

NATIVE = "Native"
BATCH_NORM = {
    NATIVE: torch.ops.aten.native_batch_norm,
    "Cudnn": torch.ops.aten.cudnn_batch_norm,
    "Miopen": torch.ops.aten.miopen_batch_norm,
}


def empty(tensor: Tensor, device: str | torch.device) -> torch.Tensor:
    return torch.empty_strided(tensor.shape, tensor.strides, dtype=torch_type(tensor.dtype), device=device)


def compute(p: Problem, tensors: Tensors, library: bool = True) -> dict[str, torch.Tensor]:
    """New tensors for the outputs; running statistics are updated in place.

    `tensors` has the outputs too, for their shapes and layouts. Without `library`, a batch norm runs on
    PyTorch's own kernels even where PyTorch would call the vendor's.
    """
    found = _conv(p, tensors) if isinstance(p, Conv) else _batchnorm(p, tensors, library)
    return {t.name: found[t.name] for t in p.tensors if t.role is Role.OUT}


def _conv(p: Conv, tensors: Tensors) -> Tensors:
    x, w, y = (tensors[t.name] for t in p.tensors)
    window = (p.stride, p.pad, p.dilation, False, (0,) * p.dims, p.groups)
    if p.direction is Direction.FORWARD:
        return {"y": torch.ops.aten.convolution(x, w, None, *window)}
    data = p.direction is Direction.BACKWARD_DATA
    dx, dw, _ = torch.ops.aten.convolution_backward(y, x, w, None, *window, (data, not data, False))
    return {"dx": dx, "dw": dw}


def _batchnorm(p: BatchNorm, tensors: Tensors, library: bool) -> Tensors:
    x, scale, epsilon = tensors["x"], tensors["scale"], SCALARS["epsilon"]
    backend = batch_norm_backend(x, scale, p.phase is not Phase.INFERENCE) if library else NATIVE
    if p.phase is Phase.BACKWARD:
        saved = (tensors["saved_mean"], tensors["saved_inv_std"])
        dx, dscale, dbias = batch_norm_backward(backend, tensors["dy"], x, scale, saved, epsilon)
        return {"dx": dx, "dscale": dscale, "dbias": dbias}
    running = (tensors.get("running_mean"), tensors.get("running_var"))
    found = BATCH_NORM[backend](
        x, scale, tensors["bias"], *running, p.phase is Phase.TRAINING, SCALARS["momentum"], epsilon
    )
    return {"y": found[0], "saved_mean": found[1], "saved_inv_std": found[2]}


def batch_norm_backend(x: torch.Tensor, scale: torch.Tensor, training: bool) -> str:
    """What `torch.nn.functional.batch_norm` would choose: a key of BATCH_NORM."""
    if not x.is_cuda:
        return NATIVE
    return str(torch._C._select_batch_norm_backend(x, *[scale] * 4, training, SCALARS["epsilon"]).name)


def batch_norm_backward(
    backend: str,
    dy: torch.Tensor,
    x: torch.Tensor,
    scale: torch.Tensor,
    saved: Sequence[torch.Tensor],
    epsilon: float,
) -> Sequence[torch.Tensor]:
    """dx, dscale and dbias, from the saved mean and inverse deviation."""
    aten, rest = torch.ops.aten, (scale, None, None, *saved)
    if backend == NATIVE:
        found = aten.native_batch_norm_backward(dy, x, *rest, True, epsilon, (True, True, True))
    elif backend == "Miopen":
        found = aten.miopen_batch_norm_backward(x, dy, *rest, epsilon)
    else:
        found = aten.cudnn_batch_norm_backward(x, dy, *rest, epsilon, x.new_empty(0, dtype=torch.uint8))
    return tuple(found)


class Vendor:
    """PyTorch as a launchable, on a device's stream and raw addresses. It takes over the process's PyTorch."""

    plan = Plan((), deterministic=False)

    def __init__(self, problem: Problem, device: Device) -> None:
        self._problem, self._device, self._place = problem, device, torch.device("cpu")
        if (platform := device.info.target.platform) != "cpu":
            if not (torch.version.hip if platform == "amd" else torch.version.cuda):
                raise RefusedError(f"PyTorch {torch.__version__} was not built for {device.info.name}")
            self._place = torch.device("cuda", torch.cuda.current_device())  # opening the device set it
            stream = torch.cuda.ExternalStream(device.stream, self._place)  # type: ignore[no-untyped-call]
            torch.cuda.set_stream(stream)
        torch.backends.cudnn.benchmark = True
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False

    def __call__(self, addresses: Mapping[str, int]) -> None:
        """PyTorch allocates its own outputs, so they are copied to where they are checked."""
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
            memory = torch._C._construct_storage_from_data_pointer(addresses[t.name], self._place, t.nbytes)
            blank = torch.empty(0, dtype=torch_type(t.dtype), device=self._place)
            return blank.set_(memory, 0, t.shape, t.strides)

        return {t.name: view(t) for t in self._problem.tensors}
