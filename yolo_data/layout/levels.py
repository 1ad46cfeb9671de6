"""What the numbers in a batch's images mean, and how a file's values become them.

A level is a pixel's brightness on the scale from 0 to 255, whatever type it is held in.
"""

from __future__ import annotations

from typing import Any, NamedTuple, Tuple, Union

import numpy as np

from yolo_data.layout.letterbox import FILL

TOP_LEVEL = 255
LUMA = (0.299, 0.587, 0.114)  # The shares of red, green and blue in grey.
PIVOT_GRID = 32  # Contrast pivots on an image's mean grey, sampled in so many rows and columns.
_TOP_OF_16_BITS = 65535

# The words that `dataset.value_range` takes in place of two numbers.
EACH_IMAGE, WHOLE_TYPE = "image", "type"
ValueRange = Union[Tuple[float, ...], str]


class Levels(NamedTuple):
    """How decoded images are held. Renderers compute from 0 to TOP_LEVEL whatever that is."""

    value_range: ValueRange = ()  # Two ends, or EACH_IMAGE. Empty takes each type's whole range.
    is_deep: bool = False  # Whether they are held in 16 bits, and floats are not rounded to 8.
    fill: int = FILL

    @classmethod
    def of(cls, value_range: Any, fill: int, channels: int, as_floats: bool) -> Levels:
        if value_range != EACH_IMAGE:
            value_range = () if value_range == WHOLE_TYPE else tuple(value_range)
        is_deep = as_floats and (bool(value_range) or channels not in (1, 3))
        return cls(value_range, is_deep, fill)

    @property
    def ends(self) -> tuple[float, ...]:
        """The low and the high end of the range, if all images share them."""
        return () if isinstance(self.value_range, str) else self.value_range

    @property
    def changes_8_bits(self) -> bool:
        """Whether the range also applies to 8-bit images: not if most of it is beyond 0 to 255."""
        if not self.ends:
            return self.value_range == EACH_IMAGE
        low, high = self.ends
        return min(high, TOP_LEVEL) - max(low, 0) >= (high - low) / 2

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(np.uint16 if self.is_deep else np.uint8)

    @property
    def top(self) -> int:
        """The held value of the range's high end.

        Where possible it is a multiple of the range's span, so that no whole number is rounded.
        """
        if not self.is_deep:
            return TOP_LEVEL
        low, high = self.ends or (0, 1)
        span = high - low
        if span % 1 == 0 and span < _TOP_OF_16_BITS:
            return _TOP_OF_16_BITS - int(_TOP_OF_16_BITS % span)
        return _TOP_OF_16_BITS


class ImageForm(NamedTuple):
    """How a batch's images were fitted and normalised. A saved state uses the same names."""

    fit: str = "letterbox"
    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()

    @property
    def is_normalised(self) -> bool:
        return bool(self.mean or self.std)

    def mean_and_std(self, channels: int) -> np.ndarray:
        """Return the mean and the std as (2, C) float32."""
        rows = [np.resize(values, channels) for values in (self.mean or 0, self.std or 1)]
        return np.array(rows, np.float32)


USUAL_LEVELS, USUAL_FORM = Levels(), ImageForm()
