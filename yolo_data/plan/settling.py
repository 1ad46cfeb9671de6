"""Letting the dataset decide the settings that the user has left open."""

from __future__ import annotations

from dataclasses import replace
from operator import attrgetter

from yolo_data.config import KEYS, Settings
from yolo_data.index import Data, Index


def settled(settings: Settings, index: Index, data: Data, is_training: bool) -> Settings:
    """Return the settings with which `index`, a split of `data`, is loaded.

    Every interface calls this before it builds anything. A rule depends only on the dataset and
    the config, so all ranks and every resumed run come to the same values.
    """
    result = settings
    found = {name for name in KEYS if attrgetter(name)(result) != attrgetter(name)(settings)}
    return replace(result, found=settings.found | found)
