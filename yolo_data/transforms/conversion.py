"""The last steps of a chain: to an array, and to tensors of fixed shape."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np
import torch

from yolo_data.errors import DataError, warn
from yolo_data.layout.padding import pad_boxes
from yolo_data.support.arguments import whole_number
from yolo_data.transforms.inputs import ArrayPair, Pair, array_and_labels

_FLOAT_TYPES = {"half": torch.float16, "float": torch.float32}


class ToNumpy:
    """Returns a contiguous, writable (H, W, C) array."""

    def __call__(self, pair: Pair) -> ArrayPair:
        pixels, labels = array_and_labels(pair)
        return pixels.copy(), labels


@dataclass(eq=False)
class ToTensor:
    """Returns a (C, H, W) image and (max_bbox_per_scale, 5) float32 labels, padded with zeros.

    The image types `"half"` and `"float"` run from 0 to 1. Any other, such as `"uint"`, keeps the
    dtype and the values. Of too many boxes the largest stay, and `boxes_cut` counts the others.
    """

    max_bbox_per_scale: int
    image_type: str
    boxes_cut: int = field(default=0, init=False, repr=False)

    def __post_init__(self) -> None:
        self.max_bbox_per_scale = whole_number("max_bbox_per_scale", self.max_bbox_per_scale, 1)

    def __call__(self, pair: Pair) -> tuple[torch.Tensor, torch.Tensor]:
        pixels, labels = array_and_labels(pair)
        image = torch.from_numpy(pixels.transpose(2, 0, 1).copy())
        if self.image_type in _FLOAT_TYPES:
            _check_levels(pixels)
            image = image.to(_FLOAT_TYPES[self.image_type]).div_(255)
        rows, limit = labels.astype(np.float32), self.max_bbox_per_scale
        padded = pad_boxes(rows, np.array([len(rows)]), limit)
        cut, cut_before = int(padded.cut[0]), self.boxes_cut
        self.boxes_cut += cut
        if cut and not cut_before:
            warn(
                f"An image lost its {cut} smallest boxes, because it may hold at most {limit}. "
                "Raise max_bbox_per_scale to keep them. ToTensor.boxes_cut counts further losses."
            )
        return image, torch.from_numpy(padded.rows[0])


def _check_levels(pixels: np.ndarray) -> None:
    if pixels.dtype == np.uint8:
        return
    highest = pixels.max()
    if highest > 255 or (pixels.dtype.kind == "f" and 0 < highest <= 1):
        raise DataError(
            f"ToTensor divides levels from 0 to 255 by 255, and this image runs to {highest:g}. "
            "Scale it first, or keep its values with the image type 'uint'."
        )
