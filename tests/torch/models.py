"""Small layers, written as the libraries that they are named after write them. Importing this imports torch."""

from collections import OrderedDict

import torch
from torch import nn
from torch.nn import functional as F


class Bottleneck(nn.Module):
    """torchvision's."""

    def __init__(self, channels=8, out=16):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(channels, 8, 1, bias=False), nn.BatchNorm2d(8)
        self.conv2, self.bn2 = nn.Conv2d(8, out, 3, padding=1, bias=False), nn.BatchNorm2d(out)
        self.relu = nn.ReLU(inplace=True)
        self.downsample = None
        if channels != out:
            self.downsample = nn.Sequential(nn.Conv2d(channels, out, 1, bias=False), nn.BatchNorm2d(out))

    def forward(self, x):
        identity = x
        out = self.relu(self.bn1(self.conv1(x)))
        out = self.bn2(self.conv2(out))
        if self.downsample is not None:
            identity = self.downsample(x)
        out += identity
        return self.relu(out)


class _ResNetBlock(nn.Module):
    def __init__(self, channels, width, stride):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(channels, width, 1, bias=False), nn.BatchNorm2d(width)
        self.conv2, self.bn2 = nn.Conv2d(width, width, 3, stride, 1, bias=False), nn.BatchNorm2d(width)
        self.conv3, self.bn3 = nn.Conv2d(width, 4 * width, 1, bias=False), nn.BatchNorm2d(4 * width)
        self.downsample = nn.Sequential()
        if channels != 4 * width:
            self.downsample += nn.Sequential(
                nn.Conv2d(channels, 4 * width, 1, stride, bias=False), nn.BatchNorm2d(4 * width)
            )

    def forward(self, x):
        h = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu())).relu()
        return (self.bn3(self.conv3(h)) + self.downsample(x)).relu()


def resnet50():
    """With timm's names for the weights. timm itself needs torchvision, which PyTorch's CPU build may lack."""
    layers = {"conv1": nn.Conv2d(3, 64, 7, 2, 3, bias=False), "bn1": nn.BatchNorm2d(64), "act": nn.ReLU()}
    layers["maxpool"], channels = nn.MaxPool2d(3, 2, 1), 64
    for level, count in enumerate((3, 4, 6, 3)):
        width = 64 << level
        rest = (_ResNetBlock(4 * width, width, 1) for _ in range(count - 1))
        layers[f"layer{level + 1}"] = nn.Sequential(_ResNetBlock(channels, width, 1 + (level > 0)), *rest)
        channels = 4 * width
    layers |= {"pool": nn.AdaptiveAvgPool2d(1), "flatten": nn.Flatten(), "fc": nn.Linear(2048, 1000)}
    return nn.Sequential(OrderedDict(layers))


class BatchNormAct2d(nn.BatchNorm2d):
    """timm's."""

    def __init__(self, channels, act=None):
        super().__init__(channels)
        self.drop, self.act = nn.Identity(), act or nn.SiLU(inplace=True)

    def forward(self, x):
        if self.training:
            self.num_batches_tracked.add_(1)
        vectors = (self.running_mean, self.running_var, self.weight, self.bias)
        return self.act(self.drop(F.batch_norm(x, *vectors, self.training, self.momentum, self.eps)))


class InvertedResidual(nn.Module):
    """timm's, with squeeze and excitation."""

    def __init__(self):
        super().__init__()
        self.dw, self.bn1 = nn.Conv2d(8, 8, 3, padding=1, groups=8, bias=False), BatchNormAct2d(8)
        self.gate = nn.Conv2d(8, 8, 1)
        self.pw, self.bn2 = nn.Conv2d(8, 8, 1, bias=False), BatchNormAct2d(8, nn.Identity())

    def forward(self, x):
        h = self.bn1(self.dw(x))
        h = h * self.gate(h.mean((2, 3), keepdim=True)).sigmoid()
        return self.bn2(self.pw(h)) + x


class StdConv2d(nn.Conv2d):
    """BiT's and NFNet's, which standardises its weights with a batch norm."""

    def forward(self, x):
        flat = self.weight.reshape(1, self.out_channels, -1)
        weight = F.batch_norm(flat, None, None, training=True, momentum=0.0, eps=1e-6).reshape_as(self.weight)
        return F.conv2d(x, weight, self.bias, self.stride, self.padding, self.dilation, self.groups)


class CausalConv3d(nn.Conv3d):
    """That of Wan's VAE."""

    def forward(self, x):
        return super().forward(F.pad(x, (1, 1, 1, 1, 2, 0)))


class AudioStem(nn.Module):
    """Whisper's first layer, wav2vec2's group norm, and a vocoder's upsampling under weight norm."""

    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv1d(8, 8, 3, padding=1), nn.GroupNorm(8, 8)
        self.up = nn.utils.parametrizations.weight_norm(nn.ConvTranspose1d(8, 4, 4, 2, 1))

    def forward(self, x):
        return self.up(F.leaky_relu(self.norm(F.gelu(self.conv(x))), 0.1)).permute(0, 2, 1)


class ResnetBlock(nn.Module):
    """That of a latent diffusion model's decoder."""

    def __init__(self):
        super().__init__()
        self.norm1, self.conv1 = nn.GroupNorm(2, 8, eps=1e-6), nn.Conv2d(8, 8, 3, padding=1)
        self.norm2, self.conv2 = nn.GroupNorm(2, 8, eps=1e-6), nn.Conv2d(8, 8, 3, padding=1)
        self.dropout = nn.Dropout(0.0)

    def forward(self, x):
        h = self.norm1(x)
        h = self.conv1(h * torch.sigmoid(h))
        return x + self.conv2(self.dropout(F.silu(self.norm2(h))))


class Function(nn.Module):
    """A function of x and of some layers, which it gets by name."""

    def __init__(self, function, **layers):
        super().__init__()
        self.function = function
        for name, layer in layers.items():
            self.add_module(name, layer)

    def forward(self, x):
        return self.function(self, x)


def randomised(model):
    """With scales, shifts and statistics that are not the identity."""
    for name, tensor in model.state_dict().items():
        if tensor.ndim == 1:
            tensor.uniform_(*(0.5, 1.5) if name.endswith(("weight", "var")) else (-0.5, 0.5))
    return model
