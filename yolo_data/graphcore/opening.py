"""Opening a split by the stricter rules of Graphcore's Dataset."""

from __future__ import annotations

import os
from typing import Any

import numpy as np

from yolo_data.config import DatasetSettings, Settings
from yolo_data.errors import DataError
from yolo_data.index.opening import open_for_mode
from yolo_data.index.record import Index


def open_as_graphcore_does(root: Any, settings: Settings, is_training: bool) -> Index:
    """Prefer the very list file that Graphcore's would read to any other account of the dataset."""
    dataset, split = settings.dataset, "train" if is_training else "test"
    name = dataset.split(is_training).file
    lists = (f"{root}{dataset.name}/{name}", f"{root}/{dataset.name}/{name}", f"{root}/{name}")
    is_chosen = name not in ("", DatasetSettings().split(is_training).file)
    candidates = lists[: 2 + is_chosen] if dataset.format in ("auto", "yolo") else ()
    index = open_for_mode(next(filter(os.path.isfile, candidates), root), settings, is_training)
    if is_chosen and os.path.basename(name) not in index.origin:
        raise DataError(f"dataset.{split}.file is {name!r}, but there is no {lists[1]}.")
    if not index.has_names:  # Then the scan had no count of classes to check against.
        _check_classes(index, settings.model.n_classes)
    return index


def _check_classes(index: Index, class_count: int) -> None:
    for row in np.flatnonzero(index.box_rows[:, 0] >= class_count)[:1]:
        image_id = int(np.searchsorted(index.box_offsets, row, side="right")) - 1
        raise DataError(
            f"The labels of {index.path(image_id)} have class {index.box_rows[row, 0]:.0f}, which "
            f"is outside 0..{class_count - 1}. Correct the label, or raise model.n_classes."
        )
