"""Convolution: a call's problems, its routes, and the operators that compiled graphs use."""

from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from finfarm.core import RefusedError
from finfarm.core.tensor import by
from finfarm.operations.conv.problem import Conv, Direction, output_size
from finfarm.operations.epilogue import NO_EPILOGUE, Activation, Epilogue
from finfarm.operations.vendor import scaled_convolution
from finfarm.runtime import internals
from finfarm.torch import tensors
from finfarm.torch.library import ACTIVATION, PLACE, define
from finfarm.torch.route import Builder, Route, Slot
from finfarm.torch.tensors import Sizes, aten

FORWARD, DATA, WEIGHTS = "forward", "data gradient", "weight gradient"

# Each pass's direction. A transposed convolution's passes are a plain one's, with the two images exchanged.
_DIRECTIONS = {
    FORWARD: (Direction.FORWARD, Direction.BACKWARD_DATA),
    DATA: (Direction.BACKWARD_DATA, Direction.FORWARD),
    WEIGHTS: (Direction.BACKWARD_WEIGHTS, Direction.BACKWARD_WEIGHTS),
}


class Window(NamedTuple):
    """The arguments that follow the tensors in `aten::convolution`."""

    stride: Sizes
    padding: Sizes
    dilation: Sizes
    transposed: bool
    output_padding: Sizes
    groups: int

    @staticmethod
    def of(arguments: Sequence[Any], axes: int) -> "Window":
        """PyTorch also takes one number for every axis."""

        def spelled_out(sizes: int | Sequence[int]) -> Sizes:
            listed = (sizes,) if isinstance(sizes, int) else tuple(sizes)
            return listed * axes if len(listed) == 1 else listed

        stride, padding, dilation, transposed, extra, groups = arguments
        return Window(*map(spelled_out, (stride, padding, dilation)), transposed, spelled_out(extra), groups)  # type: ignore[call-arg, arg-type]

    def output_shape(self, x: Sequence[int], w: Sequence[int]) -> Sizes:
        axes = (x[2:], w[2:], self.padding, self.stride, self.dilation)
        if not self.transposed:
            return x[0], w[0], *map(output_size, *axes)
        sizes = (
            (size - 1) * stride - 2 * pad + dilation * (taps - 1) + extra + 1
            for size, taps, pad, stride, dilation, extra in zip(*axes, self.output_padding, strict=False)
        )
        return x[0], w[1] * self.groups, *sizes


class ConvCall(NamedTuple):
    """A convolution on one shape of input. All its tensors are channels-last if `last`."""

    x: Sizes
    w: Sizes
    dtype: torch.dtype
    window: Window
    last: bool
    tf32: bool

    @staticmethod
    def of(x: Tensor, w: Tensor, window: Sequence[Any], last: bool) -> "ConvCall":
        tf32 = uses_tf32(x.dtype, x.device)
        return ConvCall(tuple(x.shape), tuple(w.shape), x.dtype, Window.of(window, w.ndim - 2), last, tf32)

    def __str__(self) -> str:
        return f"convolution of {by(self.x)} by {by(self.w)}"

    @property
    def flops(self) -> int:
        pixels = self.x if self.window.transposed else self.window.output_shape(self.x, self.w)
        return 2 * self.x[0] * prod(pixels[2:]) * prod(self.w)

    def problem(self, part: str, epilogue: Epilogue) -> Conv:
        """A 1D convolution is a 2D one over a single row."""
        stride, pad, dilation, transposed, _, groups = self.window
        y = self.window.output_shape(self.x, self.w)
        (n, c, *image), (_, k, *out) = (y, self.x) if transposed else (self.x, y)
        row = (1,) if len(image) == 1 else ()
        shapes = ((*row, *image), (*row, *self.w[2:]), (*row, *out))
        steps = ((0,) * len(row) + pad, row + stride, row + dilation)
        direction, dtype = _DIRECTIONS[part][transposed], tensors.problem_type(self.dtype)
        layouts = (self.last, self.last, self.last)
        problem = Conv(direction, dtype, n, c, k, *shapes, *steps, groups, *layouts, epilogue, self.tf32)
        if problem.w.shape[:2] != self.w[:2]:
            raise RefusedError("the weights do not fit the input")
        return problem


def allows_tf32() -> bool:
    cudnn: Any = torch.backends.cudnn
    return not torch.version.hip and cudnn.conv.fp32_precision == "tf32"


def uses_tf32(dtype: torch.dtype, device: torch.device) -> bool:
    return dtype == torch.float32 and device.type == "cuda" and allows_tf32()


def same_padding(w: Sequence[int], dilation: Sizes) -> Sizes | None:
    """What padding="same" comes to, or None if it pads the two ends unequally."""
    reaches = [step * (taps - 1) for taps, step in zip(w[2:], dilation, strict=True)]
    return None if any(reach % 2 for reach in reaches) else tuple(reach // 2 for reach in reaches)


# Routes


def _forward(route: Route, call: ConvCall, epilogue: Epilogue, given: dict[str, Any]) -> list[Slot] | None:
    """A bias alone may also be added after the plain problem's winner."""
    epilogues = [epilogue, NO_EPILOGUE] if epilogue == Epilogue(bias=True) else [epilogue]
    if not (choice := route.choose(call, FORWARD, *epilogues[-1:] if call.window.transposed else epilogues)):
        return None
    [y] = route.launch(choice, len(call.x), {**given, "dy": given["x"]}).values()
    if choice.epilogue != epilogue:
        bias = route.call(aten.view.default, given["bias"], [-1] + [1] * (len(call.x) - 2))
        route.call(aten.add_.Tensor, y, bias)
    return [y]


def _backward(
    route: Route, call: ConvCall, dy: Tensor, x: Tensor, w: Tensor, wanted: Sequence[bool]
) -> list[Slot | None] | None:
    """dx and dw, each None if it is not wanted."""
    choices = [want and route.choose(call, part) for want, part in zip(wanted, (DATA, WEIGHTS), strict=True)]
    if not any(choices):
        return None

    def dense(tensor: Any) -> Any:
        if x.ndim == 3 and call.last:
            rows = route.call(aten.contiguous.default, route.call(aten.transpose.int, tensor, 1, 2))
            return route.call(aten.transpose.int, rows, 1, 2)
        return route.call(
            aten.contiguous.default, tensor, memory_format=tensors.memory_format(x.ndim, call.last)
        )

    dz = dy if dy.stride() == tensors.dense_strides(dy.shape, call.last) else dense(dy)
    given = {"x": dz, "w": w, "dy": x} if call.window.transposed else {"x": x, "w": w, "dy": dz}
    found = [next(iter(route.launch(each, x.ndim, given).values())) if each else None for each in choices]
    left = [want and not choice for want, choice in zip(wanted, choices, strict=True)]
    if any(left):
        theirs = route.call(aten.convolution_backward.default, dz, x, w, None, *call.window, [*left, False])
        found[left.index(True)] = dense(theirs[left.index(True)])
    return found


def _eager_call(x: Tensor, w: Tensor, window: Sequence[Any]) -> ConvCall:
    """The results get the layout that PyTorch would give them."""
    last = x.ndim > 3 and internals.convolution_format(x, w, window) != torch.contiguous_format
    return ConvCall.of(x, w, window, last)


def _is_well_formed(x: Tensor, w: Tensor, bias: Tensor | None, window: Sequence[Any]) -> bool:
    """If a call is not, PyTorch says what is wrong."""
    if not (x.ndim == w.ndim > 2 and x.dtype == w.dtype):
        return False
    stride, padding, dilation, transposed, extra, groups = Window.of(window, w.ndim - 2)
    filters = w.shape[1] * groups if transposed else w.shape[0]
    fits = bias is None or (bias.shape, bias.dtype) == ((filters,), x.dtype)
    return fits and {*map(len, (stride, padding, dilation, extra))} == {w.ndim - 2} and min(stride) > 0


def _convolution(route: Route, x: Tensor, w: Tensor, bias: Tensor | None, *window: Any) -> Any:
    if not _is_well_formed(x, w, bias, window):
        return None
    given = {"x": x, "w": w, "bias": bias}
    return _forward(route, _eager_call(x, w, window), Epilogue(bias=bias is not None), given)


def _convolution_backward(route: Route, dy: Tensor, x: Tensor, w: Tensor, _: Any, *rest: Any) -> Any:
    *window, wanted = rest
    if dy.dtype != x.dtype or not _is_well_formed(x, w, None, window):
        return None
    if not (found := _backward(route, _eager_call(x, w, window), dy, x, w, wanted[:2])):
        return None
    dbias = route.call(aten.sum.dim_IntList, dy, tensors.all_but_channels(dy.ndim)) if wanted[2] else None
    return *found, dbias


ATEN: dict[str, Builder] = {
    "aten::convolution": _convolution,
    "aten::convolution_backward": _convolution_backward,
}

# The operators of compiled graphs. They take their layout as an argument, and have no gradients of their own.

WINDOW = "int[] stride, int[] padding, int[] dilation, bool transposed, int[] output_padding, int groups"


def _fused_route(route: Route, x: Tensor, w: Tensor, scale: Any, bias: Any, residual: Any, *rest: Any) -> Any:
    *window, activation, slope, last, route.layer, route.strict = rest
    if not _is_well_formed(x, w, bias, window):
        return None
    function = Activation(activation) if activation else None
    epilogue = Epilogue(bias is not None, residual is not None, function, scale is not None)
    given = {"x": x, "w": w, "scale": scale, "bias": bias, "residual": residual, "negative_slope": slope}
    return _forward(route, ConvCall.of(x, w, window, last), epilogue, given)


def _fused_in_pytorch(x: Tensor, w: Tensor, scale: Any, bias: Any, residual: Any, *rest: Any) -> Tensor:
    *window, activation, slope, last, _, _ = rest
    y = tensors.finish(scaled_convolution(x, w, scale, bias, window), residual, activation, slope)
    return tensors.as_result(y, last)


def _fused_fake(x: Tensor, w: Tensor, scale: Any, bias: Any, residual: Any, *rest: Any) -> Tensor:
    *window, _, _, last, _, _ = rest
    return tensors.empty(Window.of(window, w.ndim - 2).output_shape(x.shape, w.shape), x, last)


def _gradients_route(route: Route, dy: Tensor, x: Tensor, w: Tensor, wanted: list[bool], *rest: Any) -> Any:
    *window, last, route.layer, route.strict = rest
    if dy.dtype != x.dtype or not _is_well_formed(x, w, None, window):
        return None
    found = _backward(route, ConvCall.of(x, w, window, last), dy, x, w, wanted)
    return found and [[each for each in found if each]]


def _gradients_in_pytorch(dy: Tensor, x: Tensor, w: Tensor, wanted: list[bool], *rest: Any) -> list[Tensor]:
    *window, last, _, _ = rest
    found = aten.convolution_backward.default(dy, x, w, None, *window, (*wanted, False))
    return [tensors.as_result(each, last) for each, want in zip(found, wanted, strict=False) if want]


def _gradients_fake(dy: Tensor, x: Tensor, w: Tensor, wanted: list[bool], *rest: Any) -> list[Tensor]:
    *_, last, _, _ = rest
    return [tensors.empty(each.shape, x, last) for each, want in zip((x, w), wanted, strict=True) if want]


fused = define(
    "convolution(Tensor x, Tensor w, Tensor? scale, Tensor? bias, Tensor? residual, "
    f"{WINDOW}, {ACTIVATION}, {PLACE}) -> Tensor",
    _fused_in_pytorch,
    _fused_fake,
)
gradients = define(
    f"convolution_backward(Tensor dy, Tensor x, Tensor w, bool[] wanted, {WINDOW}, {PLACE}) -> Tensor[]",
    _gradients_in_pytorch,
    _gradients_fake,
)
COMPILED: dict[str, Builder] = {fused.name(): _fused_route, gradients.name(): _gradients_route}
