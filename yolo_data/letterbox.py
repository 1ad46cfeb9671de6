"""The size and place of an image in a square output. Boxes, pixels and the way back share it."""

from __future__ import annotations

from typing import Any

FILL = 114  # The level of every output pixel that no image covers.


def fitted_wh(image_wh: Any, image_size: int) -> Any:
    """Scale (..., 2) int64 sizes, numpy or torch, to a long side of `image_size`.

    It rounds a half to even, as Python does, but in integers, so that every device agrees.
    """
    long_side = image_wh[..., :1].clip(min=image_wh[..., 1:])
    whole, rest = image_wh * image_size // long_side, image_wh * image_size % long_side
    return (whole + (2 * rest + whole % 2 > long_side)).clip(min=1)


def centred_xy(fitted: Any, image_size: int) -> Any:
    """Return the top left corners that centre images of (..., 2) fitted sizes."""
    return (image_size - fitted) // 2
