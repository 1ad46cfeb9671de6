"""Datasets whose items are an image's regions, a mask over them, and perhaps a text."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from yolo_data.errors import DataError
from yolo_data.multimodal.arguments import MissingKeyError, probability
from yolo_data.multimodal.seeding import SeededDataset
from yolo_data.multimodal.tensors import tensor_from
from yolo_data.support.fingerprint import fingerprint_of_items


class _RegionDataset(SeededDataset):
    ids: list[str]
    lens: list[int]  # Tokens, without CLS and SEP, plus regions. For batching by length.
    _has_labels: bool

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

    _has_labels = False


class MrcDataset(_WithText):
    """As `MrfrDataset`, with `img_soft_labels` after `img_pos_feat`."""

    _has_labels = True


class OnlyImgMrfrDataset(_ImageOnly):
    """Items are `img_feat, img_pos_feat, attn_masks, img_mask`."""

    _has_labels = False


class OnlyImgMrcDataset(_ImageOnly):
    """As `OnlyImgMrfrDataset`, with `img_soft_labels` after `img_pos_feat`."""

    _has_labels = True
