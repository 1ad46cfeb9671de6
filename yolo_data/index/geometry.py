"""The outlines and keypoints of an index's objects, which plain detection does not need."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from typing import Iterable, NamedTuple, Sequence

import numpy as np

from yolo_data.errors import DataError
from yolo_data.index.mirror_names import flip_idx_of
from yolo_data.index.ragged import joined_offsets, take_ragged
from yolo_data.support.fingerprint import fingerprint_of
from yolo_data.support.wording import listed

ARRAYS = ("points", "point_offsets", "keypoints")

# How far an edge of a box may lie from its outline: the larger of these two.
_SLACK_PIXELS = 2.0
_SLACK_SHARE = 0.1  # Of the box's side.
_QUADRILATERAL_ROWS = 5  # Four points, and the row that ends them.


class Skeleton(NamedTuple):
    """The keypoints that every object of a dataset has."""

    names: tuple[str, ...] = ()  # They are numbers where a format has no names.
    flip_idx: tuple[int, ...] = ()  # Each one's mirror image, if that is known. Not validated.

    @classmethod
    def numbered(cls, count: int, flip_idx: tuple[int, ...] = ()) -> Skeleton:
        return cls(tuple(map(str, range(count))), flip_idx)

    @classmethod
    def of_lists(cls, lists: Iterable[Sequence[str]]) -> Skeleton:
        """Join the keypoint names of several classes, and pair each with its mirror image."""
        distinct = [names for names in dict.fromkeys(map(tuple, lists)) if names]
        # A single list stays as it is, even if it repeats a name.
        names = distinct[0] if len(distinct) == 1 else tuple(dict.fromkeys(chain(*distinct)))
        return cls(names, flip_idx_of(names))

    def arrange(self, keypoints: np.ndarray, names: Sequence[str]) -> np.ndarray | None:
        """Put (n, 3) keypoints in the skeleton's order, by their names if they have any.

        Return None if their number fits neither their names nor the skeleton.
        """
        if len(names) == len(keypoints) and set(names) <= set(self.names) and names != self.names:
            ordered = np.zeros((len(self.names), 3), keypoints.dtype)
            ordered[list(map(self.names.index, names))] = keypoints
            return ordered if len(names) else None
        return keypoints if len(keypoints) == len(self.names) else None

    @property
    def has_names(self) -> bool:
        return not all(map(str.isdecimal, self.names))


@dataclass(frozen=True, eq=False)
class Geometry:
    """The outline and keypoints of each of an index's M boxes, as fractions of the image.

    An outline is any number of polygons, and covers their union. A polygon is one ring, filled by
    the even-odd rule. It reaches a hole by a bridge, which is an edge that it walks both ways.
    """

    task: str  # The task for which the shapes were read.
    points: np.ndarray  # (P, 2) float32. A row of NaNs ends each polygon.
    point_offsets: np.ndarray  # (M + 1,) int64 into points
    keypoints: np.ndarray  # (M, K, 3) float32: x, y and COCO's visibility, or zeros
    skeleton: Skeleton

    @classmethod
    def empty(cls, box_count: int) -> Geometry:
        points, keypoints = np.empty((0, 2), np.float32), np.empty((box_count, 0, 3), np.float32)
        return cls("", points, np.zeros(box_count + 1, np.int64), keypoints, Skeleton())

    @classmethod
    def joined(cls, parts: Sequence[Geometry]) -> Geometry:
        task = next((part.task for part in parts if part.task), "")
        skeleton = _shared_skeleton([part.skeleton for part in parts], is_needed=task == "pose")
        keypoints = []
        for part in parts:
            shape = (len(part.keypoints), len(skeleton.names), 3)
            fits = part.keypoints.shape == shape
            keypoints.append(part.keypoints if fits else np.zeros(shape, np.float32))
        points = np.concatenate([part.points for part in parts])
        offsets = joined_offsets([part.point_offsets for part in parts])
        return cls(task, points, offsets, np.concatenate(keypoints), skeleton)

    @property
    def has_outline(self) -> np.ndarray:
        """(M,) booleans."""
        return np.diff(self.point_offsets) > 0

    @property
    def has_keypoints(self) -> np.ndarray:
        """(M,) booleans."""
        return np.asarray(self.keypoints[..., 2].any(axis=1))

    @cached_property
    def fingerprint(self) -> str:
        return fingerprint_of(self.points, self.point_offsets, self.keypoints)

    def taken(self, rows: np.ndarray) -> Geometry:
        points, offsets = take_ragged(self.points, self.point_offsets, rows)
        return replace(self, points=points, point_offsets=offsets, keypoints=self.keypoints[rows])

    def points_of(self, row: int) -> np.ndarray:
        return self.points[self.point_offsets[row] : self.point_offsets[row + 1]]

    def polygons(self, row: int) -> list[np.ndarray]:
        """Return the (n, 2) float64 polygons of one object."""
        return polygons_in(self.points_of(row))

    def outline_corners(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the top left and bottom right corners of the n outlines: (n, 2), in the image."""
        starts = self.point_offsets[:-1][self.has_outline]
        near, far = np.fmin.reduceat(self.points, starts), np.fmax.reduceat(self.points, starts)
        return near.clip(0, 1), far.clip(0, 1)

    def upright_rectangles(self) -> np.ndarray:
        """Return the rows whose outline is one rectangle with its sides along the axes."""
        rows = np.flatnonzero(np.diff(self.point_offsets) == _QUADRILATERAL_ROWS)
        corners = self.points[self.point_offsets[rows, None] + np.arange(4)]
        is_along_an_axis = (corners == np.roll(corners, 1, axis=1)).any(axis=2)
        return rows[is_along_an_axis.all(axis=1)]


def points_in(outlines: bytes | bytearray) -> np.ndarray:
    """View the bytes of ObjectGeometry's outlines as rows of Geometry's `points`."""
    return np.frombuffer(outlines, np.float32).reshape(-1, 2)


def polygons_in(points: np.ndarray) -> list[np.ndarray]:
    """Split (P, 2) points into float64 polygons, at the rows of NaNs."""
    ends = np.flatnonzero(np.isnan(points[:, 0])).tolist()
    return [points[start + 1 : stop].astype(float) for start, stop in zip([-1, *ends], ends)]


def _shared_skeleton(skeletons: Sequence[Skeleton], is_needed: bool) -> Skeleton:
    """Return the skeleton that some datasets agree on. One that lacks names or flips adapts."""
    skeletons = [skeleton for skeleton in dict.fromkeys(skeletons) if skeleton.names]
    names = {skeleton.names for skeleton in skeletons if skeleton.has_names}
    flips = {skeleton.flip_idx for skeleton in skeletons if skeleton.flip_idx}
    counts = {len(skeleton.names) for skeleton in skeletons}
    if len(counts) == 1 and len(names) <= 1 and len(flips) <= 1:
        return Skeleton(next(iter(names), skeletons[0].names), next(iter(flips), ()))
    if skeletons and is_needed:
        found = (f"{len(skeleton.names)} ({listed(skeleton.names)})" for skeleton in skeletons)
        raise DataError(
            "The datasets of a mix need the same keypoints, in the same order and with the same "
            f"flip_idx. These have {' and '.join(found)}."
        )
    return Skeleton()


def boxes_fit_outlines(geometry: Geometry, boxes: np.ndarray, image_wh: np.ndarray) -> np.ndarray:
    """Say of (M, 4) cx, cy, w, h, in images of (M, 2) sizes, which just enclose an outline."""
    do_fit = geometry.has_outline
    rows = np.flatnonzero(do_fit)
    if not len(rows):
        return do_fit
    near, far = geometry.outline_corners()
    centres, sides = boxes[rows, :2], boxes[rows, 2:]
    gaps = np.maximum(np.abs(near - (centres - sides / 2)), np.abs(far - (centres + sides / 2)))
    slack = np.maximum(_SLACK_PIXELS / image_wh[rows], _SLACK_SHARE * sides)
    do_fit[rows] = (gaps <= slack).all(axis=1)
    return do_fit
