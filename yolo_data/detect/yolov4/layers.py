"""The backbone (CSPDarknet) and the neck of YOLOv4-P5, and the layers that they are made of.

Checkpoints are matched by position, so the order of each module's attributes is fixed.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate, max_pool2d

from yolo_data.errors import DataError
from yolo_data.support.wording import quoted

_EPS = 1e-3
_ACTIVATIONS = {"mish": nn.Mish, "relu": nn.ReLU}
_POOL_SIDES = (5, 9, 13)


@dataclass(frozen=True)
class LayerKinds:
    """The activation and the normalisation that every layer uses."""

    activation: str
    normalization: str

    def __post_init__(self) -> None:
        if self.activation not in _ACTIVATIONS:
            raise DataError(
                f"model.activation must be mish or relu, not {quoted(self.activation)}."
            )
        if self.normalization not in ("batch", "group"):
            raise DataError(
                f"model.normalization must be batch or group, not {quoted(self.normalization)}."
            )

    def act(self) -> nn.Module:
        return _ACTIVATIONS[self.activation]()

    def norm(self, channels: int) -> nn.Module:
        if self.normalization == "batch":
            return nn.BatchNorm2d(channels, _EPS, momentum=0.03)
        return nn.GroupNorm(2, channels, _EPS)


class ConvBlock(nn.Module):
    """A convolution, a norm and the activation."""

    def __init__(
        self, kinds: LayerKinds, inputs: int, outputs: int, kernel: int, stride: int = 1
    ) -> None:
        super().__init__()
        self.conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
        self.norm = kinds.norm(outputs)
        self.act = kinds.act()

    def forward(self, x: Tensor) -> Tensor:
        return self.act(self.norm(self.conv(x)))

    def fuse(self) -> None:
        self.norm = _fold_norm(self.norm, self.conv)


class Bottleneck(nn.Module):
    """A 1 x 1 block and a 3 x 3 one. The backbone adds their input back, and the neck does not."""

    def __init__(self, kinds: LayerKinds, channels: int, is_residual: bool) -> None:
        super().__init__()
        self.conv1 = ConvBlock(kinds, channels, channels, 1)
        self.conv2 = ConvBlock(kinds, channels, channels, 3)
        self.is_residual = is_residual

    def forward(self, x: Tensor) -> Tensor:
        y = self.conv2(self.conv1(x))
        return x + y if self.is_residual else y


def _bottlenecks(kinds: LayerKinds, channels: int, count: int, is_residual: bool) -> nn.Sequential:
    return nn.Sequential(*(Bottleneck(kinds, channels, is_residual) for _ in range(count)))


def _conv_1x1(inputs: int, outputs: int) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, 1, bias=False)


def _concat(*maps: Tensor) -> Tensor:
    return torch.cat(maps, 1)


@torch.no_grad()
def _fold_norm(norm: nn.Module, *convs: nn.Conv2d) -> nn.Module:
    """Fold a norm into the convolutions whose outputs it takes, and return what remains of it.

    Group norm depends on its input, so it stays.
    """
    if not isinstance(norm, nn.BatchNorm2d):
        return norm
    assert norm.running_mean is not None and norm.running_var is not None
    gain = norm.weight / torch.sqrt(norm.running_var + norm.eps)
    bias = norm.bias - norm.running_mean * gain
    for conv, conv_gain, conv_bias in zip(convs, gain.chunk(len(convs)), bias.chunk(len(convs))):
        conv.weight.mul_(conv_gain[:, None, None, None])
        conv.bias = nn.Parameter(conv_bias.clone())
    return nn.Identity()


class CrossStage(nn.Module):
    """Half of the channels go through residual bottlenecks, and half go round them."""

    def __init__(self, kinds: LayerKinds, channels: int, depth: int) -> None:
        super().__init__()
        half = channels // 2
        self.bottleneck_conv1 = ConvBlock(kinds, channels, half, 1)
        self.bottleneck_conv2 = _conv_1x1(channels, half)
        self.conv1 = _conv_1x1(half, half)
        self.conv2 = ConvBlock(kinds, channels, channels, 1)
        self.norm = kinds.norm(channels)
        self.act = kinds.act()
        self.res_modules = _bottlenecks(kinds, half, depth, is_residual=True)

    def forward(self, x: Tensor) -> Tensor:
        deep = self.conv1(self.res_modules(self.bottleneck_conv1(x)))
        return self.conv2(self.act(self.norm(_concat(deep, self.bottleneck_conv2(x)))))

    def fuse(self) -> None:
        self.norm = _fold_norm(self.norm, self.conv1, self.bottleneck_conv2)


class Stage(nn.Module):
    """Halves the sides and doubles the channels."""

    def __init__(self, kinds: LayerKinds, channels: int, depth: int) -> None:
        super().__init__()
        self.downsample = ConvBlock(kinds, channels // 2, channels, 3, stride=2)
        self.csp = CrossStage(kinds, channels, depth)

    def forward(self, x: Tensor) -> Tensor:
        return self.csp(self.downsample(x))


class Backbone(nn.Module):
    def __init__(self, kinds: LayerKinds, input_channels: int) -> None:
        super().__init__()
        self.conv1 = ConvBlock(kinds, input_channels, 32, 3)
        self.cspdark1 = Stage(kinds, 64, depth=1)
        self.cspdark2 = Stage(kinds, 128, depth=3)
        self.cspdark3 = Stage(kinds, 256, depth=15)
        self.cspdark4 = Stage(kinds, 512, depth=15)
        self.cspdark5 = Stage(kinds, 1024, depth=7)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return maps of 256, 512 and 1024 channels, at strides 8, 16 and 32."""
        c3 = self.cspdark3(self.cspdark2(self.cspdark1(self.conv1(x))))
        c4 = self.cspdark4(c3)
        return c3, c4, self.cspdark5(c4)


class Merge(nn.Module):
    """Turns two feature maps of `channels` each into one."""

    def __init__(self, kinds: LayerKinds, channels: int) -> None:
        super().__init__()
        self.bottleneck_conv1 = ConvBlock(kinds, 2 * channels, channels, 1)
        self.conv1 = _conv_1x1(channels, channels)
        self.conv2 = ConvBlock(kinds, 2 * channels, channels, 1)
        self.norm = kinds.norm(2 * channels)
        self.act = kinds.act()
        self.res_modules = _bottlenecks(kinds, channels, 3, is_residual=False)

    def forward(self, first: Tensor, second: Tensor) -> Tensor:
        x = self.bottleneck_conv1(_concat(first, second))
        return self.conv2(self.act(self.norm(_concat(self.res_modules(x), self.conv1(x)))))


class PyramidPooling(nn.Module):
    def __init__(self, kinds: LayerKinds) -> None:
        super().__init__()
        self.conv_up2 = ConvBlock(kinds, 1024, 512, 1)
        self.conv_up1 = _conv_1x1(1024, 512)
        self.conv1 = ConvBlock(kinds, 512, 512, 3)
        self.conv2 = ConvBlock(kinds, 512, 512, 1)
        self.maxp_bottleneck_conv = ConvBlock(kinds, 2048, 512, 1)
        self.conv3 = ConvBlock(kinds, 512, 512, 3)
        self.norm = kinds.norm(1024)
        self.act = kinds.act()
        self.cat_bottleneck = ConvBlock(kinds, 1024, 512, 1)
        self.convup = ConvBlock(kinds, 512, 256, 1)

    def forward(self, c5: Tensor) -> tuple[Tensor, Tensor]:
        """Return the pooled map, and a narrower one for the next scale."""
        x = self.conv2(self.conv1(self.conv_up2(c5)))
        pools = (max_pool2d(x, side, stride=1, padding=side // 2) for side in _POOL_SIDES)
        deep = self.conv3(self.maxp_bottleneck_conv(_concat(x, *pools)))
        pooled = self.cat_bottleneck(self.act(self.norm(_concat(deep, self.conv_up1(c5)))))
        return pooled, self.convup(pooled)


class Up(nn.Module):
    """Merges a coarser feature map into the next finer one."""

    def __init__(self, kinds: LayerKinds, channels: int, outputs: int, kernel: int) -> None:
        super().__init__()
        self.conv1 = ConvBlock(kinds, 2 * channels, channels, 1)
        self.bneck_csp = Merge(kinds, channels)
        self.conv2 = ConvBlock(kinds, channels, outputs, kernel)

    def forward(self, lateral: Tensor, coarser: Tensor) -> tuple[Tensor, Tensor]:
        merged = self.bneck_csp(self.conv1(lateral), interpolate(coarser, scale_factor=2.0))
        return merged, self.conv2(merged)


class Down(nn.Module):
    """Merges a finer feature map into the next coarser one."""

    def __init__(self, kinds: LayerKinds, channels: int) -> None:
        super().__init__()
        self.bottleneck_conv = ConvBlock(kinds, channels // 2, channels, 3, stride=2)
        self.csp_neck = Merge(kinds, channels)
        self.conv = ConvBlock(kinds, channels, 2 * channels, 3)

    def forward(self, lateral: Tensor, finer: Tensor) -> tuple[Tensor, Tensor]:
        merged = self.csp_neck(self.bottleneck_conv(finer), lateral)
        return merged, self.conv(merged)


class Neck(nn.Module):
    """Pooling, then a path from the coarsest scale to the finest, and a path back."""

    def __init__(self, kinds: LayerKinds) -> None:
        super().__init__()
        self.SPP = PyramidPooling(kinds)
        self.cspUp1 = Up(kinds, 256, outputs=128, kernel=1)
        self.cspUp2 = Up(kinds, 128, outputs=256, kernel=3)
        self.cspDown1 = Down(kinds, 256)
        self.cspDown2 = Down(kinds, 512)

    def forward(self, c3: Tensor, c4: Tensor, c5: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return maps of the same shapes as the backbone's."""
        n5, rising = self.SPP(c5)
        n4, rising = self.cspUp1(c4, rising)
        n3, p3 = self.cspUp2(c3, rising)
        falling, p4 = self.cspDown1(n4, n3)
        _, p5 = self.cspDown2(n5, falling)
        return p3, p4, p5
