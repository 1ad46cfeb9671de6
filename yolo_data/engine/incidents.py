"""Telling the caller about boxes that were cut and images that could not be decoded."""

from __future__ import annotations

from typing import Protocol

from yolo_data.engine.builder import Delivery
from yolo_data.errors import DataError, warn

_TOLERATED_FILES = 10
_TOLERATED_SHARE = 0.01


class ImagePaths(Protocol):
    """An Index, or what a remote loader knows of one."""

    def __len__(self) -> int: ...

    def path(self, i: int) -> str: ...


class Incidents:
    """Counts batches as they are handed out, so a warning comes from the caller's own thread."""

    def __init__(self, index: ImagePaths, max_bbox: int) -> None:
        self.boxes_cut = 0
        self._index, self._max_bbox = index, max_bbox
        self._failed_images: set[int] = set()

    def report(self, delivery: Delivery) -> None:
        is_first_cut = delivery.boxes_cut and not self.boxes_cut
        self.boxes_cut += delivery.boxes_cut
        if is_first_cut:
            warn(
                f"A batch lost its {delivery.boxes_cut} smallest boxes, because a sample holds at "
                f"most {self._max_bbox}. Raise dataset.max_bbox_per_scale to keep them. "
                "This is said once. A loader's boxes_cut counts further losses."
            )
        if self._failed_images:  # A file that is back no longer counts.
            self._failed_images.difference_update(map(int, delivery.shown))
        for image_id, reason in sorted(delivery.failures.items()):
            problem = f"{self._index.path(image_id)} cannot be decoded: {reason}."
            is_new = image_id not in self._failed_images
            self._failed_images.add(image_id)
            count = len(self._failed_images)
            if count > max(_TOLERATED_FILES, _TOLERATED_SHARE * len(self._index)):
                raise DataError(
                    f"{problem} That makes {count} of {len(self._index)} images, too many to go "
                    "on without. Restore or remove them."
                )
            if is_new:
                warn(f"{problem} It is drawn blank, without its boxes.")
