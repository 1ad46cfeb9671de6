"""Padding for tensors of any dtype."""

from __future__ import annotations

import math
from typing import Sequence

import numpy as np
import torch

from yolo_data.errors import DataError
from yolo_data.layout.padding import copy_into, pad_arrays
from yolo_data.multimodal.checks import slots_for


def pad_tensors(
    tensors: Sequence[torch.Tensor], lens: Sequence[int] | None = None, pad: float = 0
) -> torch.Tensor:
    """Turn B tensors (n, H) into (B, max(lens), H). `lens` defaults to their row counts."""
    slots = slots_for(tensors, None)
    counts = row_counts(tensors, "rows").tolist()
    if lens is not None and list(lens) != counts:
        if len(lens) != slots or not all(0 <= kept <= own for kept, own in zip(lens, counts)):
            raise DataError(f"lens is {list(lens)}, and the tensors have {counts} rows.")
        tensors, counts = [tensor[:kept] for tensor, kept in zip(tensors, lens)], list(lens)
    fill = checked_fill("pad", pad, tensors[0].dtype) if min(counts) < max(counts) else 0
    return stack_padded(tensors, (slots, max(counts), *tensors[0].shape[1:]), fill)


def row_counts(samples: Sequence[torch.Tensor | np.ndarray], name: str) -> np.ndarray:
    """Return the (B,) lengths of samples, whose rows must all have one shape."""
    shapes = [sample.shape for sample in samples]
    width = shapes[0][1:]
    for number, shape in enumerate(shapes):
        if not shape or shape[1:] != width:
            raise DataError(
                f"Batch sample {number} has {name} of shape {tuple(shape)}, and sample 0 has "
                f"{tuple(shapes[0])}. Only their first dimension may differ."
            )
    return np.array([shape[0] for shape in shapes], np.int64)


def stack_padded(
    tensors: Sequence[torch.Tensor], shape: Sequence[int], fill: float = 0
) -> torch.Tensor:
    """Do as `pad_arrays` does, in the first tensor's dtype and on its device."""
    try:
        arrays = [tensor.numpy() for tensor in tensors]  # numpy indexes several times as fast.
    except (TypeError, RuntimeError):  # It has no bfloat16, no devices and no gradients.
        padded = tensors[0].new_full(tuple(shape), fill)
        copy_into(padded, tensors)
        return padded
    return torch.from_numpy(pad_arrays(arrays, shape, fill))


def checked_fill(name: str, value: float, dtype: torch.dtype) -> float:
    """Return `value`, unless `dtype` would wrap it round, or turn it into a whole number."""
    if dtype.is_floating_point or dtype.is_complex:
        fits = not math.isfinite(value) or abs(value) <= torch.finfo(dtype).max
    elif dtype == torch.bool:
        fits = value in (0, 1)
    else:
        fits = torch.iinfo(dtype).min <= value <= torch.iinfo(dtype).max and value == int(value)
    if not fits:
        raise DataError(f"{name} is {value!r}, which {dtype} cannot hold.")
    return value


def tensor_from(array: np.ndarray) -> torch.Tensor:
    """Share the array's memory, or copy one that is reversed, read-only or byte-swapped."""
    return torch.from_numpy(np.require(array, array.dtype.newbyteorder("="), ["C", "W"]))
