"""Turning a file's own values into the levels that are held."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from yolo_data.imaging.tiffs import Tiff
from yolo_data.imaging.value_samples import is_missing, sample_of, whole_range
from yolo_data.layout.levels import EACH_IMAGE, LUMA, Levels

_VALUES_AT_A_TIME = 2**17  # So that the floats between stay in the processor's cache.
_LUMA = np.array(LUMA, np.float32)


class ValueMap(NamedTuple):
    """What one file's values mean. All its tiles share it."""

    black: float
    white: float
    no_data: float | None  # It becomes black, as NaN does.

    @classmethod
    def of(cls, raw: np.ndarray, tiff: Tiff | None, levels: Levels, channels: int) -> ValueMap:
        """`raw` is the whole (H, W, bands) image, and `tiff` describes its file if that is one."""
        no_data = tiff.no_data if tiff else None
        low, high = whole_range(raw.dtype)
        if levels.value_range == EACH_IMAGE:
            sample = sample_of(_bands_in_use(raw, channels), no_data)
            if sample and sample.low < sample.high:
                low, high = sample.low, sample.high
        elif levels.ends and (raw.dtype != np.uint8 or levels.changes_8_bits):
            low, high = levels.ends
        return cls(high, low, no_data) if tiff and tiff.is_inverted else cls(low, high, no_data)


def write_levels(raw: np.ndarray, value_map: ValueMap, top: int, out: np.ndarray) -> None:
    """Map (H, W, bands) values into (H, W, C) `out`, from 0 to `top`, in reverse order."""
    black, white, no_data = value_map
    precision = np.result_type(raw.dtype, np.float32).type
    step = max(_VALUES_AT_A_TIME // raw[0].size, 1)
    for start in range(0, len(raw), step):
        rows = raw[start : start + step]
        if no_data is not None:
            rows = np.where(is_missing(rows, no_data), precision(np.nan), rows)
        with np.errstate(over="ignore", invalid="ignore"):  # Marks of no data are huge.
            values = _in_channels(rows, out.shape[2]).astype(precision, order="C")
            values -= precision(black)
            values *= precision(top / (white - black))
        values += 0.5
        np.fmin(np.fmax(values, 0, out=values), top, out=values)  # fmax turns a NaN into 0.
        out[start : start + step] = values


def _bands_in_use(raw: np.ndarray, channels: int) -> np.ndarray:
    if raw.shape[2] == channels:
        return raw
    if channels == 2:  # OpenCV gives grey with alpha as four.
        return raw[..., ::3]
    return raw[..., :1] if raw.shape[2] < 3 else raw[..., :3]


def _in_channels(raw: np.ndarray, channels: int) -> np.ndarray:
    bands = _bands_in_use(raw, channels)
    if bands.shape[2] > channels:
        return np.asarray((bands * _LUMA).sum(axis=2, keepdims=True))
    return bands[..., ::-1]
