"""An image's regions in a fixed number of rows, with some of them masked."""

from __future__ import annotations

import numpy as np
import torch

from yolo_data.errors import DataError
from yolo_data.layout.padding import pad_arrays
from yolo_data.multimodal.checks import overflow_error, probability, truncates
from yolo_data.multimodal.seeding import generator
from yolo_data.support.arguments import whole_number

_ZEROED = 0.9  # The share of chosen regions that lose their features.


def encode_image_input(
    features: np.ndarray,
    num_boxes: int,
    boxes: np.ndarray,
    image_target: np.ndarray,
    max_regions: int = 37,
    mask_prob: float = 0.15,
    *,
    rng: np.random.Generator | None = None,
    overflow: str = "error",
) -> tuple[torch.Tensor, ...]:
    """Pad (N, D), (N, 5) and (N, C) to `max_regions` rows. Row 0 is the whole image.

    `overflow="truncate"` keeps the first rows of an image that has more.

    Returns:
        `features, spatials, image_mask, image_target` as float32, and int64 `image_label`. That is
        1 on the regions to predict, of which there is always one, 0 on row 0, and else -1.
    """
    rows = whole_number("max_regions", max_regions, 1)
    mask_prob, rng = probability("mask_prob", mask_prob), generator(rng)
    if not truncates(overflow) and int(num_boxes) > rows:
        raise overflow_error("The image", int(num_boxes), "rows of regions", "max_regions", rows)
    count = min(int(num_boxes), rows)
    if count < 1:
        raise DataError(f"The image has no regions: num_boxes is {num_boxes}.")
    padded = []
    for name, given in (("features", features), ("boxes", boxes), ("image_target", image_target)):
        array = np.asarray(given)
        if array.ndim != 2 or len(array) < count:
            raise DataError(f"num_boxes is {num_boxes}, and {name} has the shape {array.shape}.")
        padded.append(pad_arrays([array[:count]], (1, rows, array.shape[1]), dtype=np.float32)[0])

    # Given that a draw is below `mask_prob`, it is below 0.9 of that with probability 0.9.
    draws = rng.random(count)
    padded[0][:count][draws < _ZEROED * mask_prob] = 0
    labels = np.full(rows, -1, np.int64)
    labels[:count][draws < mask_prob] = 1
    if count > 1:
        labels[rng.integers(1, count)] = 1
    labels[0] = 0
    is_real = np.zeros(rows, np.float32)
    is_real[:count] = 1
    return tuple(map(torch.from_numpy, (padded[0], padded[1], is_real, padded[2], labels)))
