"""Measuring the range of values in an image of more than 8 bits."""

from __future__ import annotations

from typing import Any, NamedTuple, Sequence

import numpy as np

_PIXELS_PER_IMAGE = 2**14
_PERCENTILES = (0.1, 50, 99.9)  # The least and the most would follow one hot pixel.
_FEW_VALUES = 32
_USUAL_NO_DATA = -9999
_HUGE = 1e30  # Floats mark missing data with their largest or their lowest value.


class ValueSample(NamedTuple):
    """The spread of one image's values. The label cache keeps it for a few images."""

    path: str
    low: float  # Nearly all its values lie from here to `high`.
    median: float
    high: float
    distinct: int  # How many different values were seen.
    dtype: str
    band_spans: Sequence[float] = ()  # High less low, or 0 for a band with few values.


def whole_range(dtype: Any) -> tuple[float, float]:
    """Return the values that become black and white when no `value_range` says otherwise."""
    dtype = np.dtype(dtype)
    return (0, 256**dtype.itemsize - 1) if dtype.kind in "iu" else (0, 1)


def sample_of(pixels: np.ndarray, no_data: float | None, path: str = "") -> ValueSample | None:
    """Measure (H, W, bands) pixels on an even grid. Return None if they hold no data at all."""
    step = int(np.sqrt(pixels.shape[0] * pixels.shape[1] / _PIXELS_PER_IMAGE)) + 1
    grid = _without_alpha(pixels[::step, ::step])
    values = grid[~is_missing(grid, no_data)].astype(np.float64)
    values = values[(np.abs(values) < _HUGE) & (values != _USUAL_NO_DATA)]
    if not len(values):
        return None
    low, median, high = _percentiles(values, pixels.dtype)
    return ValueSample(path, low, median, high, len(np.unique(values)), pixels.dtype.name)


def band_spans(pixels: np.ndarray, no_data: float | None) -> list[float]:
    """Measure each band by itself. One with few values, such as a mask, has no contrast to lose."""
    samples = [sample_of(pixels[..., band, None], no_data) for band in range(pixels.shape[2])]
    return [each.high - each.low if each and each.distinct > _FEW_VALUES else 0 for each in samples]


def is_missing(pixels: np.ndarray, no_data: float | None) -> np.ndarray:
    """Return a mask of the values that are NaN, or are the file's mark for missing data."""
    if no_data is None:
        return np.asarray(np.isnan(pixels))
    with np.errstate(over="ignore"):  # The mark is text, and a float32 holds it only rounded.
        mark = pixels.dtype.type(no_data) if pixels.dtype.kind == "f" else no_data
    return np.asarray(np.isnan(pixels) | (pixels == mark))


def _without_alpha(pixels: np.ndarray) -> np.ndarray:
    if pixels.shape[2] not in (2, 4):
        return pixels
    is_opaque = pixels[..., -1] == whole_range(pixels.dtype)[1]
    return pixels[..., :-1] if is_opaque.mean() > 0.5 else pixels


def _percentiles(values: np.ndarray, dtype: np.dtype) -> tuple[float, float, float]:
    """Zero and the ends of a type often fill a border, so they count only near other values."""
    fills = [0, np.iinfo(dtype).min, np.iinfo(dtype).max] if dtype.kind in "iu" else [0]
    is_fill = np.isin(values, fills if dtype.itemsize > 1 else [])
    scene = values if is_fill.all() else values[~is_fill]
    low, median, high = np.percentile(scene, _PERCENTILES).tolist()
    if low == high:  # A few spots on a flat ground.
        return float(values.min()), median, float(values.max())
    if 0 < low <= 3 * (high - low) and (values == 0).any():
        low = 0.0
    return low, median, high
