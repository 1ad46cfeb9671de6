"""The Index: the one form that every dataset format is read into."""

from __future__ import annotations

import hashlib
import os
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from yolo_data.index.notes import Note
from yolo_data.index.reader import CocoIds


@dataclass(frozen=True, eq=False, repr=False)
class Index:
    """A dataset's images, sorted by path, with their sizes and boxes.

    `len()`, `names`, `boxes(i)` and `path(i)` are public. The arrays are private, and flat, so
    that a million images make a handful of Python objects.
    """

    path_bytes: np.ndarray  # (bytes,) uint8, every absolute path in turn
    path_offsets: np.ndarray  # (N + 1,) int64 into path_bytes
    image_wh: np.ndarray  # (N, 2) int64, of the upright image
    orientations: np.ndarray  # (N,) uint8, the EXIF orientation still to apply after decoding
    box_rows: np.ndarray  # (M, 5) float32: class from 0, then cx, cy, w, h as fractions
    box_offsets: np.ndarray  # (N + 1,) int64 into box_rows
    names: tuple[str, ...]
    notes: tuple[Note, ...]
    polygon_count: int  # Rows that were read as their enclosing box.
    origin: str  # What was read, for messages.
    label_places: tuple[str, ...]  # Where labels were looked for.
    has_names: bool  # False if `names` are only numbers, for want of any others.
    coco_ids: CocoIds | None

    def __len__(self) -> int:
        return len(self.image_wh)

    def __repr__(self) -> str:
        return f"<Index of {len(self)} images and {len(self.box_rows)} boxes: {self.origin}>"

    def boxes(self, i: int) -> np.ndarray:
        """Return image `i`'s (n, 5) rows of class (from 0), cx, cy, w, h, as fractions."""
        return self.box_rows[self._run(self.box_offsets, i)].copy()

    def path(self, i: int) -> str:
        """Return image `i`'s absolute path."""
        return os.fsdecode(self.path_bytes[self._run(self.path_offsets, i)].tobytes())

    @cached_property
    def fingerprint(self) -> str:
        """A digest of the sizes and boxes, but not the paths, so that a dataset may be moved."""
        digest = hashlib.sha256()
        for array in (self.image_wh, self.box_offsets, self.box_rows):
            digest.update(array.tobytes())
        return digest.hexdigest()[:16]

    def _run(self, offsets: np.ndarray, i: int) -> slice:
        if not -len(self) <= i < len(self):
            raise IndexError(f"Image {i} is outside an index of {len(self)} images.")
        place = range(len(self))[i]
        return slice(offsets[place], offsets[place + 1])
