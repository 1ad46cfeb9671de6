"""Stacking what the mapper gives."""

from __future__ import annotations

from typing import Any, Mapping, Sequence

import torch

from yolo_data.errors import DataError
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
    for number, image in enumerate(images):
        if image.shape != images[0].shape or image.dtype != images[0].dtype:
            raise DataError(
                f"Batch sample {number} (image {inputs[number].get('image_id')}) is {image.dtype} "
                f"{tuple(image.shape)}, and sample 0 is {images[0].dtype} {tuple(images[0].shape)}."
                " Give the mapper an image_format and a resize."
            )
    batch: dict[str, Any] = {"image": stack_padded(images, (slots, *images[0].shape))}
    for key in ("input_ids", "attention_mask"):
        rows = [item["tokens"][key] for item in inputs]
        counts = row_counts(rows, key).tolist()
        batch[key] = stack_padded(rows, (slots, max(counts), rows[0].shape[1]))
    all_valid = torch.ones(max(counts), dtype=torch.bool)
    valid = [item.get("caption_valid", all_valid[:count]) for item, count in zip(inputs, counts)]
    batch["caption_valid"] = stack_padded(valid, (slots, max(counts)))
    if all("num_dropped" in item for item in inputs):
        batch["num_dropped"] = stack_padded([item["num_dropped"] for item in inputs], (slots,))
    if batch_size is not None:
        batch["sample_valid"] = torch.arange(slots) < len(inputs)
    batch["meta"] = [{key: item[key] for key in item if key not in _STACKED} for item in inputs]
    return batch
