"""Telling the caller about boxes that were cut and images that could not be decoded."""

from __future__ import annotations

from typing import Protocol

from yolo_data.engine.builder import Delivery
from yolo_data.errors import DataError, warn
from yolo_data.pixels.decoder import HostDecoder
from yolo_data.pixels.surveys import LARGE_SHARE, TOLERATED_FILES, widespread_failures

_TOLERATED_SHARE = 0.01  # Of a large dataset's files.


class ImagePaths(Protocol):
    """An Index, or what a remote loader knows of one."""

    def path(self, i: int) -> str: ...


class ProblemReporter:
    """Counts batches as they are handed out, so a warning comes from the caller's own thread."""

    def __init__(
        self, index: ImagePaths, max_bbox: int, file_count: int, decoder: HostDecoder | None = None
    ) -> None:
        """With a `decoder`, it tries other files after a first failure."""
        self.boxes_cut = 0
        self._index, self._max_bbox = index, max_bbox
        self._tolerated = max(TOLERATED_FILES, _TOLERATED_SHARE * file_count)
        self._file_count, self._decoder = file_count, decoder
        self._image_count = len(decoder.index) if decoder else file_count  # Each tile counts.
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
        if delivery.failures:
            self._count_failures(delivery.failures)

    def _count_failures(self, failures: dict[int, str]) -> None:
        known_paths = set(self._failed_images.values())
        if self._decoder and not known_paths and (found := widespread_failures(self._decoder)):
            found.update(failures)
            raise self._too_many(found, len(set(map(self._index.path, found))))
        self._failed_images.update({image_id: self._index.path(image_id) for image_id in failures})
        file_count = len(set(self._failed_images.values()))
        is_large_share = len(self._failed_images) > LARGE_SHARE * self._image_count
        if is_large_share or file_count > self._tolerated:
            raise self._too_many(failures, file_count)
        for image_id, reason in sorted(failures.items()):
            path = self._failed_images[image_id]
            if path not in known_paths:
                known_paths.add(path)
                warn(f"{path} cannot be decoded: {reason}. It is drawn blank, without its boxes.")

    def _too_many(self, failures: dict[int, str], file_count: int) -> DataError:
        image_id = min(failures)
        return DataError(
            f"{self._index.path(image_id)} cannot be decoded: {failures[image_id]}. At least "
            f"{file_count} of {self._file_count} images have failed, too many to go on without. "
            "Restore or remove them, and open the dataset again. yolo-data check --deep lists "
            "those that are damaged."
        )
