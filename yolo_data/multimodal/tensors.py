"""Padding and masks for tensors of any dtype, and for lists of token ids."""

from __future__ import annotations

import itertools
import math
from typing import Any, Iterable, Iterator, Mapping, Sequence

import numpy as np
import torch

from yolo_data.errors import DataError
from yolo_data.layout.padding import copy_into, pad_arrays
from yolo_data.multimodal.arguments import padded_batch_size
from yolo_data.support.arguments import whole_number


def pad_tensors(
    tensors: Sequence[torch.Tensor], lens: Sequence[int] | None = None, pad: float = 0
) -> torch.Tensor:
    """Turn B tensors (n, H) into (B, max(lens), H). `lens` defaults to their row counts."""
    sample_count = padded_batch_size(tensors, None)
    counts = row_counts(tensors, "rows").tolist()
    if lens is not None and list(lens) != counts:
        if len(lens) != sample_count or not all(
            0 <= kept <= count for kept, count in zip(lens, counts)
        ):
            raise DataError(f"lens is {list(lens)}, and the tensors have {counts} rows.")
        tensors, counts = [tensor[:kept] for tensor, kept in zip(tensors, lens)], list(lens)
    fill = checked_fill("pad", pad, tensors[0].dtype) if min(counts) < max(counts) else 0
    return stack_padded(tensors, (sample_count, max(counts), *tensors[0].shape[1:]), fill)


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
    """Stack tensors into `shape`, padded with `fill`, with the first one's dtype and device."""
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


def flatten(l: Iterable[Iterable[Any]]) -> list[Any]:  # noqa: E741
    """Remove one level of nesting."""
    return list(itertools.chain.from_iterable(l))


def batch_iter(
    dataloader: Iterable[Any], params: Mapping[str, Any]
) -> Iterator[tuple[int, int, Any]]:
    """Yield `(epoch, index, batch)` over `params["num_epochs"]` passes."""
    for epoch in range(params["num_epochs"]):
        for index, batch in enumerate(dataloader):
            yield epoch, index, batch


def sequence_mask(sequence_length: torch.Tensor, max_len: int | None = None) -> torch.Tensor:
    """Turn (B,) lengths into (B, max_len) bool. The default is the largest length."""
    if sequence_length.ndim != 1 or not len(sequence_length):
        raise DataError(f"Expected one length per sample, not {tuple(sequence_length.shape)}.")
    if max_len is None:
        max_len = int(sequence_length.max())
    return torch.arange(max_len, device=sequence_length.device) < sequence_length[:, None]


def build_len_mask_batch(len_batch: torch.Tensor, max_len: int | None = None) -> torch.Tensor:
    """`sequence_mask`, under VD-GR's name."""
    return sequence_mask(len_batch, max_len)


def list2tensorpad(inp_list: Sequence[int], max_seq_len: int) -> torch.Tensor:
    """Return (1, max_seq_len) int64, with zeros after the list."""
    if len(inp_list) > whole_number("max_seq_len", max_seq_len, 0):
        raise DataError(f"The list has {len(inp_list)} ids, and max_seq_len is {max_seq_len}.")
    return torch.from_numpy(pad_arrays([np.array(inp_list, np.int64)], (1, max_seq_len)))
