"""Masks in other forms: one for each object, enlarged, or resampled to an original image.

Most of a mask is empty, and a new array's zeros cost nothing until they are touched. So on the host
these functions write only where an object is.
"""

from __future__ import annotations

from typing import NamedTuple, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import grid_sample

from yolo_data.batch.fields import BatchFields
from yolo_data.devices import jit

_PIXELS_AT_A_TIME = 2**24


def real_masks(batch: BatchFields) -> list[Tensor]:
    """Return for each sample (n, h, w) booleans, for the rows that hold a box."""
    counts = batch.mask().sum(1).tolist()
    return [separate_masks(masks[None], count)[0] for masks, count in zip(batch.masks, counts)]


def separate_masks(masks: Tensor, count: int) -> Tensor:
    """Return (B, count, h, w) booleans for the first rows of a batch's masks, in either layout."""
    is_planes = masks.ndim == 4
    if masks.device.type != "cpu" or masks.is_floating_point():
        if is_planes:
            return masks[:, :count] > 0
        numbers = torch.arange(1, count + 1, device=masks.device).to(masks.dtype)
        return masks[:, None] == numbers[:, None, None]
    result = np.zeros((len(masks), count, *masks.shape[-2:]), bool)
    for sample, out in zip(masks.numpy(), result):
        if is_planes:
            used = np.flatnonzero(sample[:count].max(axis=(1, 2), initial=0)).max(initial=-1) + 1
            np.greater(sample[:used], 0, out=out[:used])
        else:
            used = min(int(sample.max()), count)
            present = np.arange(1, used + 1, dtype=sample.dtype)
            np.equal(sample, present[:, None, None], out=out[:used])
    return torch.from_numpy(result)


def enlarged(masks: Tensor, ratio: int) -> Tensor:
    """Turn (n, h, w) booleans into uint8, `ratio` times as high and as wide."""
    count, height, width = masks.shape
    if masks.device.type != "cpu":
        blocks = masks.to(torch.uint8)[:, :, None, :, None].expand(-1, -1, ratio, -1, ratio)
        return blocks.reshape(count, height * ratio, width * ratio)
    rows = masks.numpy().reshape(count * height, width)
    used = np.flatnonzero(rows.any(axis=1))
    result = np.zeros((count * height, ratio, width * ratio), np.uint8)
    if len(used):
        result[used] = np.stack([rows[used]] * ratio, axis=-1).reshape(len(used), 1, -1)
    return torch.from_numpy(result.reshape(count, height * ratio, width * ratio))


def resize_nearest(masks: Tensor, width: int, height: int) -> Tensor:
    """Take the pixel under each new pixel's centre. Torch's resizing takes no int16."""
    for axis, count in ((-1, width), (-2, height)):
        centres = 2 * torch.arange(count, device=masks.device) + 1
        masks = masks.index_select(axis, centres * masks.shape[axis] // (2 * count))
    return masks


def resampled(
    masks: Tensor,
    output_wh: Sequence[int],
    corner_xy: Sequence[int],
    fitted_wh: Sequence[int],
    original_wh: Sequence[int],
) -> Tensor:
    """Interpolate each mask at the centres of the original's pixels, and cut it at a half.

    The (n, h, w) masks span the output, in which the original has that corner and fitted size.
    """
    width, height = original_wh
    shape, device = (len(masks), height, width), masks.device
    if 0 in shape:
        return torch.zeros(shape, dtype=torch.bool, device=device)
    xs, ys = (  # From -1 to 1 across the output
        (start + (torch.arange(count, device=device) + 0.5) * (length / count)) * 2 / side - 1
        for side, start, length, count in zip(output_wh, corner_xy, fitted_wh, original_wh)
    )
    if device.type == "cpu":
        return _resampled_on_host(masks.detach(), xs, ys)
    result = torch.empty(shape, dtype=torch.bool, device=device)
    grid = torch.stack(torch.meshgrid(xs, ys, indexing="xy"), -1)[None]
    step = max(_PIXELS_AT_A_TIME // (width * height), 1)
    for part, out in zip(masks.split(step), result.split(step)):
        levels = grid_sample(part[None].float(), grid, padding_mode="border", align_corners=False)
        out.copy_(levels[0] > 0.5)
    return result


class _Taps(NamedTuple):
    """For each new pixel along one axis, the two pixels of a mask that it lies between."""

    before: np.ndarray  # uint32, which spares the kernel a check for negative indices
    after: np.ndarray  # uint32
    share: np.ndarray  # float32, the weight of the one after

    @classmethod
    def at(cls, positions: Tensor, length: int) -> _Taps:
        """Round as `grid_sample` does, since that decides the pixels that lie on an edge."""
        exact = (positions.float() + 1).numpy().astype(np.float64) * (length / 2) - 0.5
        centres = exact.astype(np.float32).clip(0, length - 1)
        before = centres.astype(np.uint32)
        return cls(before, np.minimum(before + 1, length - 1), centres - np.floor(centres))


def _resampled_on_host(masks: Tensor, xs: Tensor, ys: Tensor) -> Tensor:
    is_bytes = masks.dtype in (torch.bool, torch.uint8)
    values = masks.view(torch.uint8) if is_bytes else masks.float()
    columns, rows = _Taps.at(xs, masks.shape[2]), _Taps.at(ys, masks.shape[1])
    result = np.zeros((len(masks), len(ys), len(xs)), bool)
    for mask, out in zip(values.contiguous().numpy(), result):
        _resample(mask, columns, rows, out)
    return torch.from_numpy(result)


@jit.compiled
def _resample(mask: np.ndarray, columns: _Taps, rows: _Taps, out: np.ndarray) -> None:
    """Write into (H, W) `out`, which is all false, wherever a tap is above a half."""
    height, width = mask.shape
    in_row, in_column = np.empty(height, np.uint8), np.empty(width, np.uint8)
    for x in range(width):
        in_column[x] = 0
    for y in range(height):
        line, found = mask[y], np.uint8(0)
        for x in range(width):
            is_set = np.uint8(np.float32(line[x]) > np.float32(0.5))
            in_column[x] |= is_set
            found = np.uint8(found | is_set)
        in_row[y] = found

    start, stop = len(columns.share), 0
    for x in range(len(columns.share)):
        if in_column[columns.before[x]] or in_column[columns.after[x]]:
            start, stop = min(start, x), x + 1
    lefts, rights = columns.before[start:stop], columns.after[start:stop]
    shares = columns.share[start:stop]

    # Two rows of the mask, spread to the new width. A row's parity gives its slot.
    taps, rows_in_taps = np.empty((2, 2, len(shares)), np.float32), np.empty(2, np.int64)
    rows_in_taps[0] = rows_in_taps[1] = -1
    for y in range(len(rows.share)):
        top, bottom = rows.before[y], rows.after[y]
        if not (in_row[top] or in_row[bottom]):
            continue
        for row in (top, bottom):
            if rows_in_taps[row % 2] != row:
                rows_in_taps[row % 2] = row
                _spread(mask[row], lefts, taps[row % 2, 0])
                _spread(mask[row], rights, taps[row % 2, 1])
        _blend(taps[top % 2], taps[bottom % 2], shares, rows.share[y], out[y, start:stop])


@jit.inlined
def _spread(line: np.ndarray, columns: np.ndarray, out: np.ndarray) -> None:
    for x in range(len(columns)):
        out[x] = line[columns[x]]


@jit.inlined
def _blend(
    top: np.ndarray, bottom: np.ndarray, shares: np.ndarray, down: np.float32, out: np.ndarray
) -> None:
    up = np.float32(1) - down
    for x in range(len(shares)):
        right = shares[x]
        left = np.float32(1) - right
        level = top[0, x] * (up * left) + top[1, x] * (up * right)
        level = level + bottom[0, x] * (down * left) + bottom[1, x] * (down * right)
        out[x] = level > np.float32(0.5)
