"""Stacking what `VisDialDataset` gives."""

from __future__ import annotations

from typing import Mapping, Sequence

import torch

from yolo_data.multimodal.checks import optional_limit
from yolo_data.multimodal.collate import VarLengthCollate

_LABELS = ("masked_tokens", "image_label", "next_sentence_label", "gt_index", "masked_edge_labels")


def visdial_collate(
    inputs: Sequence[Mapping[str, torch.Tensor]],
    *,
    max_edges: int | None = None,
    batch_size: int | None = None,
    overflow: str = "error",
) -> dict[str, torch.Tensor]:
    """Stack rounds, and pad their graphs to `max_edges`, or to the largest of each kind.

    `batch_size` appends fillers, and adds `sample_valid`. A filler's labels are all -1.
    """
    max_edges = optional_limit("max_edges", max_edges)
    limits = {
        key: (max_edges or max(len(item[key]) for item in inputs),)
        for key in (inputs[0] if len(inputs) else ())
        if key.endswith(("_edges", "_edge_attributes"))
    }
    collate = VarLengthCollate(max_shape=limits, batch_size=batch_size, overflow=overflow)
    batch: dict[str, torch.Tensor] = collate(inputs)
    for key in _LABELS:
        if key in batch:
            batch[key][len(inputs) :] = -1
    for key in ("input_mask", "image_mask"):
        batch[key][..., 0] = 1  # Softmax over a filler or a spare option would else give NaN.
    return batch
