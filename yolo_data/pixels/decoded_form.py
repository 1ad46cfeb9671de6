"""The form in which decoded images are held."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from yolo_data.config import Settings
from yolo_data.layout.letterbox import FILL, OutputSize, fitted_wh
from yolo_data.layout.levels import USUAL_LEVELS, Levels, ValueRange


class DecodedForm(NamedTuple):
    """An image is upright, (H, W, C) with its channels reversed, and no larger than is needed."""

    size: OutputSize
    channels: int
    levels: Levels = USUAL_LEVELS
    fit: str = "letterbox"
    detail: float = 1.0  # How far the recipe may enlarge a fitted image without a loss.
    is_turned: bool = False  # Whether it may be fitted to the output on its side.
    is_for_show: bool = False  # Take the first three of any number of bands.

    @classmethod
    def of(cls, settings: Settings, is_training: bool) -> DecodedForm:
        model, dataset = settings.model, settings.dataset
        plain = cls(model.size, model.input_channels, settings.levels, dataset.fit)
        if not dataset.split(is_training).data_aug:
            return plain
        return plain._replace(detail=dataset.train.detail, is_turned=dataset.train.rot90 > 0)

    @classmethod
    def for_show(cls, size: OutputSize, value_range: ValueRange) -> DecodedForm:
        return cls(size, 3, Levels.of(value_range, FILL, 3, as_floats=False), is_for_show=True)

    @property
    def is_for_pictures(self) -> bool:
        """Whether an ordinary decoder's 8-bit grey or BGR is just what is wanted of 8-bit files."""
        return self.channels in (1, 3) and not (self.levels.is_deep or self.levels.changes_8_bits)

    def stored_wh(self, image_wh: np.ndarray) -> np.ndarray:
        """A small image stays as it is, since the warp enlarges it at no cost."""
        needed = fitted_wh(image_wh, self.size, self.fit)
        if self.is_turned:
            needed = np.maximum(needed, fitted_wh(image_wh, (self.size[1], self.size[0]), self.fit))
        if self.detail > 1:
            needed = np.ceil(needed * self.detail).astype(np.int64)
        return np.asarray(np.minimum(image_wh, needed))
