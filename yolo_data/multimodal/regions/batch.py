"""A batch of masked regions, made for all samples at once.

It has B samples, T tokens, R regions, J places in the joined sequence and K targets a sample.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Mapping, Sequence

import numpy as np
import torch

from yolo_data.errors import DataError
from yolo_data.layout.padding import Padded, length_mask, pad_arrays, pad_rows
from yolo_data.multimodal import checks
from yolo_data.multimodal.tensors import row_counts

Columns = Mapping[str, Sequence[torch.Tensor]]  # Each part of an item, over the samples.


@dataclass(frozen=True)
class RegionLimits:
    max_txt_len: int | None
    max_regions: int | None
    max_masked: int | None
    batch_size: int | None
    overflow: str

    def chosen(self, name: str, sizes: np.ndarray, unit: str) -> int:
        """Return the named limit, or the largest size if it is not set."""
        limit = checks.optional_limit(name, getattr(self, name))
        if limit and not checks.truncates(self.overflow):
            checks.check_fit(sizes, unit, name, limit)
        return limit or int(sizes.max())


def get_gather_index(
    txt_lens: Sequence[int], num_bbs: Sequence[int], batch_size: int, max_len: int, out_size: int
) -> torch.Tensor:
    """Return (B, out_size) indices that move regions from after the text's padding to before it."""
    tokens, regions = np.asarray(txt_lens, np.int64), np.asarray(num_bbs, np.int64)
    if not len(tokens) == len(regions) == batch_size > 0:
        raise DataError(
            f"There are {len(tokens)} txt_lens and {len(regions)} num_bbs for a batch_size of "
            f"{batch_size}. All must be equal, and above 0."
        )
    if tokens.max() > max_len or (tokens + regions).max() > out_size:
        raise DataError(
            f"Samples have up to {tokens.max()} tokens, and {(tokens + regions).max()} with their "
            f"regions. max_len is {max_len} and out_size is {out_size}."
        )
    is_region = length_mask(tokens + regions, out_size) & ~length_mask(tokens, out_size)
    return torch.from_numpy(np.arange(out_size) + is_region * (max_len - tokens)[:, None])


def collated(columns: Columns, limits: RegionLimits) -> dict[str, torch.Tensor]:
    real = len(columns["img_feat"])
    slots = checks.slots_for(columns["img_feat"], limits.batch_size)
    arrays, counts = _region_arrays(columns, slots)
    width = limits.chosen("max_regions", counts, "regions")
    drawn = torch.cat(tuple(columns["img_mask"])).numpy().astype(bool, copy=False)
    regions = pad_rows(drawn, counts, width)
    masks = regions.rows
    target_width = limits.chosen("max_masked", masks.sum(axis=1), "masked regions")
    masks &= masks.cumsum(axis=1) <= target_width
    text = _text(columns.get("input_ids"), slots, limits)

    batch = {"img_masks": masks}
    for name in ("img_feat", "img_pos_feat"):
        batch[name] = pad_arrays(arrays[name], (slots, width, arrays[name][0].shape[1]))
    samples, masked = np.nonzero(masks)
    batch.update(_targets(arrays, masks, limits.max_masked))
    batch["img_feat"][samples, masked] = 0

    lengths, places = text.lengths + regions.lengths, text.lengths[samples] + masked
    is_fixed = limits.max_txt_len or limits.max_regions
    joined = text.rows.shape[1] + width if is_fixed else int(lengths.max())
    lengths[real:] = 1  # A filler attends to one place, so that softmax cannot give NaN.
    batch["attn_masks"] = length_mask(lengths, joined).astype(np.int64)
    batch["img_mask_tgt"] = np.zeros((slots, joined), bool)
    batch["img_mask_tgt"][samples, places] = True
    if "input_ids" in columns:
        batch.update(_text_keys(text, regions.lengths, joined, limits))
    if limits.max_masked:
        targets = pad_rows(places, masks.sum(axis=1), target_width)
        batch["target_index"] = targets.rows
        batch["target_valid"] = length_mask(targets.lengths, target_width)
    if limits.batch_size:
        batch["sample_valid"] = np.arange(slots) < real
    if checks.truncates(limits.overflow):
        wanted = np.bincount(np.repeat(np.arange(slots), counts)[drawn], minlength=slots)
        batch["num_dropped"] = np.stack([text.cut, regions.cut, wanted - masks.sum(axis=1)], axis=1)
    return {name: torch.from_numpy(array) for name, array in batch.items()}


def _region_arrays(columns: Columns, slots: int) -> tuple[dict[str, list[np.ndarray]], np.ndarray]:
    """Return the parts that have a row for each region, and the (B,) counts of regions."""
    counts = row_counts(columns["img_mask"], "img_mask")
    arrays = {}
    for name in ("img_feat", "img_pos_feat", "img_soft_labels"):
        if name in columns:
            arrays[name] = [tensor.numpy(force=True) for tensor in columns[name]]
            differs = row_counts(arrays[name], name) != counts
            if differs.any() or arrays[name][0].ndim != 2:
                sample = int(differs.argmax())
                raise DataError(
                    f"Batch sample {sample} has {name} of shape {arrays[name][sample].shape}, "
                    f"and {counts[sample]} regions in its img_mask."
                )
    return arrays, pad_arrays([counts], (1, slots))[0]


def _text(input_ids: Sequence[torch.Tensor] | None, slots: int, limits: RegionLimits) -> Padded:
    counts = np.zeros(slots, np.int64)
    if input_ids is None:
        return Padded(np.zeros((slots, 0), np.int64), counts, counts)
    counts[: len(input_ids)] = row_counts(input_ids, "input_ids")
    ids = torch.cat(tuple(input_ids)).numpy()
    is_final_sep = np.zeros(len(ids), np.int8)
    is_final_sep[counts.cumsum()[counts > 0] - 1] = 1
    width = limits.chosen("max_txt_len", counts, "tokens")
    return pad_rows(ids, counts, width, priority=is_final_sep)


def _text_keys(
    text: Padded, region_counts: np.ndarray, joined: int, limits: RegionLimits
) -> dict[str, np.ndarray]:
    slots, width = text.rows.shape
    # PopTorch splits every input along its first dimension.
    has_limit = limits.max_txt_len or limits.max_regions or limits.max_masked or limits.batch_size
    gather = get_gather_index(text.lengths.tolist(), region_counts.tolist(), slots, width, joined)
    return {
        "input_ids": text.rows,
        "position_ids": np.tile(np.arange(width), (slots if has_limit else 1, 1)),
        "gather_index": gather.numpy(),
    }


def _targets(
    arrays: Mapping[str, Sequence[np.ndarray]], masks: np.ndarray, max_masked: int | None
) -> dict[str, np.ndarray]:
    """Copy the masked rows: to (B, K, width) under a limit, and else one after another."""
    has_labels = "img_soft_labels" in arrays
    sources = arrays["img_soft_labels" if has_labels else "img_feat"]
    counts, masked = masks.sum(axis=1), np.nonzero(masks)[1]
    firsts = counts.cumsum() - counts
    starts = np.arange(len(masks)) * max_masked if max_masked else firsts
    shape = (len(masks), max_masked) if max_masked else (len(masked),)
    targets = np.zeros((*shape, sources[0].shape[1]), sources[0].dtype)
    rows = targets.reshape(-1, targets.shape[-1])
    for source, start, first, count in zip(sources, starts, firsts, counts):
        rows[start : start + count] = source[masked[first : first + count]]
    return {"label_targets" if has_labels else "feat_targets": targets}
