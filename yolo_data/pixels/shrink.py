"""Shrinking an image by averaging the area under each new pixel.

This is OpenCV's INTER_AREA, without that library's thread pool, and for an extent that need not
be a whole number of pixels.
"""

from __future__ import annotations

import numpy as np

from yolo_data.devices import jit
from yolo_data.devices.simd import LANES, full, load, store, store_bytes, to_bytes


@jit.compiled
def shrink(source: np.ndarray, extent_x: float, extent_y: float, out: np.ndarray) -> None:
    """Average `[0, extent)` of `source` into `out`. Both are contiguous (H, W, C), of one dtype."""
    height, width, channels = out.shape
    lefts, weights_x = _taps(extent_x, source.shape[1], width)
    tops, weights_y = _taps(extent_y, source.shape[0], height)
    rows, flat_out = source.reshape(len(source), -1), out.reshape(-1)
    pixel, out_bytes = np.empty(LANES, np.float32), flat_out.view(np.uint8)
    sums = np.zeros(rows.shape[1] + LANES, np.float32)
    for y in range(height):
        sums[:] = 0
        for tap in range(weights_y.shape[1]):
            row, weight = rows[tops[y] + tap], weights_y[y, tap]
            if weight > 0:
                for i in range(len(row)):
                    sums[i] += weight * np.float32(row[i])
        for x in range(width):
            # The first lanes hold this pixel's channels. The next pixel overwrites the others.
            total = full(0.5)
            for tap in range(weights_x.shape[1]):
                total = total + load(sums, (lefts[x] + tap) * channels) * weights_x[x, tap]
            place = (y * width + x) * channels
            if out.itemsize == 1:
                store_bytes(out_bytes, place, to_bytes(total), len(flat_out) - place)
            else:
                store(pixel, 0, total)
                for channel in range(channels):
                    flat_out[place + channel] = min(pixel[channel], 65535)


@jit.compiled
def _taps(extent: float, source_length: int, length: int) -> tuple[np.ndarray, np.ndarray]:
    """Return each new pixel's first source pixel, and the shares of those from there on."""
    step = extent / length
    tap_count = min(int(np.ceil(step)) + 1, source_length)
    firsts, weights = np.empty(length, np.int64), np.empty((length, tap_count), np.float32)
    for i in range(length):
        firsts[i] = min(int(i * step), source_length - tap_count)
        for tap in range(tap_count):
            edge = firsts[i] + tap
            weights[i, tap] = max(min(edge + 1, (i + 1) * step) - max(edge, i * step), 0) / step
    return firsts, weights
