"""Stacking what `VisDialDataset` gives."""

from __future__ import annotations

from typing import Mapping, Sequence

import numpy as np
import torch

from yolo_data.multimodal.checks import check_fit, optional_limit, truncates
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
    if max_edges and not truncates(overflow):
        for key in limits:
            check_fit(np.array([len(item[key]) for item in inputs]), key, "max_edges", max_edges)
    collate = VarLengthCollate(max_shape=limits, batch_size=batch_size, overflow=overflow)
    # The dataset counts the edges of nodes that it cut. Those past `max_edges` are added to that.
    counts = {f"{key}_dropped": f"{key}_dropped_with_nodes" for key in limits}
    renamed = [{counts.get(key, key): value for key, value in item.items()} for item in inputs]
    batch: dict[str, torch.Tensor] = collate(renamed)
    for total, with_nodes in counts.items():
        if with_nodes in batch:
            batch[total] = batch.pop(with_nodes) + batch.get(total, 0)
    for key in _LABELS:
        if key in batch:
            batch[key][len(inputs) :] = -1
    for key in ("input_mask", "image_mask"):
        batch[key][..., 0] = 1  # Softmax over a filler or a spare option would else give NaN.
    return batch
