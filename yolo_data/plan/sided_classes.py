"""Leaving out the default flip where it would turn one class into another."""

from __future__ import annotations

from yolo_data.config import Settings
from yolo_data.index import Index, mirrored_pairs
from yolo_data.support.log import inform
from yolo_data.support.wording import quoted

_KEY = "dataset.train.fliplr"


def without_misleading_flip(settings: Settings, index: Index, is_training: bool) -> Settings:
    if _KEY not in settings.automatic or not settings.dataset.split(is_training).data_aug:
        return settings
    pair = _sided_pair(index)
    if not pair:
        return settings
    inform(
        f"No sample is flipped from left to right, since {quoted(pair[0])} would then look like "
        f"{quoted(pair[1])}. To flip all the same, set {_KEY}."
    )
    return settings.changed({_KEY: 0.0})


def _sided_pair(index: Index) -> tuple[str, str] | None:
    """The names as they were read count too, unless both were left out or merged into one."""
    if pairs := mirrored_pairs(index.names):
        return index.names[pairs[0][0]], index.names[pairs[0][1]]
    for part in index.parts:
        if part.has_classes_of(index.names):
            continue
        for first, second in mirrored_pairs(part.names):
            if part.class_of[first] != part.class_of[second]:
                return part.names[first], part.names[second]
    return None
