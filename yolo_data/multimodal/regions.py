"""Masked region modelling: datasets of an image's regions and perhaps a text, and their collates.

A batch has B samples, T tokens, R regions, J positions in the joined sequence of tokens and
regions, and K targets for each sample.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Mapping, Sequence

import numpy as np
import torch

from yolo_data.errors import DataError
from yolo_data.layout.padding import Padded, length_mask, pad_arrays, pad_rows
from yolo_data.multimodal import arguments
from yolo_data.multimodal.arguments import MissingKeyError, probability
from yolo_data.multimodal.loader import SeededDataset
from yolo_data.multimodal.tensors import row_counts, tensor_from
from yolo_data.support.fingerprint import fingerprint_of_items

Items = Sequence[Sequence[torch.Tensor]]
_IMAGE = ("img_feat", "img_pos_feat", "attn_masks", "img_mask")
_LABELLED = ("img_feat", "img_pos_feat", "img_soft_labels", "attn_masks", "img_mask")
Columns = Mapping[str, Sequence[torch.Tensor]]  # Each part of an item, over the samples.


class _RegionDataset(SeededDataset):
    ids: list[str]
    lens: list[int]  # Tokens, without CLS and SEP, plus regions. For batching by length.
    _has_labels = False

    def __init__(self, mask_prob: float, img_db: Any, rng: np.random.Generator | None) -> None:
        super().__init__(rng)
        self.mask_prob, self.img_db = probability("mask_prob", mask_prob), img_db

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def fingerprint(self) -> str:
        return fingerprint_of_items(zip(self.ids, map(int, self.lens)))

    def _regions(self, image: str, index: int) -> tuple[list[torch.Tensor], torch.Tensor]:
        """Return features, positions and perhaps soft labels, and then the mask."""
        if self._has_labels:
            dump = self.img_db.get_dump(image)
            if "soft_labels" not in dump:
                raise DataError(f"The image {image!r} has no soft_labels to classify regions by.")
            arrays = [tensor_from(dump[key]) for key in ("features", "norm_bb", "soft_labels")]
        else:
            arrays = list(self.img_db[image])
        features, boxes, *labels = (array.float() for array in arrays)
        if not len(features):
            raise DataError(f"The image {image!r} has no regions.")
        positions = torch.cat([boxes, boxes[:, 4:5] * boxes[:, 5:6]], dim=1)

        rng = self._rng_for(range(len(self))[index])
        mask = rng.random(len(features)) < self.mask_prob
        if not mask.any():
            mask[rng.integers(len(mask))] = True
        return [features, positions, *labels], torch.from_numpy(mask)


class _WithText(_RegionDataset):
    def __init__(
        self, mask_prob: float, txt_db: Any, img_db: Any, *, rng: np.random.Generator | None = None
    ) -> None:
        super().__init__(mask_prob, img_db, rng)
        self.txt_db, self.ids, self.lens = txt_db, list(txt_db.id2len), []
        image_of, counts = txt_db.txt2img, img_db.name2nbb
        for text, length in txt_db.id2len.items():
            try:
                self.lens.append(length + counts[image_of[text]])
            except KeyError:
                raise MissingKeyError(
                    f"The feature store lacks {image_of.get(text)!r}, the image of text {text!r}."
                ) from None

    def __getitem__(self, index: int) -> tuple[torch.Tensor, ...]:
        record = self.txt_db[self.ids[index]]
        input_ids = self.txt_db.combine_inputs(record["input_ids"])
        arrays, mask = self._regions(record["img_fname"], index)
        joined_mask = torch.cat([mask.new_zeros(len(input_ids)), mask])
        attention = torch.ones(len(joined_mask), dtype=torch.int64)
        return (input_ids, *arrays, attention, mask, joined_mask)


class _ImageOnly(_RegionDataset):
    def __init__(
        self, mask_prob: float, img_db: Any, *, rng: np.random.Generator | None = None
    ) -> None:
        super().__init__(mask_prob, img_db, rng)
        self.ids, self.lens = list(img_db.name2nbb), list(img_db.name2nbb.values())

    def __getitem__(self, index: int) -> tuple[torch.Tensor, ...]:
        arrays, mask = self._regions(self.ids[index], index)
        return (*arrays, torch.ones(len(mask), dtype=torch.int64), mask)


class MrfrDataset(_WithText):
    """Items are `input_ids, img_feat, img_pos_feat, attn_masks, img_mask, img_mask_tgt`."""


class MrcDataset(_WithText):
    """As `MrfrDataset`, with `img_soft_labels` after `img_pos_feat`."""

    _has_labels = True


class OnlyImgMrfrDataset(_ImageOnly):
    """Items are `img_feat, img_pos_feat, attn_masks, img_mask`."""


class OnlyImgMrcDataset(_ImageOnly):
    """As `OnlyImgMrfrDataset`, with `img_soft_labels` after `img_pos_feat`."""

    _has_labels = True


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
    limits = _Limits(max_txt_len, max_regions, max_masked, batch_size, overflow)
    return _collate(_columns(inputs, ("input_ids", *_IMAGE, "img_mask_tgt")), limits)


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
    limits = _Limits(max_txt_len, max_regions, max_masked, batch_size, overflow)
    return _collate(_columns(inputs, ("input_ids", *_LABELLED, "img_mask_tgt")), limits)


def mrfr_only_img_collate(
    inputs: Items,
    *,
    max_regions: int | None = None,
    max_masked: int | None = None,
    batch_size: int | None = None,
    overflow: str = "error",
) -> dict[str, torch.Tensor]:
    """Collate items of `OnlyImgMrfrDataset`, with the limits of `mrfr_collate`."""
    limits = _Limits(None, max_regions, max_masked, batch_size, overflow)
    return _collate(_columns(inputs, _IMAGE), limits)


def mrc_only_img_collate(
    inputs: Items,
    *,
    max_regions: int | None = None,
    max_masked: int | None = None,
    batch_size: int | None = None,
    overflow: str = "error",
) -> dict[str, torch.Tensor]:
    """Collate items of `OnlyImgMrcDataset`, with the limits of `mrfr_collate`."""
    limits = _Limits(None, max_regions, max_masked, batch_size, overflow)
    return _collate(_columns(inputs, _LABELLED), limits)


def _columns(inputs: Items, names: Sequence[str]) -> dict[str, Sequence[torch.Tensor]]:
    arguments.padded_batch_size(inputs, None)  # This refuses an empty batch.
    for number, item in enumerate(inputs):
        if len(item) != len(names):
            raise DataError(
                f"Batch sample {number} has {len(item)} parts, and this collate takes "
                f"{', '.join(names)}. Use the collate that matches the dataset."
            )
    return dict(zip(names, zip(*inputs)))


@dataclass(frozen=True)
class _Limits:
    max_txt_len: int | None
    max_regions: int | None
    max_masked: int | None
    batch_size: int | None
    overflow: str

    def limit_or_largest(self, name: str, sizes: np.ndarray, unit: str) -> int:
        """Return the named limit, or the largest size if it is not set."""
        limit = arguments.optional_limit(name, getattr(self, name))
        if limit and not arguments.should_truncate(self.overflow):
            arguments.check_fit(sizes, unit, name, limit)
        return limit or int(sizes.max())


def get_gather_index(
    txt_lens: Sequence[int], num_bbs: Sequence[int], batch_size: int, max_len: int, out_size: int
) -> torch.Tensor:
    """Return (B, out_size) indices that move regions from after the text's padding to before it."""
    tokens, regions = np.asarray(txt_lens, np.int64), np.asarray(num_bbs, np.int64)
    if len(tokens) != batch_size or len(regions) != batch_size or batch_size == 0:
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
    shifts = np.where(is_region, (max_len - tokens)[:, None], 0)
    return torch.from_numpy(np.arange(out_size) + shifts)


def _collate(columns: Columns, limits: _Limits) -> dict[str, torch.Tensor]:
    real_count = len(columns["img_feat"])
    sample_count = arguments.padded_batch_size(columns["img_feat"], limits.batch_size)
    arrays, counts = _region_arrays(columns, sample_count)
    width = limits.limit_or_largest("max_regions", counts, "regions")
    is_masked = torch.cat(tuple(columns["img_mask"])).numpy().astype(bool, copy=False)
    regions = pad_rows(is_masked, counts, width)
    masks = regions.rows
    target_width = limits.limit_or_largest("max_masked", masks.sum(axis=1), "masked regions")
    masks &= masks.cumsum(axis=1) <= target_width
    text = _text(columns.get("input_ids"), sample_count, limits)

    batch = {"img_masks": masks}
    for name in ("img_feat", "img_pos_feat"):
        batch[name] = pad_arrays(arrays[name], (sample_count, width, arrays[name][0].shape[1]))
    samples, masked = np.nonzero(masks)
    batch.update(_targets(arrays, masks, limits.max_masked))
    batch["img_feat"][samples, masked] = 0

    lengths, positions = text.lengths + regions.lengths, text.lengths[samples] + masked
    is_fixed = limits.max_txt_len or limits.max_regions
    joined = text.rows.shape[1] + width if is_fixed else int(lengths.max())
    lengths[real_count:] = 1  # A filler attends to one position, so that softmax cannot give NaN.
    batch["attn_masks"] = length_mask(lengths, joined).astype(np.int64)
    batch["img_mask_tgt"] = np.zeros((sample_count, joined), bool)
    batch["img_mask_tgt"][samples, positions] = True
    if "input_ids" in columns:
        batch.update(_text_keys(text, regions.lengths, joined, limits))
    if limits.max_masked:
        targets = pad_rows(positions, masks.sum(axis=1), target_width)
        batch["target_index"] = targets.rows
        batch["target_valid"] = length_mask(targets.lengths, target_width)
    if limits.batch_size:
        batch["sample_valid"] = np.arange(sample_count) < real_count
    if arguments.should_truncate(limits.overflow):
        owners = np.repeat(np.arange(sample_count), counts)
        wanted = np.bincount(owners[is_masked], minlength=sample_count)
        batch["num_dropped"] = np.stack([text.cut, regions.cut, wanted - masks.sum(axis=1)], axis=1)
    return {name: torch.from_numpy(array) for name, array in batch.items()}


def _region_arrays(
    columns: Columns, sample_count: int
) -> tuple[dict[str, list[np.ndarray]], np.ndarray]:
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
    return arrays, pad_arrays([counts], (1, sample_count))[0]


def _text(input_ids: Sequence[torch.Tensor] | None, sample_count: int, limits: _Limits) -> Padded:
    counts = np.zeros(sample_count, np.int64)
    if input_ids is None:
        return Padded(np.zeros((sample_count, 0), np.int64), counts, counts)
    counts[: len(input_ids)] = row_counts(input_ids, "input_ids")
    ids = torch.cat(tuple(input_ids)).numpy()
    is_final_sep = np.zeros(len(ids), np.int8)
    is_final_sep[counts.cumsum()[counts > 0] - 1] = 1
    width = limits.limit_or_largest("max_txt_len", counts, "tokens")
    return pad_rows(ids, counts, width, priority=is_final_sep)


def _text_keys(
    text: Padded, region_counts: np.ndarray, joined: int, limits: _Limits
) -> dict[str, np.ndarray]:
    sample_count, width = text.rows.shape
    # PopTorch splits every input along its first dimension.
    has_limit = limits.max_txt_len or limits.max_regions or limits.max_masked or limits.batch_size
    gather = get_gather_index(
        text.lengths.tolist(), region_counts.tolist(), sample_count, width, joined
    )
    return {
        "input_ids": text.rows,
        "position_ids": np.tile(np.arange(width), (sample_count if has_limit else 1, 1)),
        "gather_index": gather.numpy(),
    }


def _targets(
    arrays: Mapping[str, Sequence[np.ndarray]], masks: np.ndarray, max_masked: int | None
) -> dict[str, np.ndarray]:
    """Copy the masked rows: to (B, K, width) under a limit, and otherwise one after another."""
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
