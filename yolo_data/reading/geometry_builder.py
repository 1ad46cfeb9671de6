"""Collecting the shapes of images one by one into a Geometry."""

from __future__ import annotations

import os
from array import array
from collections import Counter, defaultdict
from typing import Iterator, NamedTuple, Sequence

import numpy as np

from yolo_data.errors import DataError
from yolo_data.index import Index
from yolo_data.index.geometry import Geometry, Skeleton, points_in
from yolo_data.index.notes import Kind, Note, excerpt
from yolo_data.reading.labels.boxes import GeometryEntry, ImageLabels
from yolo_data.reading.labels.drawn import NO_GEOMETRY, POINT_BYTES
from yolo_data.support import limits

_OUTLINE_FAULTS = (Kind.SHORT_POLYGON, Kind.BAD_OUTLINE, Kind.LARGE_OUTLINE)
_LACKS = {"segment": Kind.NO_OUTLINE, "obb": Kind.NO_ORIENTATION, "pose": Kind.NO_KEYPOINTS}
_FAR_OUTSIDE = 2.0  # As a fraction of the image.
_LEAST_OVERLAP = 0.3  # The IoU of a box with the box around its outline.
_ROUNDED_PIXELS = 4  # A box as thin as this may miss its outline through rounding alone.
_UNMARKED = GeometryEntry(NO_GEOMETRY, 0, "")


class _Object(NamedTuple):
    row: int
    marked: GeometryEntry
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
        self._files: list[tuple[str, str]] = []  # For each image, its label file and itself.

    def add(self, image: str, labels: ImageLabels) -> None:
        self._files.append((labels.path, image))
        if self._task not in _LACKS and not (labels.outlines or labels.marked):
            self._point_counts.extend([0] * len(labels.boxes))
            return
        outlines = labels.outlines or self._examined(image, labels)
        self._point_counts.extend([len(outline) // POINT_BYTES for outline in outlines])
        if content := b"".join(outlines):
            points = labels.as_fractions(points_in(content))
            self._points += points.astype(np.float32).tobytes()

    def _examined(self, image: str, labels: ImageLabels) -> list[bytes]:
        """Return each object's outline, after taking its keypoints and noting its faults."""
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
        return outlines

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
        points = points_in(self._points)
        offsets = np.append(0, np.cumsum(self._point_counts, dtype=np.int64))
        # If no object has its shape, one note on the whole dataset will say so.
        is_any = len(self._posed if self._task == "pose" else points)
        lacks = [each.note(_LACKS[self._task]) for each in self._lacking if is_any]
        notes = [*self._notes, *lacks, *miscounted * (self._task == "pose")]
        return Geometry(self._task, points, offsets, keypoints, skeleton), notes

    def strays(self, index: Index) -> Iterator[Note]:
        """Find outlines in another unit or scale than their boxes. A file gets one note."""
        if not (geometry := index.geometry) or not len(geometry.points) or self._task == "pose":
            return
        rows = np.flatnonzero(geometry.has_outline)
        near, far = (
            extreme.reduceat(geometry.points, geometry.point_offsets[rows]).clip(0, 1)
            for extreme in (np.fmin, np.fmax)
        )
        centres, sides = index.box_rows[rows, 1:3], index.box_rows[rows, 3:]
        shared = np.minimum(far, centres + sides / 2) - np.maximum(near, centres - sides / 2)
        overlaps, areas = shared.clip(min=0).prod(axis=1), (far - near).prod(axis=1)
        images = index.images_of(rows)
        is_stray = overlaps < _LEAST_OVERLAP * (areas + sides.prod(axis=1) - overlaps)
        is_stray &= (sides * index.image_wh[images]).min(axis=1) > _ROUNDED_PIXELS
        by_file = defaultdict(list)
        for row, image in zip(rows[is_stray].tolist(), images[is_stray].tolist()):
            by_file[self._files[image][0]].append((row, self._files[image][1]))
        for path, found in by_file.items():
            row, image = found[0]
            detail = f"{len(found)} in this file, first in {os.path.basename(image)}"
            box = tuple(index.box_rows[row, 1:].tolist())
            yield Note(Kind.STRAY_OUTLINE, path, 0, excerpt(detail), image, box)

    def _fill(self, keypoints: np.ndarray, skeleton: Skeleton) -> Iterator[Note]:
        for own, values in self._posed:
            placed = skeleton.placed(values, own.marked.drawn.keypoint_names)
            if placed is None:
                yield own.note(Kind.BAD_KEYPOINTS, f"{len(values)}, not {len(skeleton.names)}, in ")
                continue
            keypoints[own.row] = placed
            if (values[values[:, 2] > 0, :2] > _FAR_OUTSIDE).any():
                yield own.note(Kind.STRAY_KEYPOINTS)
        keypoints[~(np.isfinite(keypoints).all(axis=-1) & (keypoints[..., 2] > 0))] = 0
