"""Telling the caller about boxes that were cut and images that could not be decoded."""

from __future__ import annotations

from typing import Callable

from yolo_data.engine.builder import Delivery
from yolo_data.errors import DataError, warn
from yolo_data.pixels.decoder import HostDecoder
from yolo_data.pixels.surveys import LARGE_SHARE, TOLERATED_FILES, widespread_failures

_TOLERATED_SHARE = 0.01  # Of a large dataset's files.


class ProblemReporter:
    """Sees each batch as it is handed out, so that warnings come from the caller's thread."""

    def __init__(
        self,
        path_of: Callable[[int], str],
        max_bbox: int,
        file_count: int,
        decoder: HostDecoder | None = None,
    ) -> None:
        """With a `decoder`, a first failure makes the reporter try a sample of the other files."""
        self.boxes_cut = 0
        self._path_of, self._max_bbox = path_of, max_bbox
        self._tolerated = max(TOLERATED_FILES, _TOLERATED_SHARE * file_count)
        self._file_count, self._decoder = file_count, decoder
        self._image_count = len(decoder.index) if decoder else file_count  # Each tile counts.
        self._failed_paths: dict[int, str] = {}  # By image id. The tiles of an image share a path.

    @classmethod
    def for_decoder(cls, decoder: HostDecoder, max_bbox: int) -> ProblemReporter:
        return cls(decoder.index.path, max_bbox, len(decoder.index.whole), decoder)

    def report(self, delivery: Delivery) -> None:
        """Warn of a batch's new problems, or raise DataError if too many images have failed."""
        is_first_cut = delivery.boxes_cut and not self.boxes_cut
        self.boxes_cut += delivery.boxes_cut
        if is_first_cut:
            warn(
                f"A batch lost its {delivery.boxes_cut} smallest boxes, because a sample holds at "
                f"most {self._max_bbox}. Raise dataset.max_bbox_per_scale to keep them. "
                "This warning is given once. A loader's boxes_cut counts further losses."
            )
        if self._failed_paths:
            for image_id in delivery.shown:  # A file that decodes again no longer counts.
                self._failed_paths.pop(int(image_id), None)
        if delivery.failures:
            self._count_failures(delivery.failures)

    def _count_failures(self, failures: dict[int, str]) -> None:
        known_paths = set(self._failed_paths.values())
        if self._decoder and not known_paths and (found := widespread_failures(self._decoder)):
            found.update(failures)
            raise self._too_many(found, len(set(map(self._path_of, found))))
        self._failed_paths.update({image_id: self._path_of(image_id) for image_id in failures})
        failed_files = len(set(self._failed_paths.values()))
        is_large_share = len(self._failed_paths) > LARGE_SHARE * self._image_count
        if is_large_share or failed_files > self._tolerated:
            raise self._too_many(failures, failed_files)
        for image_id, reason in sorted(failures.items()):
            path = self._failed_paths[image_id]
            if path not in known_paths:
                known_paths.add(path)
                warn(f"{path} cannot be decoded: {reason}. It is drawn blank, without its boxes.")

    def _too_many(self, failures: dict[int, str], failed_files: int) -> DataError:
        image_id = min(failures)
        return DataError(
            f"{self._path_of(image_id)} cannot be decoded: {failures[image_id]}. At least "
            f"{failed_files} of {self._file_count} images have failed, too many to go on without. "
            "Restore or remove them, and open the dataset again. yolo-data check --deep lists "
            "those that are damaged."
        )
