"""Turning the annotations of one image into its labels."""

from __future__ import annotations

import math
from typing import Any, Mapping, Sequence

import numpy as np

from yolo_data.imaging.headers import Header
from yolo_data.index.geometry import Skeleton
from yolo_data.index.notes import Kind
from yolo_data.reading.formats.coco.annotations import (
    CROWD,
    IGNORED,
    MISCOUNTED,
    PLAIN,
    ROTATED,
    UNKNOWN_MODE,
)
from yolo_data.reading.formats.coco.document import Document
from yolo_data.reading.labels.boxes import GeometryEntry, ImageLabels
from yolo_data.reading.labels.drawn import ObjectGeometry

_FAULTS = {MISCOUNTED: Kind.BBOX_COUNT, UNKNOWN_MODE: Kind.BBOX_MODE}


class _Detail:
    """Names an annotation in a note. Few are noted, so the text is not made before it is needed."""

    def __init__(self, ids: Sequence[Any], row: int, xywh: Sequence[float]) -> None:
        self._ids, self._row, self._xywh = ids, row, xywh

    def __str__(self) -> str:
        return f"annotation {self._ids[self._row]}, bbox {self._xywh}"


class AnnotationReader:
    def __init__(
        self,
        document: Document,
        table: np.ndarray,
        class_of_key: Mapping[str, int],
        skeleton: Skeleton,
        task: str,
    ) -> None:
        self._skeleton, self._task = skeleton, task
        self._document, self._table, self._class_of_key = document, table, class_of_key
        self._category_keys = list(document.annotations.category_codes)
        class_of_code = np.array([class_of_key.get(key, -1) for key in self._category_keys], float)
        classes = class_of_code[table[:, 1].astype(int)]
        # A row that needs a closer look gets NaNs, which are never clean.
        is_plain = (classes >= 0) & (table[:, 2] == PLAIN) & (table[:, 6:].max(axis=1) > 1)
        is_plain[list(document.annotations.difficult)] = False
        self._plain = np.where(is_plain[:, None], np.column_stack([classes, table[:, 4:]]), np.nan)

    def labels(self, entry: Mapping[str, Any], rows: np.ndarray, header: Header) -> ImageLabels:
        """`entry` is the image's, and `rows` are the places of its annotations in the table."""
        labels, (width, height) = ImageLabels(self._document.path), header[:2]
        labels.take_stated_size(
            (entry.get("width"), entry.get("height")), header, entry["file_name"]
        )
        boxes = [
            (class_id, (x + w / 2) / width, (y + h / 2) / height, w / width, h / height)
            for class_id, x, y, w, h in self._plain.take(rows, axis=0).tolist()
        ]
        if labels.notes or not labels.add_if_clean(boxes):
            for row, values in zip(rows.tolist(), self._table[rows].tolist()):
                self._add(labels, row, values, header)
        elif self._task:
            shapes: Any = list(map(self._document.annotations.shapes.__getitem__, rows.tolist()))
            if self._task != "pose" and set(map(type, shapes)) == {bytes} and all(shapes):
                labels.outlines = shapes
            else:
                labels.marked = dict(enumerate(map(self._marked, rows.tolist())))
        return labels

    def _marked(self, row: int) -> GeometryEntry:
        drawn = self._document.annotations.shapes[row]
        if isinstance(drawn, bytes):
            drawn = ObjectGeometry(drawn)
        elif drawn.keypoints:  # Each category has a list of its own.
            key = self._category_keys[int(self._table.item(row, 1))]
            if (names := self._document.categories[key].keypoints) != self._skeleton.names:
                drawn = drawn._replace(keypoints=()).with_keypoints(drawn.keypoints, names)
        return GeometryEntry(drawn, 0, f"annotation {self._document.annotations.ids[row]}")

    def _add(self, labels: ImageLabels, row: int, values: list[Any], header: Header) -> None:
        _, category, sort, shape, *xywh = values
        key, ids = self._category_keys[int(category)], self._document.annotations.ids
        detail = _Detail(ids, row, xywh)
        if key not in self._document.categories:
            labels.note(Kind.BAD_CLASS, 0, f"annotation {ids[row]}, category_id {key}")
        elif sort == CROWD or key not in self._class_of_key:
            if self._task == "segment" and Kind.CROWD_MASK in self._marked(row).drawn.faults:
                labels.note(Kind.CROWD_MASK, 0, detail)
        elif math.isnan(xywh[0]):
            labels.note(_FAULTS.get(sort, Kind.NOT_NUMBERS), 0, f"annotation {ids[row]}")
        elif sort == IGNORED:
            labels.note(Kind.IGNORED_REGION, 0, detail)
        else:
            outline = (shape, shape) if shape else ()  # The digest stands in for its points.
            is_kept = labels.add_pixels(self._class_of_key[key], xywh, header, detail, 0, outline)
            if is_kept and row in self._document.annotations.difficult:
                labels.call_last_difficult()
            if is_kept and self._task:
                labels.mark_last(*self._marked(row))
            elif is_kept and sort == ROTATED:
                labels.note_last(Kind.ROTATED, 0, detail)
