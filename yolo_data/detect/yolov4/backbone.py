"""CSPDarknet. Checkpoints are matched by position, so the order of attributes is fixed."""

from __future__ import annotations

from torch import Tensor, nn

from yolo_data.detect.yolov4.layers import Style, Unit, bare, folded, joined, pairs


class CrossStage(nn.Module):
    """Half of the channels go through residual pairs, and half go round them."""

    def __init__(self, style: Style, channels: int, depth: int) -> None:
        super().__init__()
        half = channels // 2
        self.bottleneck_conv1 = Unit(style, channels, half, 1)
        self.bottleneck_conv2 = bare(channels, half)
        self.conv1 = bare(half, half)
        self.conv2 = Unit(style, channels, channels, 1)
        self.norm = style.norm(channels)
        self.act = style.act()
        self.res_modules = pairs(style, half, depth, is_residual=True)

    def forward(self, x: Tensor) -> Tensor:
        deep = self.conv1(self.res_modules(self.bottleneck_conv1(x)))
        return self.conv2(self.act(self.norm(joined(deep, self.bottleneck_conv2(x)))))

    def fuse(self) -> None:
        self.norm = folded(self.norm, self.conv1, self.bottleneck_conv2)


class Stage(nn.Module):
    """Halves the sides and doubles the channels."""

    def __init__(self, style: Style, channels: int, depth: int) -> None:
        super().__init__()
        self.downsample = Unit(style, channels // 2, channels, 3, stride=2)
        self.csp = CrossStage(style, channels, depth)

    def forward(self, x: Tensor) -> Tensor:
        return self.csp(self.downsample(x))


class Backbone(nn.Module):
    def __init__(self, style: Style, input_channels: int) -> None:
        super().__init__()
        self.conv1 = Unit(style, input_channels, 32, 3)
        self.cspdark1 = Stage(style, 64, depth=1)
        self.cspdark2 = Stage(style, 128, depth=3)
        self.cspdark3 = Stage(style, 256, depth=15)
        self.cspdark4 = Stage(style, 512, depth=15)
        self.cspdark5 = Stage(style, 1024, depth=7)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return maps of 256, 512 and 1024 channels, at strides 8, 16 and 32."""
        c3 = self.cspdark3(self.cspdark2(self.cspdark1(self.conv1(x))))
        c4 = self.cspdark4(c3)
        return c3, c4, self.cspdark5(c4)
