"""A batch's images as the float32 tensors that other libraries' models take.

On the host each result is written in one pass, into memory that an earlier result has left. Torch
would take several passes over new pages, on threads that compete with the loader's.
"""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from yolo_data.batch.conversion import as_fractions
from yolo_data.devices import jit
from yolo_data.devices.memory import SpareBuffers
from yolo_data.devices.simd.memory import finish_streaming, stream
from yolo_data.layout.levels import TOP_LEVEL, ImageForm

_AS_THEY_ARE = np.empty((2, 0), np.float32)  # In place of a mean and a deviation to undo.


def fractions_of(batch: Any) -> Tensor:
    """Return the images from 0 to 1, as `as_fractions` does."""
    images, form = batch.images, ImageForm(batch.fit, batch.mean, batch.std)
    if not _suits_the_kernels(images) or (images.is_floating_point() and not form.is_normalised):
        return as_fractions(batch)
    count, channels, height, width = images.shape
    mean_and_std = form.mean_and_std(channels) if images.is_floating_point() else _AS_THEY_ARE
    return _on_host(images, np.tile(np.array([0, 0, width, height]), (count, 1)), mean_and_std)


def in_top_left_corner(images: Tensor, windows: Tensor) -> tuple[Tensor, Tensor]:
    """Move each image's window to the corner. Levels become fractions, and floats stay as they are.

    Args:
        images: (B, C, H, W).
        windows: (B, 4) int64 x, y, width and height.

    Returns:
        The float32 images, padded with zeros, and a (B, H, W) int64 mask of what is not padding.
    """
    count, _, height, width = images.shape
    if _suits_the_kernels(images) and _lie_within(windows.numpy(), images.shape):
        is_inside = _spares((count, height, width), np.int64).tensor()
        _write_masks(windows.numpy(), is_inside.numpy())
        return _on_host(images, windows.numpy(), _AS_THEY_ARE), is_inside
    moved = torch.zeros(images.shape, dtype=torch.float32, device=images.device)
    is_inside = torch.zeros((count, height, width), dtype=torch.int64, device=images.device)
    for place, (x, y, w, h) in enumerate(windows.tolist()):
        moved[place, :, :h, :w] = images[place, :, y : y + h, x : x + w]
        is_inside[place, :h, :w] = 1
    return moved if images.is_floating_point() else moved.div_(TOP_LEVEL), is_inside


def _suits_the_kernels(images: Tensor) -> bool:
    is_plain = images.device.type == "cpu" and images.is_contiguous() and not images.requires_grad
    return is_plain and images.dtype in (torch.uint8, torch.float32)


def _lie_within(windows: np.ndarray, shape: torch.Size) -> bool:
    """The kernels check no bounds, and a batch that a user has put together may hold anything."""
    count, _, height, width = shape
    ends = windows[:, :2] + windows[:, 2:]
    return len(windows) == count and bool((windows >= 0).all() and (ends <= [width, height]).all())


def _on_host(images: Tensor, windows: np.ndarray, mean_and_std: np.ndarray) -> Tensor:
    floats = _spares(tuple(images.shape), np.float32).tensor()
    _write_windows(images.numpy(), windows, mean_and_std, floats.numpy())
    return floats


@functools.lru_cache(maxsize=2)  # For the images and the mask. No more than one result is kept.
def _spares(shape: tuple[int, ...], dtype: type) -> SpareBuffers:
    return SpareBuffers(shape, dtype, most_kept=1)


@jit.compiled
def _write_windows(
    images: np.ndarray, windows: np.ndarray, mean_and_std: np.ndarray, out: np.ndarray
) -> None:
    count, channels, height, width = out.shape
    row = np.empty(width, np.float32)
    for sample in range(count):
        left, top = windows[sample, 0], windows[sample, 1]
        window_width, window_height = windows[sample, 2], windows[sample, 3]
        for channel in range(channels):
            for y in range(height):
                if y == 0 or y == window_height:
                    for x in range(width):
                        row[x] = 0
                if y < window_height:
                    source = images[sample, channel, top + y, left : left + window_width]
                    _convert(source, mean_and_std, channel, row)
                stream(row, out[sample, channel, y])
    finish_streaming()


@jit.inlined
def _convert(source: np.ndarray, mean_and_std: np.ndarray, channel: int, row: np.ndarray) -> None:
    if source.itemsize == 1:
        for x in range(len(source)):
            row[x] = np.float32(source[x]) / np.float32(TOP_LEVEL)
    elif mean_and_std.size:
        mean, std = mean_and_std[0, channel], mean_and_std[1, channel]
        for x in range(len(source)):
            row[x] = min(max(source[x] * std + mean, np.float32(0)), np.float32(1))
    else:
        for x in range(len(source)):
            row[x] = source[x]


@jit.compiled
def _write_masks(windows: np.ndarray, out: np.ndarray) -> None:
    count, height, width = out.shape
    row = np.empty(width, np.int64)
    for sample in range(count):
        window_width, window_height = windows[sample, 2], windows[sample, 3]
        for y in range(height):
            if y == 0 or y == window_height:
                for x in range(width):
                    row[x] = y < window_height and x < window_width
            stream(row, out[sample, y])
    finish_streaming()
