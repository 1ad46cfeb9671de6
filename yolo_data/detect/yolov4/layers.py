"""The smallest parts of YOLOv4-P5, and the folding of batch norm into a convolution."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from yolo_data.errors import DataError
from yolo_data.support.wording import quoted

_EPS = 1e-3
_ACTIVATIONS = {"mish": nn.Mish, "relu": nn.ReLU}


@dataclass(frozen=True)
class Style:
    """The two choices that every layer shares."""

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


class Unit(nn.Module):
    """A convolution, a norm and the activation."""

    def __init__(
        self, style: Style, inputs: int, outputs: int, kernel: int, stride: int = 1
    ) -> None:
        super().__init__()
        self.conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
        self.norm = style.norm(outputs)
        self.act = style.act()

    def forward(self, x: Tensor) -> Tensor:
        return self.act(self.norm(self.conv(x)))

    def fuse(self) -> None:
        self.norm = folded(self.norm, self.conv)


class Pair(nn.Module):
    """A 1 x 1 unit and a 3 x 3 one. The backbone adds their input back, and the neck does not."""

    def __init__(self, style: Style, channels: int, is_residual: bool) -> None:
        super().__init__()
        self.conv1 = Unit(style, channels, channels, 1)
        self.conv2 = Unit(style, channels, channels, 3)
        self.is_residual = is_residual

    def forward(self, x: Tensor) -> Tensor:
        y = self.conv2(self.conv1(x))
        return x + y if self.is_residual else y


def pairs(style: Style, channels: int, count: int, is_residual: bool) -> nn.Sequential:
    return nn.Sequential(*(Pair(style, channels, is_residual) for _ in range(count)))


def bare(inputs: int, outputs: int) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, 1, bias=False)


def joined(*maps: Tensor) -> Tensor:
    return torch.cat(maps, 1)


@torch.no_grad()
def folded(norm: nn.Module, *convs: nn.Conv2d) -> nn.Module:
    """Fold a norm into the convolutions whose joined outputs it takes, and return what is left.

    Group norm depends on its input, so it stays.
    """
    if not isinstance(norm, nn.BatchNorm2d):
        return norm
    assert norm.running_mean is not None and norm.running_var is not None
    gain = norm.weight / torch.sqrt(norm.running_var + norm.eps)
    bias = norm.bias - norm.running_mean * gain
    for conv, own_gain, own_bias in zip(convs, gain.chunk(len(convs)), bias.chunk(len(convs))):
        conv.weight.mul_(own_gain[:, None, None, None])
        conv.bias = nn.Parameter(own_bias.clone())
    return nn.Identity()
