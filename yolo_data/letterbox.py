"""The size and place of an image in a square output. Boxes, pixels and the way back share it."""

from __future__ import annotations

from typing import Any

FILL = 114  # The level of every output pixel that no image covers.


def fitted_wh(image_wh: Any, image_size: int) -> Any:
    """Scale (..., 2) float64 sizes, numpy or torch, to a long side of `image_size` whole pixels."""
    long_side = image_wh[..., :1].clip(min=image_wh[..., 1:])
    return (image_wh * image_size / long_side).round().clip(min=1)


def centred_xy(fitted: Any, image_size: int) -> Any:
    """Return the top left corners that centre images of (..., 2) fitted sizes."""
    return (image_size - fitted) // 2
