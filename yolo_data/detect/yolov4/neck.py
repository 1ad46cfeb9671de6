"""Pooling, then a path up the scales and one down. The order of attributes is fixed."""

from __future__ import annotations

from torch import Tensor, nn
from torch.nn.functional import interpolate, max_pool2d

from yolo_data.detect.yolov4.layers import Style, Unit, bare, joined, pairs

_POOL_SIDES = (5, 9, 13)


class Merge(nn.Module):
    """Turns two maps of `channels` each into one."""

    def __init__(self, style: Style, channels: int) -> None:
        super().__init__()
        self.bottleneck_conv1 = Unit(style, 2 * channels, channels, 1)
        self.conv1 = bare(channels, channels)
        self.conv2 = Unit(style, 2 * channels, channels, 1)
        self.norm = style.norm(2 * channels)
        self.act = style.act()
        self.res_modules = pairs(style, channels, 3, is_residual=False)

    def forward(self, first: Tensor, second: Tensor) -> Tensor:
        x = self.bottleneck_conv1(joined(first, second))
        return self.conv2(self.act(self.norm(joined(self.res_modules(x), self.conv1(x)))))


class PyramidPooling(nn.Module):
    def __init__(self, style: Style) -> None:
        super().__init__()
        self.conv_up2 = Unit(style, 1024, 512, 1)
        self.conv_up1 = bare(1024, 512)
        self.conv1 = Unit(style, 512, 512, 3)
        self.conv2 = Unit(style, 512, 512, 1)
        self.maxp_bottleneck_conv = Unit(style, 2048, 512, 1)
        self.conv3 = Unit(style, 512, 512, 3)
        self.norm = style.norm(1024)
        self.act = style.act()
        self.cat_bottleneck = Unit(style, 1024, 512, 1)
        self.convup = Unit(style, 512, 256, 1)

    def forward(self, c5: Tensor) -> tuple[Tensor, Tensor]:
        """Return the pooled map, and a narrower one for the next scale."""
        x = self.conv2(self.conv1(self.conv_up2(c5)))
        pools = (max_pool2d(x, side, stride=1, padding=side // 2) for side in _POOL_SIDES)
        deep = self.conv3(self.maxp_bottleneck_conv(joined(x, *pools)))
        pooled = self.cat_bottleneck(self.act(self.norm(joined(deep, self.conv_up1(c5)))))
        return pooled, self.convup(pooled)


class Up(nn.Module):
    def __init__(self, style: Style, channels: int, outputs: int, kernel: int) -> None:
        super().__init__()
        self.conv1 = Unit(style, 2 * channels, channels, 1)
        self.bneck_csp = Merge(style, channels)
        self.conv2 = Unit(style, channels, outputs, kernel)

    def forward(self, lateral: Tensor, coarser: Tensor) -> tuple[Tensor, Tensor]:
        merged = self.bneck_csp(self.conv1(lateral), interpolate(coarser, scale_factor=2.0))
        return merged, self.conv2(merged)


class Down(nn.Module):
    def __init__(self, style: Style, channels: int) -> None:
        super().__init__()
        self.bottleneck_conv = Unit(style, channels // 2, channels, 3, stride=2)
        self.csp_neck = Merge(style, channels)
        self.conv = Unit(style, channels, 2 * channels, 3)

    def forward(self, lateral: Tensor, finer: Tensor) -> tuple[Tensor, Tensor]:
        merged = self.csp_neck(self.bottleneck_conv(finer), lateral)
        return merged, self.conv(merged)


class Neck(nn.Module):
    def __init__(self, style: Style) -> None:
        super().__init__()
        self.SPP = PyramidPooling(style)
        self.cspUp1 = Up(style, 256, outputs=128, kernel=1)
        self.cspUp2 = Up(style, 128, outputs=256, kernel=3)
        self.cspDown1 = Down(style, 256)
        self.cspDown2 = Down(style, 512)

    def forward(self, c3: Tensor, c4: Tensor, c5: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return maps of the same shapes as the backbone's."""
        n5, rising = self.SPP(c5)
        n4, rising = self.cspUp1(c4, rising)
        n3, p3 = self.cspUp2(c3, rising)
        falling, p4 = self.cspDown1(n4, n3)
        _, p5 = self.cspDown2(n5, falling)
        return p3, p4, p5
