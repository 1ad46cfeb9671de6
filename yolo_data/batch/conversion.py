"""Converting a batch's images between uint8 levels and floats.

On the host, the floats for other libraries' models are written in one pass, into memory that an
earlier result has left. Torch would take several passes over new pages, on threads that compete
with the loader's.
"""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from yolo_data.batch.fields import BatchFields
from yolo_data.devices import jit
from yolo_data.devices.memory import SpareBuffers
from yolo_data.devices.simd.memory import finish_streaming, stream
from yolo_data.layout.levels import TOP_LEVEL, ImageForm

_NOT_NORMALISED = np.empty((2, 0), np.float32)  # There is no mean or deviation to undo.


def write_floats(pixels: Tensor, out: Tensor, form: ImageForm) -> None:
    """Normalise (B, C, H, W) uint8 levels or float32 fractions into `out`, on the same device."""
    top = 1 if pixels.is_floating_point() else TOP_LEVEL
    mean, std = form.mean_and_std(out.shape[1])
    if pixels.is_cuda:
        floats: Any = pixels.float().div(top)
    else:  # Torch would wake its own pool of threads.
        exact = out.numpy() if out.dtype == torch.float32 else None
        floats = np.divide(pixels.numpy(), np.float32(top), out=exact, dtype=np.float32)
    if form.is_normalised:
        for channel in range(len(mean)):
            plane = floats[:, channel]
            plane -= mean.item(channel)
            plane /= std.item(channel)
    if pixels.is_cuda:
        out.copy_(floats)
    elif exact is None:
        out.numpy()[...] = floats


def as_levels(batch: BatchFields) -> Tensor:
    """Return a batch's images as uint8, without its normalisation."""
    if not batch.images.is_floating_point():
        return batch.images
    return (_fractions_by_torch(batch) * TOP_LEVEL).round_().clamp_(0, TOP_LEVEL).to(torch.uint8)


def as_fractions(batch: BatchFields) -> Tensor:
    """Return a batch's images as float32 from 0 to 1, without its normalisation."""
    images, form = batch.images, batch.info.form
    if not _suits_the_kernels(images) or (images.is_floating_point() and not form.is_normalised):
        return _fractions_by_torch(batch)
    count, channels, height, width = images.shape
    mean_and_std = form.mean_and_std(channels) if images.is_floating_point() else _NOT_NORMALISED
    whole_images = np.tile(np.array([0, 0, width, height]), (count, 1))
    return _convert_on_host(images, whole_images, mean_and_std)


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
        return _convert_on_host(images, windows.numpy(), _NOT_NORMALISED), is_inside
    moved = torch.zeros(images.shape, dtype=torch.float32, device=images.device)
    is_inside = torch.zeros((count, height, width), dtype=torch.int64, device=images.device)
    for sample, (x, y, w, h) in enumerate(windows.tolist()):
        moved[sample, :, :h, :w] = images[sample, :, y : y + h, x : x + w]
        is_inside[sample, :h, :w] = 1
    if not images.is_floating_point():
        moved.div_(TOP_LEVEL)
    return moved, is_inside


def _fractions_by_torch(batch: BatchFields) -> Tensor:
    images = batch.images.float()
    if not batch.images.is_floating_point():
        return images.div_(TOP_LEVEL)
    if not batch.info.form.is_normalised:
        return images
    table = batch.info.form.mean_and_std(images.shape[1])
    mean, std = torch.from_numpy(table).to(images.device)[..., None, None]
    return (images * std).add_(mean).clamp_(0, 1)


def _suits_the_kernels(images: Tensor) -> bool:
    is_plain = images.device.type == "cpu" and images.is_contiguous() and not images.requires_grad
    return is_plain and images.dtype in (torch.uint8, torch.float32)


def _lie_within(windows: np.ndarray, shape: torch.Size) -> bool:
    """The kernels check no bounds, and a batch that a user has put together may hold anything."""
    count, _, height, width = shape
    ends = windows[:, :2] + windows[:, 2:]
    return len(windows) == count and bool((windows >= 0).all() and (ends <= [width, height]).all())


def _convert_on_host(images: Tensor, windows: np.ndarray, mean_and_std: np.ndarray) -> Tensor:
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
