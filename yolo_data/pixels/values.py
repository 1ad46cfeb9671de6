"""Turning a file's own values into the levels that are held."""

from __future__ import annotations

import numpy as np

from yolo_data.batching.levels import LUMA, Levels
from yolo_data.index.contrast import whole_range

_VALUES_AT_A_TIME = 2**17  # So that the floats between stay in the processor's cache.
_LUMA = np.array(LUMA, np.float32)


def write_levels(raw: np.ndarray, levels: Levels, out: np.ndarray) -> None:
    """Map (H, W, bands) values into (H, W, C) `out`, in reverse order. A NaN becomes the lowest."""
    (low, high), channels = levels.value_range or whole_range(raw.dtype), out.shape[2]
    precision = np.result_type(raw.dtype, np.float32).type
    step = max(_VALUES_AT_A_TIME // raw[0].size, 1)
    for start in range(0, len(raw), step):
        values = _in_channels(raw[start : start + step], channels).astype(precision, order="C")
        with np.errstate(over="ignore", invalid="ignore"):  # Marks of no data are huge.
            values -= precision(low)
            values *= precision(levels.top / (high - low))
        values += 0.5
        np.fmin(np.fmax(values, 0, out=values), levels.top, out=values)
        out[start : start + step] = values


def _in_channels(raw: np.ndarray, channels: int) -> np.ndarray:
    if raw.shape[2] == channels:
        return raw[..., ::-1]
    if channels == 2:  # OpenCV gives grey with alpha as four.
        return raw[..., ::-3]
    if raw.shape[2] < 3:
        return raw[..., :1]
    return raw[..., 2::-1] if channels == 3 else (raw[..., :3] * _LUMA).sum(axis=2, keepdims=True)
