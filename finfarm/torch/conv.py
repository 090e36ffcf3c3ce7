"""Convolution: its three passes, each on a winner or on PyTorch's kernel, and the operators over them."""

from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from finfarm.core import RefusedError
from finfarm.operations.conv.problem import Conv, Direction, output_size
from finfarm.runtime import native
from finfarm.torch import winners
from finfarm.torch.winners import DTYPES, ROUTES, Pass, Table, Terms, declined, layout, must_repeat, outline

Sizes = tuple[int, ...]

# A transposed convolution's passes are a plain one's, with the tensors in other parts.
_PLAIN: list[tuple[Direction, dict[str, str]]] = [(direction, {}) for direction in Direction]
_TRANSPOSED = [
    (Direction.BACKWARD_DATA, {"x": "dy", "y": "dx"}),
    (Direction.FORWARD, {"dy": "x", "dx": "y"}),
    (Direction.BACKWARD_WEIGHTS, {"dy": "x", "x": "dy"}),
]


class Window(NamedTuple):
    """The arguments that follow the tensors in `aten::convolution`."""

    stride: Sizes
    padding: Sizes
    dilation: Sizes
    transposed: bool
    output_padding: Sizes
    groups: int

    @staticmethod
    def of(arguments: Sequence[Any]) -> "Window":
        return Window._make(tuple(each) if isinstance(each, Sequence) else each for each in arguments)

    def output_shape(self, x: Sequence[int], w: Sequence[int]) -> Sizes:
        axes = (x[2:], w[2:], self.padding, self.stride, self.dilation)
        if not self.transposed:
            return x[0], w[0], *map(output_size, *axes)
        sizes = (
            (size - 1) * stride - 2 * pad + dilation * (taps - 1) + extra + 1
            for size, taps, pad, stride, dilation, extra in zip(*axes, self.output_padding, strict=True)
        )
        return x[0], w[1] * self.groups, *sizes


class Route:
    """The passes of one layer on one shape of input. Every result is dense, in `layout`."""

    def __init__(
        self, window: Window, layout: torch.memory_format, dtype: torch.dtype, passes: Sequence[Pass]
    ) -> None:
        self.window, self.layout, self._dtype = window, layout, dtype
        self.tuned = any(each is not declined for each in passes)
        self._forward, self._data, self._weights = passes

    @cached_property
    def eager(self) -> Callable[[Tensor, Tensor], Tensor]:
        """From x and w, before any cast, to y with its gradient: in C++ where that can be."""
        apply: Callable[[Tensor, Tensor], Tensor] = self._in_python
        if passes := winners.launchers(self._forward, self._data, self._weights):
            apply = native.module().Convolution(*passes, *self.window, self.layout, self._dtype).apply
        return apply

    def _in_python(self, x: Tensor, w: Tensor) -> Tensor:
        y: Tensor = _Eager.apply(x.to(self._dtype), w.to(self._dtype), self)  # type: ignore[no-untyped-call]
        return y

    def forward(self, x: Tensor, w: Tensor) -> Tensor:
        if found := self._forward(x=x, w=w):
            return found["y"]
        return torch.convolution(x, w, None, *self.window).contiguous(memory_format=self.layout)

    def backward(self, dy: Tensor, x: Tensor, w: Tensor, wanted: Sequence[bool]) -> list[Tensor | None]:
        dy = dy.contiguous(memory_format=self.layout)
        data, weights = wanted[0] and self._data(dy=dy, w=w), wanted[1] and self._weights(x=x, dy=dy)
        found = [data["dx"] if data else None, weights["dw"] if weights else None]
        left = (wanted[0] and not data, wanted[1] and not weights)
        if any(left):
            for index, gradient in enumerate(_pytorch_backward(dy, x, w, self.window, left)):
                if left[index]:
                    found[index] = gradient.contiguous(memory_format=self.layout)
        return found


def route(x: Tensor, w: Tensor, window: Window, dtype: torch.dtype) -> Route:
    """`dtype` is the one that x and w will have by the time of the call."""
    tf32 = dtype is torch.float32 and x.is_cuda and _allows_tf32()
    return _route(
        winners.table, x.shape, x.stride(), w.shape, w.stride(), dtype, x.device, window, must_repeat(), tf32
    )


def _allows_tf32() -> bool:
    cudnn: Any = torch.backends.cudnn
    return not torch.version.hip and cudnn.conv.fp32_precision == "tf32"


@lru_cache(ROUTES)
def _route(
    table: Table,
    x: torch.Size,
    x_strides: Sizes,
    w: torch.Size,
    w_strides: Sizes,
    dtype: torch.dtype,
    device: torch.device,
    window: Window,
    *terms: bool,
) -> Route:
    order = layout(outline(x, x_strides), outline(w, w_strides))
    problems = _problems(tuple(x), tuple(w), dtype, window, order != torch.contiguous_format)
    passes = [table.find(p, device, Terms(*terms), names) for p, names in problems]
    return Route(window, order, dtype, passes or [declined] * 3)


def _problems(
    x: Sizes, w: Sizes, dtype: torch.dtype, window: Window, last: bool
) -> list[tuple[Conv, dict[str, str]]]:
    """None for a call that is not one of finfarm's problems. If it is wrong, PyTorch says how."""
    stride, pad, dilation, transposed, extra, groups = window
    if dtype not in DTYPES or {len(x) - 2, len(w) - 2, *map(len, (stride, pad, dilation, extra))} != {
        len(stride)
    }:
        return []
    y = window.output_shape(x, w)
    (n, c, *image), (_, k, *out) = (y, x) if transposed else (x, y)
    sizes = (DTYPES[dtype], n, c, k, tuple(image), w[2:], tuple(out), pad, stride, dilation, groups)
    try:
        found = [
            (Conv(way, *sizes, last, last, last), names)
            for way, names in (_TRANSPOSED if transposed else _PLAIN)
        ]
    except RefusedError:
        return []
    return found if found[0][0].w.shape == w else []


def _pytorch_backward(dy: Tensor, x: Tensor, w: Tensor, window: Window, wanted: Sequence[bool]) -> Any:
    return torch.ops.aten.convolution_backward.default(dy, x, w, None, *window, (*wanted, False))[:2]


def autocast(x: Tensor, w: Tensor, device_type: str) -> tuple[torch.dtype, torch.dtype]:
    """The types that a convolution takes these tensors in."""
    if not torch.is_autocast_enabled(device_type):
        return x.dtype, w.dtype
    cast = torch.get_autocast_dtype(device_type)
    return cast if x.dtype in DTYPES else x.dtype, cast if w.dtype in DTYPES else w.dtype


class _Eager(torch.autograd.Function):
    """The operator without the dispatcher, whose trips through Python would cost more than the launch."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, w: Tensor, route: Route) -> Tensor:
        ctx.route = route
        ctx.save_for_backward(x, w)
        return route.forward(x, w)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        x, w = ctx.saved_tensors
        if winners.needs_pytorch(dy):
            return *_pytorch_backward(dy, x, w, ctx.route.window, ctx.needs_input_grad[:2]), None
        return *ctx.route.backward(dy, x, w, ctx.needs_input_grad), None


_WINDOW = "int[] stride, int[] padding, int[] dilation, bool transposed, int[] output_padding, int groups"


@torch.library.custom_op(
    "finfarm::convolution", mutates_args=(), schema=f"(Tensor x, Tensor w, {_WINDOW}) -> Tensor"
)
def convolution(x: Tensor, w: Tensor, *window: Any) -> Tensor:
    return route(x, w, Window.of(window), x.dtype).forward(x, w)


@torch.library.custom_op(
    "finfarm::convolution_backward",
    mutates_args=(),
    schema=f"(Tensor dy, Tensor x, Tensor w, bool[] wanted, {_WINDOW}) -> Tensor[]",
)
def convolution_backward(dy: Tensor, x: Tensor, w: Tensor, wanted: list[bool], *window: Any) -> list[Tensor]:
    """Those of dx and dw that are wanted."""
    found = route(x, w, Window.of(window), x.dtype).backward(dy, x, w, wanted)
    return [gradient for gradient in found if gradient is not None]


def _empty(shape: Sequence[int], x: Tensor, w: Tensor) -> Tensor:
    return torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=layout(x, w))


@convolution.register_fake
def _(x: Tensor, w: Tensor, *window: Any) -> Tensor:
    return _empty(Window.of(window).output_shape(x.shape, w.shape), x, w)


@convolution_backward.register_fake
def _(dy: Tensor, x: Tensor, w: Tensor, wanted: list[bool], *window: Any) -> list[Tensor]:
    return [_empty(tensor.shape, x, w) for tensor, needed in zip((x, w), wanted, strict=True) if needed]


def _save(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.window = Window.of(inputs[2:])


def _differentiate(ctx: Any, dy: Tensor) -> Any:
    (x, w), wanted = ctx.saved_tensors, ctx.needs_input_grad[:2]
    found = iter(convolution_backward(dy, x, w, wanted, *ctx.window))
    return *(next(found) if needed else None for needed in wanted), *[None] * len(ctx.window)


def _cast(device_type: str, x: Tensor, w: Tensor, *window: Any) -> Any:
    x_type, w_type = autocast(x, w, device_type)
    x, w = x.to(x_type), w.to(w_type)
    with torch.autocast(device_type, enabled=False):
        return convolution(x, w, *window)


convolution.register_autograd(_differentiate, setup_context=_save)
torch.library.impl("finfarm::convolution", "AutocastCPU", partial(_cast, "cpu"))
torch.library.impl("finfarm::convolution", "AutocastCUDA", partial(_cast, "cuda"))
