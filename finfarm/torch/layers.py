"""PyTorch's layers with another forward pass. They add no state, so a layer can change class and back."""

from typing import Any

import torch
from torch import Tensor, nn
from torch._C import _are_functorch_transforms_active, _is_tracing, _len_torch_dispatch_stack
from torch._C._functorch import is_functorch_wrapped_tensor
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from finfarm.core.plan import Plan
from finfarm.torch import batchnorm, conv
from finfarm.torch.conv import Window

_PLAIN = (Tensor, nn.Parameter)


def _is_plain(x: Tensor, weight: Tensor) -> bool:
    """Whether these are real memory and nothing is watching: no tensor subclass, mode, transform or tracer."""
    return (
        type(x) in _PLAIN
        and type(weight) in _PLAIN
        and not _len_torch_dispatch_stack()
        and not _are_functorch_transforms_active()
        and not _is_tracing()
        and forward_ad._current_level < 0
        and not is_functorch_wrapped_tensor(x)  # one may outlive its transform
        and not is_functorch_wrapped_tensor(weight)
    )


def _can_update(statistic: Tensor | None) -> bool:
    """Whether a kernel can write this where it lies. A slice of a flat buffer or a mapped file may not do."""
    return statistic is None or (statistic.is_contiguous() and statistic.data_ptr() % Plan.alignment == 0)


def _is_spelt_out(window: Window, axes: int) -> bool:
    """PyTorch also takes a list, or one number for every axis, as in `layer.stride = 1`."""
    stride, padding, dilation = window[:3]
    tuples = type(stride) is type(padding) is type(dilation) is tuple
    return tuples and len(stride) == len(padding) == len(dilation) == axes


def _convolve(x: Tensor, w: Tensor, bias: Tensor | None, window: Window) -> Tensor | None:
    """None if the whole layer is left to PyTorch."""
    dtype, w_dtype = conv.autocast(x, w, "cuda" if x.is_cuda else "cpu")
    if x.ndim != w.ndim or dtype != w_dtype or not _is_spelt_out(window, w.ndim - 2):
        return None
    y: Tensor
    if is_compiling():
        y = torch.ops.finfarm.convolution(x, w, *window)
    elif _is_plain(x, w) and (route := conv.route(x, w, window, dtype)).tuned:
        y = route.eager(x, w)
    else:
        return None
    return y if bias is None else y.add_(bias.to(dtype).view(-1, *[1] * len(window.stride)))


class _Conv(nn.modules.conv._ConvNd):
    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        x, padding, ends = input, self.padding, self._reversed_padding_repeated_twice
        if self.padding_mode != "zeros":
            x, padding = nn.functional.pad(x, ends, self.padding_mode), (0,) * (weight.ndim - 2)
        elif isinstance(padding, str):
            if ends[0::2] != ends[1::2]:
                return super()._conv_forward(input, weight, bias)
            padding = tuple(ends[::-2])
        window = Window(self.stride, padding, self.dilation, False, self.output_padding, self.groups)
        if (y := _convolve(x, weight, bias, window)) is not None:
            return y
        plain = torch.conv2d if weight.ndim == 4 else torch.conv3d
        return plain(x, weight, bias, self.stride, padding, self.dilation, self.groups)


class _ConvTranspose(nn.modules.conv._ConvTransposeNd):
    def forward(self, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        sizes: Any = (self.stride, self.padding, self.kernel_size, len(self.kernel_size), self.dilation)
        extra = tuple(self._output_padding(input, output_size, *sizes))
        window = Window(self.stride, sizes[1], self.dilation, True, extra, self.groups)
        y = _convolve(input, self.weight, self.bias, window)
        return super().forward(input, output_size) if y is None else y


class _BatchNorm(nn.modules.batchnorm._BatchNorm):
    def forward(self, input: Tensor) -> Tensor:
        self._check_input_dim(input)  # type: ignore[no-untyped-call]
        scale, bias, mean, var = self.weight, self.bias, self.running_mean, self.running_var
        if scale is None or bias is None or scale.dtype != torch.float32:
            return super().forward(input)
        if not self.training and mean is not None:
            return self._infer(input, scale, bias)
        tracked = self.training and self.track_running_stats
        running = (mean, var) if tracked else (None, None)
        y: Tensor
        if is_compiling():
            y, _, _, *updated = torch.ops.finfarm.batch_norm(
                input, scale, bias, *running, self._count_batch(tracked), self.eps
            )
            for old, new in zip(running, updated, strict=True):
                if old is not None:
                    old.copy_(new)
        else:
            usable = _is_plain(input, scale) and _can_update(mean) and _can_update(var)
            eager = usable and batchnorm.route(input, scale, running[0] is not None).eager
            if not eager:
                return super().forward(input)
            y = eager(input, scale, bias, *running, self._count_batch(tracked), self.eps)
        return y

    def _count_batch(self, tracked: bool) -> float:
        """Gives this batch's weight in the running statistics. Without a momentum, all batches weigh alike."""
        if tracked and (count := self.num_batches_tracked) is not None:
            count.add_(1)
            if self.momentum is None:
                return 1 / float(count)
        return self.momentum or 0.0

    def _infer(self, x: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
        """The kernel has no gradient, and a compiler does better by fusing the layer into its neighbours."""
        learns = torch.is_grad_enabled() and (x.requires_grad or scale.requires_grad or bias.requires_grad)
        if not (learns or is_compiling()) and _is_plain(x, scale):
            running = {"running_mean": self.running_mean, "running_var": self.running_var}
            infer = batchnorm.route(x, scale, True).inference
            if found := infer(x=x, scale=scale, bias=bias, epsilon=self.eps, **running):
                return found["y"]
        return super().forward(x)


class Conv2d(_Conv, nn.Conv2d): ...


class Conv3d(_Conv, nn.Conv3d): ...


class ConvTranspose2d(_ConvTranspose, nn.ConvTranspose2d): ...


class ConvTranspose3d(_ConvTranspose, nn.ConvTranspose3d): ...


class BatchNorm2d(_BatchNorm, nn.BatchNorm2d): ...


class BatchNorm3d(_BatchNorm, nn.BatchNorm3d): ...


CONVOLUTIONS: dict[type, type] = {
    nn.Conv2d: Conv2d,
    nn.Conv3d: Conv3d,
    nn.ConvTranspose2d: ConvTranspose2d,
    nn.ConvTranspose3d: ConvTranspose3d,
}
BATCH_NORMS: dict[type, type] = {nn.BatchNorm2d: BatchNorm2d, nn.BatchNorm3d: BatchNorm3d}
