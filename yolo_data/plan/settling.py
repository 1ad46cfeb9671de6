"""Letting the dataset decide the settings that the user has left open."""

from __future__ import annotations

from dataclasses import replace
from operator import attrgetter

from yolo_data.config import KEYS, Settings
from yolo_data.index import Index
from yolo_data.plan.box_room import with_room_for_boxes
from yolo_data.plan.lost_objects import refuse_lost_classes
from yolo_data.plan.sided_classes import without_misleading_flip
from yolo_data.reading import Data
from yolo_data.reading.bands import with_channels
from yolo_data.reading.missing_shapes import refuse_missing_outlines
from yolo_data.reading.value_range import with_value_range


def settled(
    settings: Settings, index: Index, data: Data, is_training: bool, image_weights: object = None
) -> Settings:
    """Return the settings with which `index`, a split of `data`, is loaded.

    Every interface calls this before it builds anything. A rule depends only on the dataset and
    the config, so all ranks and every resumed run come to the same values.
    """
    result = with_channels(settings, index)
    result = with_value_range(result, index, data, is_training)
    refuse_missing_outlines(index, result.dataset)
    refuse_lost_classes(result, index, is_training)
    result = without_misleading_flip(result, index, is_training)
    result = with_room_for_boxes(result, index, is_training, image_weights)
    found = {name for name in KEYS if attrgetter(name)(result) != attrgetter(name)(settings)}
    return replace(result, found=settings.found | found)
