"""The size and position of an image in the output, for its boxes and its pixels alike."""

from __future__ import annotations

from typing import Any, NamedTuple

FILL = 114  # The usual level of every output pixel that no image covers.


class OutputSize(NamedTuple):
    width: int
    height: int

    @property
    def label(self) -> int | str:
        """640 for a square, else such as "640x384". States and caches store it."""
        return self.width if self.width == self.height else f"{self.width}x{self.height}"


def fitted_wh(image_wh: Any, size: int | tuple[int, int], fit: str = "letterbox") -> Any:
    """Scale (..., 2) int64 sizes, numpy or torch, to just fit a square or a (width, height).

    It rounds a half to even, as Python does, but in integers, so that every device agrees.
    """
    width, height = size if isinstance(size, tuple) else (size, size)
    if fit == "stretch":
        stretched = image_wh * 0 + width  # A new array or tensor, like the input.
        stretched[..., 1] = height
        return stretched
    scaled = image_wh * (width * height)
    divisor = (image_wh[..., :1] * height).clip(min=image_wh[..., 1:] * width)
    whole, remainder = scaled // divisor, scaled % divisor
    rounds_up = 2 * remainder + whole % 2 > divisor
    return (whole + rounds_up).clip(min=1)


def centred_xy(fitted: Any, size: Any) -> Any:
    """Return the top left corners that centre (..., 2) fitted sizes, in a size that broadcasts."""
    return (size - fitted) // 2
