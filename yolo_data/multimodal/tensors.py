"""Padding and masks for tensors of any dtype, for lists of token ids, and for nodes of graphs."""

from __future__ import annotations

import itertools
import math
from typing import Any, Iterable, Iterator, Mapping, Sequence

import numpy as np
import torch

from yolo_data.errors import DataError
from yolo_data.layout.padding import copy_into, pad_arrays
from yolo_data.multimodal import arguments
from yolo_data.support.arguments import whole_number


def pad_tensors(
    tensors: Sequence[torch.Tensor], lens: Sequence[int] | None = None, pad: float = 0
) -> torch.Tensor:
    """Turn B tensors (n, H) into (B, max(lens), H). `lens` defaults to their row counts."""
    sample_count = arguments.padded_batch_size(tensors, None)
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


def to_data_list(feats: torch.Tensor, batch_idx: torch.Tensor) -> list[torch.Tensor]:
    """Copy each graph's (N, D) rows, by (N,) graph numbers, or -1 for padding. Gradients flow."""
    _check_shapes(feats, batch_idx)
    order, edges = _grouped(batch_idx, _graph_count(batch_idx))
    _, *groups, _ = order.tensor_split(edges.tolist())  # Padding sorts first.
    return [feats.index_select(0, rows) for rows in groups]


def to_dense_batch(
    feats: torch.Tensor,
    batch_idx: torch.Tensor,
    *,
    batch_size: int,
    max_nodes: int,
    overflow: str = "error",
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return `to_data_list` as (batch_size, max_nodes, D), and the mask of its real rows.

    With `overflow="truncate"` no value is read on the host, so a graph can capture the call.
    """
    _check_shapes(feats, batch_idx)
    batch_size = whole_number("batch_size", batch_size, 1)
    max_nodes = whole_number("max_nodes", max_nodes, 1)
    order, edges = _grouped(batch_idx, batch_size)
    if not arguments.should_truncate(overflow):
        if (count := _graph_count(batch_idx)) > batch_size:
            raise arguments.overflow_error("batch_idx", count, "graphs", "batch_size", batch_size)
        arguments.check_fit(edges.diff().cpu().numpy(), "nodes", "max_nodes", max_nodes)
    positions = edges[:-1, None] + torch.arange(max_nodes, device=edges.device)
    valid = positions < edges[1:, None]
    # Padding reads a spare row of zeros, so that no value or gradient can leak through it.
    sources = torch.cat([order, order.new_full((1,), len(feats))])
    rows = sources.index_select(0, torch.where(valid, positions, len(feats)).flatten())
    with_spare = torch.cat([feats, feats.new_zeros(1, feats.shape[1])])
    dense = with_spare.index_select(0, rows)
    return dense.view(batch_size, max_nodes, feats.shape[1]), valid


def _grouped(batch_idx: torch.Tensor, count: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the rows in order of graph, and the (count + 1,) positions where graphs begin."""
    numbers, order = torch.sort(batch_idx, stable=True)
    graphs = torch.arange(count + 1, dtype=numbers.dtype, device=numbers.device)
    return order, torch.searchsorted(numbers, graphs)


def _graph_count(batch_idx: torch.Tensor) -> int:
    lowest, highest = map(int, torch.aminmax(batch_idx)) if len(batch_idx) else (-1, -1)
    if lowest < -1:
        raise DataError(f"batch_idx holds {lowest}. Graphs count from 0, and padding is -1.")
    return highest + 1


def _check_shapes(feats: torch.Tensor, batch_idx: torch.Tensor) -> None:
    if feats.ndim != 2 or batch_idx.shape != feats.shape[:1] or batch_idx.is_floating_point():
        raise DataError(
            f"Expected (N, D) feats and N whole numbers in batch_idx, not {tuple(feats.shape)} "
            f"and {tuple(batch_idx.shape)} of {batch_idx.dtype}."
        )
