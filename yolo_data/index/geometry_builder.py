"""Collecting the shapes of images one by one into a Geometry."""

from __future__ import annotations

from array import array
from collections import Counter
from typing import Iterator, NamedTuple, Sequence

import numpy as np

from yolo_data.errors import DataError
from yolo_data.index.boxes import ImageLabels, Marked
from yolo_data.index.geometry.drawn import NOTHING, POINT_BYTES
from yolo_data.index.geometry.record import Geometry, Skeleton
from yolo_data.index.notes import Kind, Note, excerpt
from yolo_data.support import limits

_OUTLINE_FAULTS = (Kind.SHORT_POLYGON, Kind.BAD_OUTLINE, Kind.LARGE_OUTLINE)
_LACKS = {"segment": Kind.NO_OUTLINE, "obb": Kind.NO_ORIENTATION, "pose": Kind.NO_KEYPOINTS}
_UNMARKED = Marked(NOTHING, 0, "")


class _Object(NamedTuple):
    row: int
    marked: Marked
    path: str
    image: str
    box: Sequence[float]

    def note(self, kind: Kind, preface: str = "") -> Note:
        detail = excerpt(f"{preface}{self.marked.detail}")
        return Note(kind, self.path, self.marked.line, detail, self.image, tuple(self.box[1:]))


class GeometryBuilder:
    def __init__(self, task: str) -> None:
        self._task = task
        self._points, self._point_counts = bytearray(), array("q")
        self._posed: list[tuple[_Object, np.ndarray]] = []
        self._lacking: list[_Object] = []
        self._notes: list[Note] = []

    def add(self, image: str, labels: ImageLabels) -> None:
        outlines, is_pose = [], self._task == "pose"
        for place, box in enumerate(labels.boxes):
            marked = labels.marked.get(place, _UNMARKED)
            outline, keypoints, _, faults, is_oriented = marked.drawn
            outlines.append(outline)
            is_lacking = not (
                keypoints if is_pose else outline or (is_oriented and self._task == "obb")
            )
            if not (keypoints or faults or is_lacking):
                continue
            own = _Object(len(self._point_counts) + place, marked, labels.path, image, box)
            faults = tuple(kind for kind in faults if (kind in _OUTLINE_FAULTS) != is_pose)
            self._notes += map(own.note, dict.fromkeys(faults))
            if is_lacking and self._task in _LACKS and not (is_pose and faults):
                self._lacking.append(own)
            if keypoints:
                values = np.array(keypoints, np.float32).reshape(-1, 3)
                values[:, :2] = labels.as_fractions(values[:, :2])
                self._posed.append((own, values))
        self._point_counts.extend(len(outline) // POINT_BYTES for outline in outlines)
        if content := b"".join(outlines):
            points = labels.as_fractions(np.frombuffer(content, np.float32).reshape(-1, 2))
            self._points += points.astype(np.float32).tobytes()

    def geometry(self, stated: Skeleton | None) -> tuple[Geometry, list[Note]]:
        """Where no skeleton is stated, the commonest number of keypoints is the right one."""
        counts = Counter(len(values) for _, values in self._posed).most_common(1)
        skeleton = stated or Skeleton()
        if counts and not skeleton.names:
            skeleton = Skeleton.numbered(counts[0][0], skeleton.flip_idx)
        if len(skeleton.names) > limits.KEYPOINTS:
            if self._posed and self._task == "pose":
                raise DataError(
                    f"{self._posed[0][0].path} has {len(skeleton.names)} keypoints for an object, "
                    f"and the limit is {limits.KEYPOINTS}."
                )
            skeleton, self._posed = Skeleton(), []
        elif not self._posed and self._task != "pose":
            skeleton = Skeleton()
        keypoints = np.zeros((len(self._point_counts), len(skeleton.names), 3), np.float32)
        miscounted = list(self._fill(keypoints, skeleton))
        points = np.frombuffer(self._points, np.float32).reshape(-1, 2)
        offsets = np.append(0, np.cumsum(self._point_counts, dtype=np.int64))
        # If no object has its shape, one note on the whole dataset will say so.
        is_any = len(self._posed if self._task == "pose" else points)
        lacks = [each.note(_LACKS[self._task]) for each in self._lacking if is_any]
        notes = [*self._notes, *lacks, *miscounted * (self._task == "pose")]
        return Geometry(self._task, points, offsets, keypoints, skeleton), notes

    def _fill(self, keypoints: np.ndarray, skeleton: Skeleton) -> Iterator[Note]:
        place_of = {name: place for place, name in enumerate(skeleton.names)}
        for own, values in self._posed:
            names = own.marked.drawn.keypoint_names
            if names and place_of.keys() >= set(names):
                keypoints[own.row, [place_of[name] for name in names]] = values
            elif len(values) == len(skeleton.names):
                keypoints[own.row] = values
            else:
                yield own.note(Kind.BAD_KEYPOINTS, f"{len(values)}, not {len(skeleton.names)}, in ")
        keypoints[~(np.isfinite(keypoints).all(axis=-1) & (keypoints[..., 2] > 0))] = 0
