"""The pixel cache of a Dataset, which all the workers of a DataLoader fill and read."""

from __future__ import annotations

import warnings
from typing import Any

from yolo_data.config import DatasetSettings
from yolo_data.devices.backends import HostBackend
from yolo_data.errors import DataError, DataWarning, warn
from yolo_data.pixels import HostDecoder, MemoryCache
from yolo_data.pixels.caches import Caches, open_caches
from yolo_data.pixels.sharing import sharing_scope


class WorkerCache:
    """Open it before the workers start, so that it outlives those of each epoch.

    A forked worker inherits the open cache. One that gets a pickled copy joins it at its first use.
    """

    def __init__(self, dataset: DatasetSettings, is_training: bool, decoder: HostDecoder) -> None:
        self._dataset, self._is_training, self._decoder = dataset, is_training, decoder
        self._scope = sharing_scope(decoder.index)
        self._caches: Caches | None = self._opened()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_caches": None}

    @property
    def caches(self) -> Caches:
        if self._caches is None:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", DataWarning)  # The original has given them.
                self._caches = self._opened()
        return self._caches

    def _opened(self) -> Caches:
        nothing = MemoryCache(self._decoder.stored_bytes, 0, HostBackend())
        try:
            caches = open_caches(
                self._dataset, self._is_training, self._decoder, HostBackend(), scope=self._scope
            )
        except DataError as error:
            warn(f"Dataset caches no images. {error}")
            return Caches(nothing)
        if caches.resident.is_shared or not caches.resident.count:
            return caches
        # Each worker would fill a copy of its own, which no budget has counted.
        reason = "workers cannot share memory on this system"
        if caches.choice:
            return Caches(nothing, choice=f"The decoded images are not cached, since {reason}.")
        warn(f"Dataset keeps no images in RAM, since {reason}. Set cache_data to disk.")
        return Caches(nothing)
