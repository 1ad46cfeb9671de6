"""The four collates. They differ in having text, and in their targets."""

from __future__ import annotations

from typing import Sequence

import torch

from yolo_data.errors import DataError
from yolo_data.multimodal.regions.batch import RegionLimits, collated

Items = Sequence[Sequence[torch.Tensor]]
_IMAGE = ("img_feat", "img_pos_feat", "attn_masks", "img_mask")
_LABELLED = ("img_feat", "img_pos_feat", "img_soft_labels", "attn_masks", "img_mask")


def mrfr_collate(
    inputs: Items,
    *,
    max_txt_len: int | None = None,
    max_regions: int | None = None,
    max_masked: int | None = None,
    batch_size: int | None = None,
    overflow: str = "error",
) -> dict[str, torch.Tensor]:
    """Collate items of `MrfrDataset`. Each limit works alone, and all four fix every shape.

    Args:
        max_txt_len: Tokens, with CLS and SEP.
        max_regions: Regions.
        max_masked: Targets for each sample. It adds `target_valid` and `target_index`.
        batch_size: Appends fillers, and adds `sample_valid`.
        overflow: `"truncate"` cuts, and counts tokens, regions and targets in `num_dropped`.
    """
    limits = RegionLimits(max_txt_len, max_regions, max_masked, batch_size, overflow)
    return collated(_columns(inputs, ("input_ids", *_IMAGE, "img_mask_tgt")), limits)


def mrc_collate(
    inputs: Items,
    *,
    max_txt_len: int | None = None,
    max_regions: int | None = None,
    max_masked: int | None = None,
    batch_size: int | None = None,
    overflow: str = "error",
) -> dict[str, torch.Tensor]:
    """Collate items of `MrcDataset`, with the limits of `mrfr_collate`."""
    limits = RegionLimits(max_txt_len, max_regions, max_masked, batch_size, overflow)
    return collated(_columns(inputs, ("input_ids", *_LABELLED, "img_mask_tgt")), limits)


def mrfr_only_img_collate(
    inputs: Items,
    *,
    max_regions: int | None = None,
    max_masked: int | None = None,
    batch_size: int | None = None,
    overflow: str = "error",
) -> dict[str, torch.Tensor]:
    """Collate items of `OnlyImgMrfrDataset`, with the limits of `mrfr_collate`."""
    limits = RegionLimits(None, max_regions, max_masked, batch_size, overflow)
    return collated(_columns(inputs, _IMAGE), limits)


def mrc_only_img_collate(
    inputs: Items,
    *,
    max_regions: int | None = None,
    max_masked: int | None = None,
    batch_size: int | None = None,
    overflow: str = "error",
) -> dict[str, torch.Tensor]:
    """Collate items of `OnlyImgMrcDataset`, with the limits of `mrfr_collate`."""
    limits = RegionLimits(None, max_regions, max_masked, batch_size, overflow)
    return collated(_columns(inputs, _LABELLED), limits)


def _columns(inputs: Items, names: Sequence[str]) -> dict[str, Sequence[torch.Tensor]]:
    if not len(inputs):
        raise DataError("The batch is empty.")
    for number, item in enumerate(inputs):
        if len(item) != len(names):
            raise DataError(
                f"Batch sample {number} has {len(item)} parts, and this collate takes "
                f"{', '.join(names)}. Use the collate that matches the dataset."
            )
    return dict(zip(names, zip(*inputs)))
