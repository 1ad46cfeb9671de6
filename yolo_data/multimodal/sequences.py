"""Small helpers for lists of token ids and their lengths."""

from __future__ import annotations

import itertools
from typing import Any, Iterable, Iterator, Mapping, Sequence

import numpy as np
import torch

from yolo_data.errors import DataError
from yolo_data.layout.padding import pad_arrays
from yolo_data.support.arguments import whole_number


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
