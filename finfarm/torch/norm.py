"""Batch norm and group norm: a call's problems, its routes, and the operators that compiled graphs use."""

from functools import partial
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from finfarm.core import Problem, RefusedError
from finfarm.core.tensor import by
from finfarm.operations.batchnorm.problem import BatchNorm, Phase
from finfarm.operations.epilogue import NO_EPILOGUE, Activation, Epilogue
from finfarm.operations.groupnorm.problem import GroupNorm
from finfarm.torch import tensors
from finfarm.torch.library import ACTIVATION, PLACE, define
from finfarm.torch.route import Builder, Route, Slot
from finfarm.torch.tensors import Sizes, aten

FORWARD, BACKWARD, INFERENCE = "forward", "backward", "inference"
_STATISTICS = ("saved_mean", "saved_inv_std")


class NormCall(NamedTuple):
    """A group norm, or with no `groups` a batch norm, on one shape of input."""

    x: Sizes
    dtype: torch.dtype
    groups: int
    last: bool
    affine: bool = True  # it has a scale or a bias
    running: bool = False  # it updates running statistics

    def __str__(self) -> str:
        return f"{'group' if self.groups else 'batch'} norm of {by(self.x)}"

    @property
    def flops(self) -> int:
        return 5 * prod(self.x)

    @property
    def statistics(self) -> Sizes:
        """The shape of the saved ones."""
        return (self.x[0], self.groups) if self.groups else (self.x[1],)

    def problem(self, part: str, epilogue: Epilogue) -> Problem:
        """An input with fewer than two spatial axes is an image of a single row."""
        n, c, *image = self.x
        sizes = (tensors.problem_type(self.dtype), n, c, (1,) * (2 - len(image)) + tuple(image))
        if self.groups:
            return GroupNorm(*sizes, self.groups, part == BACKWARD, self.affine, self.last, epilogue)
        if part == INFERENCE:
            return BatchNorm(Phase.INFERENCE, *sizes, True, self.last, epilogue=epilogue)
        if n * prod(image) == 1:
            raise RefusedError("one value a channel has no variance")
        phase = Phase.TRAINING if part == FORWARD else Phase.BACKWARD
        return BatchNorm(phase, *sizes, True, self.last, True, self.running and part == FORWARD, epilogue)


# Routes


def _launch(
    route: Route, call: NormCall, part: str, given: dict[str, Any], epilogue: Epilogue = NO_EPILOGUE
) -> dict[str, Slot] | None:
    """A scale or a bias that the layer lacks is all ones or all zeros."""
    if not (choice := route.choose(call, part, epilogue)):
        return None
    assert choice.problem
    given = {name: value for name, value in given.items() if value is not None}
    for name, make in (("scale", aten.new_ones.default), ("bias", aten.new_zeros.default)):
        if name not in given and any(tensor.name == name for tensor in choice.problem.tensors):
            given[name] = route.empty(call.x[1:2], torch.float32, make)
    return route.launch(choice, len(call.x), given)


def _eager(route: Route, part: str, groups: int, **given: Any) -> tuple[NormCall, dict[str, Slot]] | None:
    """The outputs of a call to one of PyTorch's operators, or None if it is left to PyTorch."""
    x = given["x"]
    vectors = [given.get(name) for name in ("scale", "bias", "running_mean", "running_var")]
    if x.ndim < 2 or any(each is not None and each.shape != x.shape[1:2] for each in vectors):
        return None  # PyTorch says what is wrong
    scale, bias, mean, var = (each is not None for each in vectors)
    call = NormCall(tuple(x.shape), x.dtype, groups, tensors.is_channels_last(x), scale or bias, mean)
    if not route.norms:
        route.leave(call, part, "batch_norm=False")
    elif mean != var or (part == INFERENCE and not mean):
        route.leave(call, part, "it lacks a running statistic")
    elif not x.is_contiguous(memory_format=tensors.memory_format(x.ndim, call.last)):
        route.leave(call, part, "its input is neither contiguous nor channels-last")
    elif found := _launch(route, call, part, given):
        return call, found
    return None


def _statistics_type(x: Tensor, *parameters: Tensor | None) -> torch.dtype:
    """That of the parameters, or of x if there are none."""
    return next((each.dtype for each in parameters if each is not None), x.dtype)


def _batch_norm(route: Route, x: Tensor, scale: Any, bias: Any, mean: Any, var: Any, *rest: Any) -> Any:
    training, momentum, epsilon = rest
    given = {"scale": scale, "bias": bias, "running_mean": mean, "running_var": var}
    part = FORWARD if training else INFERENCE
    if not (launched := _eager(route, part, 0, x=x, momentum=momentum, epsilon=epsilon, **given)):
        return None
    call, found = launched
    dtype = torch.float32 if x.is_cuda else _statistics_type(x, *given.values())
    if not training:
        return found["y"], route.empty((0,), dtype), route.empty((0,), dtype)
    return found["y"], *route.from_fp32([found[name] for name in _STATISTICS], call.statistics, dtype)


def _cudnn_batch_norm(route: Route, *arguments: Any) -> Any:
    found = _batch_norm(route, *arguments)
    return found and (*found, route.empty((0,), torch.uint8))  # cuDNN reserves memory only for fused calls


def _gradients(route: Route, groups: int, wanted: list[bool], **given: Any) -> Any:
    if not (launched := _eager(route, BACKWARD, groups, **given)):
        return None
    call, found = launched
    names = [name for name, want in zip(("dscale", "dbias"), wanted[1:], strict=True) if want]
    dtype = _statistics_type(given["x"], given["scale"], given["saved_mean"])
    converted = dict(
        zip(names, route.from_fp32([found[name] for name in names], call.x[1:2], dtype), strict=True)
    )
    return found["dx"] if wanted[0] else None, converted.get("dscale"), converted.get("dbias")


def _batch_norm_backward(route: Route, dy: Tensor, x: Tensor, scale: Any, *rest: Any) -> Any:
    _, _, mean, inv_std, training, _, wanted = rest
    if not training or mean is None or inv_std is None:
        call = NormCall(tuple(x.shape), x.dtype, 0, False)
        return route.leave(call, BACKWARD, "there is no gradient kernel for evaluation mode")
    return _gradients(route, 0, wanted, x=x, dy=dy, scale=scale, saved_mean=mean, saved_inv_std=inv_std)


def _vendor_batch_norm_backward(route: Route, x: Tensor, dy: Tensor, scale: Tensor, *rest: Any) -> Any:
    return _batch_norm_backward(route, dy, x, scale, *rest[:4], True, rest[4], [True] * 3)


def _group_norm(route: Route, x: Tensor, scale: Any, bias: Any, *rest: Any) -> Any:
    n, c, _, groups, epsilon = rest
    given = {"x": x, "scale": scale, "bias": bias, "epsilon": epsilon}
    if x.shape[:2] != (n, c) or groups < 1 or not (launched := _eager(route, FORWARD, groups, **given)):
        return None
    call, found = launched
    dtype = x.dtype if x.is_cuda else _statistics_type(x, scale, bias)
    return found["y"], *route.from_fp32([found[name] for name in _STATISTICS], call.statistics, dtype)


def _group_norm_backward(
    route: Route, dy: Tensor, x: Tensor, mean: Tensor, inv_std: Tensor, *rest: Any
) -> Any:
    scale, n, c, _, groups, wanted = rest
    if x.shape[:2] != (n, c) or groups < 1:
        return None
    if scale is None and any(wanted[1:]):
        return route.leave(
            NormCall(tuple(x.shape), x.dtype, groups, False), BACKWARD, "it has a bias but no scale"
        )
    return _gradients(route, groups, wanted, x=x, dy=dy, scale=scale, saved_mean=mean, saved_inv_std=inv_std)


ATEN: dict[str, Builder] = {
    "aten::native_batch_norm": _batch_norm,
    "aten::native_batch_norm_backward": _batch_norm_backward,
    "aten::native_group_norm": _group_norm,
    "aten::native_group_norm_backward": _group_norm_backward,
}
VENDORS: dict[str, Builder] = {
    "aten::cudnn_batch_norm": _cudnn_batch_norm,
    "aten::cudnn_batch_norm_backward": _vendor_batch_norm_backward,
    "aten::miopen_batch_norm": _batch_norm,
    "aten::miopen_batch_norm_backward": _vendor_batch_norm_backward,
}

# The operators of compiled graphs, for norms that take their statistics from x. All vectors are fp32.


def _compiled_route(part: str, names: str, route: Route, *arguments: Any) -> Any:
    """`names` are the problem's for the leading arguments."""
    *leading, groups, activation, slope, last, route.layer, route.strict = arguments
    given = dict(zip(names.split(), leading, strict=True), negative_slope=slope)
    x, present = given["x"], {name for name, value in given.items() if value is not None}
    call = NormCall(tuple(x.shape), x.dtype, groups, last, "scale" in present, "running_mean" in present)
    epilogue = Epilogue(False, "residual" in present, Activation(activation) if activation else None)
    if not (found := _launch(route, call, part, given, epilogue)):
        return None
    if part == FORWARD:
        return [found[name] for name in ("y", *_STATISTICS)]
    names_wanted = ["dx", *["dscale", "dbias"] * call.affine, *["dresidual"] * epilogue.add]
    return [[found[name] for name in names_wanted]]


def _fused_in_pytorch(
    x: Tensor, scale: Any, bias: Any, mean: Any, var: Any, residual: Any, *rest: Any
) -> Any:
    momentum, epsilon, groups, activation, slope, last, _, _ = rest
    if groups:
        sizes = (*x.shape[:2], prod(x.shape[2:]), groups)
        z, *saved = aten.native_group_norm(x.float().contiguous(), scale, bias, *sizes, epsilon)
    else:
        z, *saved = torch.native_batch_norm(x, scale, bias, mean, var, True, momentum, epsilon)
    y = tensors.finish(z, residual, activation, slope).to(x.dtype)
    return tensors.as_result(y, last), *(each.float() for each in saved)


def _fused_fake(x: Tensor, *rest: Any) -> Any:
    *_, groups, _, _, last, _, _ = rest
    shape = NormCall(tuple(x.shape), x.dtype, groups, last).statistics
    return tensors.empty(x.shape, x, last), *(x.new_empty(shape, dtype=torch.float32) for _ in _STATISTICS)


def _gradients_in_pytorch(dy: Tensor, x: Tensor, scale: Any, bias: Any, *rest: Any) -> list[Tensor]:
    mean, inv_std, residual, groups, activation, slope, last, _, _ = rest
    if activation:
        z = normalised(x, scale, bias, mean, inv_std, groups)
        dy = tensors.activation_gradient(dy.float(), tensors.finish(z, residual, "", 0), activation, slope)
    wanted = [True, scale is not None, scale is not None]
    if groups:
        wide, sizes = (
            (each.float().contiguous() for each in (dy, x)),
            (*x.shape[:2], prod(x.shape[2:]), groups),
        )
        dx, *found = aten.native_group_norm_backward(*wide, mean, inv_std, scale, *sizes, wanted)
    else:
        dx, *found = aten.native_batch_norm_backward(
            dy.to(x.dtype), x, scale, None, None, mean, inv_std, True, 0, wanted
        )
    images = [dx, *[dy] * (residual is not None)]
    dx, *dresidual = (tensors.as_result(each.to(x.dtype), last) for each in images)
    return [dx, *found * wanted[1], *dresidual]


def normalised(x: Tensor, scale: Any, bias: Any, mean: Tensor, inv_std: Tensor, groups: int) -> Tensor:
    """A norm's result in fp32, from its saved statistics."""
    if groups:
        mean, inv_std = (each.repeat_interleave(x.shape[1] // groups, 1) for each in (mean, inv_std))
    gain = inv_std if scale is None else inv_std * scale
    spread = [each.view(-1, x.shape[1], *[1] * (x.ndim - 2)) for each in (mean, gain)]
    z = (x - spread[0]) * spread[1]
    return z if bias is None else z + tensors.per_channel(bias, x.ndim)


def _gradients_fake(dy: Tensor, x: Tensor, scale: Any, *rest: Any) -> list[Tensor]:
    _, _, _, residual, _, _, _, last, _, _ = rest
    vectors = [] if scale is None else [scale.new_empty(scale.shape) for _ in range(2)]
    dx, *dresidual = (tensors.empty(x.shape, x, last) for _ in range(1 + (residual is not None)))
    return [dx, *vectors, *dresidual]


fused = define(
    "norm(Tensor x, Tensor? scale, Tensor? bias, Tensor(a!)? running_mean, Tensor(b!)? running_var, "
    f"Tensor? residual, float momentum, float epsilon, int groups, {ACTIVATION}, {PLACE}) -> (Tensor, Tensor, Tensor)",
    _fused_in_pytorch,
    _fused_fake,
)
"""y, the mean and the inverse deviation. A batch norm has a scale and a bias; a group norm has both or neither."""

gradients = define(
    "norm_backward(Tensor dy, Tensor x, Tensor? scale, Tensor? bias, Tensor mean, Tensor inv_std, "
    f"Tensor? residual, int groups, {ACTIVATION}, {PLACE}) -> Tensor[]",
    _gradients_in_pytorch,
    _gradients_fake,
)
"""dx; then dscale and dbias if there is a scale; then dresidual if there is a residual, which needs an activation."""

COMPILED: dict[str, Builder] = {
    fused.name(): partial(
        _compiled_route, FORWARD, "x scale bias running_mean running_var residual momentum epsilon"
    ),
    gradients.name(): partial(_compiled_route, BACKWARD, "dy x scale bias saved_mean saved_inv_std residual"),
}
