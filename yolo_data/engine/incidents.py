"""Telling the caller about boxes that were cut and images that could not be decoded."""

from __future__ import annotations

from typing import Protocol

from yolo_data.engine.builder import Delivery
from yolo_data.errors import DataError, warn

_TOLERATED_FILES = 10
_TOLERATED_SHARE = 0.01


class ImagePaths(Protocol):
    """An Index, or what a remote loader knows of one."""

    def path(self, i: int) -> str: ...


class Incidents:
    """Counts batches as they are handed out, so a warning comes from the caller's own thread."""

    def __init__(self, index: ImagePaths, max_bbox: int, file_count: int) -> None:
        self.boxes_cut = 0
        self._index, self._max_bbox = index, max_bbox
        self._tolerated = max(_TOLERATED_FILES, _TOLERATED_SHARE * file_count)
        self._file_count = file_count
        self._failed_images: dict[int, str] = {}  # Their paths, which the tiles of an image share.

    def report(self, delivery: Delivery) -> None:
        is_first_cut = delivery.boxes_cut and not self.boxes_cut
        self.boxes_cut += delivery.boxes_cut
        if is_first_cut:
            warn(
                f"A batch lost its {delivery.boxes_cut} smallest boxes, because a sample holds at "
                f"most {self._max_bbox}. Raise dataset.max_bbox_per_scale to keep them. "
                "This warning is given once. A loader's boxes_cut counts further losses."
            )
        for image_id in delivery.shown if self._failed_images else ():
            self._failed_images.pop(int(image_id), None)  # A file that is back no longer counts.
        for image_id, reason in sorted(delivery.failures.items()):
            path, known = self._index.path(image_id), set(self._failed_images.values())
            problem, is_new = f"{path} cannot be decoded: {reason}.", path not in known
            self._failed_images[image_id] = path
            if (count := len(known) + is_new) > self._tolerated:
                raise DataError(
                    f"{problem} That makes {count} of {self._file_count} images, too many to go "
                    "on without. Restore or remove them."
                )
            if is_new:
                warn(f"{problem} It is drawn blank, without its boxes.")
