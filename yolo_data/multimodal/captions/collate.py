"""Stacking what the mapper gives."""

from __future__ import annotations

from typing import Any, Mapping, Sequence

import numpy as np
import torch

from yolo_data.errors import DataError
from yolo_data.layout.padding import length_mask, pad_rows
from yolo_data.multimodal.checks import slots_for
from yolo_data.multimodal.tensors import row_counts, stack_padded

_STACKED = ("image", "tokens", "caption_valid", "num_dropped")


def vlp_collate(
    inputs: Sequence[Mapping[str, Any]], *, batch_size: int | None = None
) -> dict[str, Any]:
    """Return `image`, `input_ids`, `attention_mask` and `caption_valid`, and the rest in `meta`.

    Captions are padded to the batch's largest count. `batch_size` appends samples of zeros, and
    adds `sample_valid`.
    """
    slots = slots_for(inputs, batch_size)
    images = [item["image"] for item in inputs]
    shape, dtype = images[0].shape, images[0].dtype
    for number, image in enumerate(images):
        if image.shape != shape or image.dtype != dtype:
            raise DataError(
                f"Batch sample {number} (image {inputs[number].get('image_id')}) is {image.dtype} "
                f"{tuple(image.shape)}, and sample 0 is {dtype} {tuple(shape)}. "
                "Give the mapper an image_format and a resize."
            )
    batch: dict[str, Any] = {"image": stack_padded(images, (slots, *shape))}
    counts = np.zeros(slots, np.int64)
    counts[: len(inputs)] = row_counts([item["tokens"]["input_ids"] for item in inputs], "tokens")
    most = int(counts.max())
    for key in ("input_ids", "attention_mask"):
        rows = torch.cat([item["tokens"][key] for item in inputs]).numpy()
        batch[key] = torch.from_numpy(pad_rows(rows, counts, most).rows)
    valid = length_mask(counts, most)
    for number, item in enumerate(inputs):
        if "caption_valid" in item:
            valid[number, : counts[number]] = item["caption_valid"].numpy()
    batch["caption_valid"] = torch.from_numpy(valid)
    if all("num_dropped" in item for item in inputs):
        batch["num_dropped"] = stack_padded([item["num_dropped"] for item in inputs], (slots, 2))
    if batch_size is not None:
        batch["sample_valid"] = torch.arange(slots) < len(inputs)
    batch["meta"] = [{key: item[key] for key in item if key not in _STACKED} for item in inputs]
    return batch
