"""`yolo-data cache build`."""

from __future__ import annotations

from typing import Sequence

import numpy as np

from yolo_data.config import Settings
from yolo_data.devices.backends import HostBackend
from yolo_data.errors import DataError, warn
from yolo_data.index import Index
from yolo_data.pixels.caches import open_caches
from yolo_data.pixels.decoder import HostDecoder
from yolo_data.pixels.disk_cache import DiskCache
from yolo_data.pixels.surveys import decode_each
from yolo_data.plan.settling import settled
from yolo_data.reading import Data, check_val_mode, open_split
from yolo_data.reading.discovery.splits import MissingSplitError
from yolo_data.support.arguments import checked_mode
from yolo_data.support.defaults import SPLIT_OF_MODE


def build_modes(data: Data, settings: Settings, modes: Sequence[str]) -> None:
    """Unless one mode was asked for, either split may be missing."""
    absences = []
    for mode in modes:
        try:
            index = open_split(data, SPLIT_OF_MODE[mode], settings)
            check_val_mode(index, data, mode)
            _build(index, settled(settings, index, data, mode == "train"), checked_mode(mode))
        except MissingSplitError as error:
            absences.append(error)
    if len(absences) == len(modes):
        raise absences[0]


def _build(index: Index, settings: Settings, mode: str) -> None:
    settings = settings.changed({f"dataset.{mode}.cache_data": "disk"})
    decoder = HostDecoder.for_mode(index, settings, mode == "train")
    store = open_caches(settings.dataset, mode == "train", decoder, HostBackend()).store
    if not isinstance(store, DiskCache):
        raise DataError("No cache was built. Set YOLO_DATA_CACHE to a folder that can be written.")

    if store.is_read_only:
        if store.count < len(index):
            raise DataError(
                f"{store.file} is not complete, and cannot be written. Set YOLO_DATA_CACHE to a "
                "folder that can."
            )
        return

    def is_missing(image_id: int) -> bool:
        image = np.empty(decoder.stored_bytes[image_id], np.uint8)
        return image_id < store.count and not store.load(image_id, image)

    planned = store.count
    for image_id, reason in decode_each(decoder, "Caching", is_missing, store.save):
        warn(f"{index.path(image_id)} cannot be decoded: {reason}.")
    if store.count < planned:
        raise DataError("The cache is not complete. Make room, and build it again to go on.")
