"""A convolution as PyTorch computes it. Importing this imports torch."""

import torch

from finfarm.operations.conv.problem import Conv, Direction
from finfarm.operations.vendor import Tensors, add_and_activate, scaled_convolution


def compute(p: Conv, tensors: Tensors) -> Tensors:
    x, w, y = (tensors[t.name] for t in (p.x, p.w, p.y))
    torch.backends.cudnn.allow_tf32 = p.tf32
    window = (p.stride, p.pad, p.dilation, False, (0,) * p.dims, p.groups)
    if p.direction is Direction.FORWARD:
        scale, bias = tensors.get("scale"), tensors.get("bias")
        return {"y": add_and_activate(p.epilogue, scaled_convolution(x, w, scale, bias, window), tensors)}
    data = p.direction is Direction.BACKWARD_DATA
    dx, dw, _ = torch.ops.aten.convolution_backward(y, x, w, None, *window, (data, not data, False))
    return {"dx": dx, "dw": dw}
