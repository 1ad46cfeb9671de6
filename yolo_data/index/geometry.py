"""What an index holds of each object beyond its box."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from typing import Iterable, NamedTuple, Sequence

import numpy as np

from yolo_data.errors import DataError
from yolo_data.index.mirror_names import flip_idx_of
from yolo_data.index.ragged import joined_offsets, taken_runs
from yolo_data.support.fingerprint import fingerprint_of
from yolo_data.support.wording import listed

ARRAYS = ("points", "point_offsets", "keypoints")


class Skeleton(NamedTuple):
    names: tuple[str, ...] = ()  # Of the keypoints. They are numbers where a format has none.
    flip_idx: tuple[int, ...] = ()  # Each one's mirror image, if that is known. It is unchecked.

    @classmethod
    def numbered(cls, count: int, flip_idx: tuple[int, ...] = ()) -> Skeleton:
        return cls(tuple(map(str, range(count))), flip_idx)

    @classmethod
    def of_lists(cls, lists: Iterable[Sequence[str]]) -> Skeleton:
        """Join the names of several classes, and pair those that differ only in their side."""
        first, *others = [own for own in dict.fromkeys(map(tuple, lists)) if own] or [()]
        names = tuple(dict.fromkeys(chain(first, *others))) if others else first
        return cls(names, flip_idx_of(names))

    def placed(self, keypoints: np.ndarray, names: Sequence[str]) -> np.ndarray | None:
        """Put (n, 3) keypoints in order, by their names if they have any. None is a miscount."""
        if len(names) == len(keypoints) and set(names) <= set(self.names) and names != self.names:
            placed = np.zeros((len(self.names), 3), keypoints.dtype)
            placed[list(map(self.names.index, names))] = keypoints
            return placed if len(names) else None
        return keypoints if len(keypoints) == len(self.names) else None

    @property
    def has_names(self) -> bool:
        return not all(map(str.isdecimal, self.names))


@dataclass(frozen=True, eq=False)
class Geometry:
    """It has an entry for each of an index's M boxes. Coordinates are fractions of the image.

    An outline is any number of polygons, and covers their union. A polygon is one ring, filled by
    the even-odd rule. It reaches a hole by a bridge, which is an edge that it walks both ways.
    """

    task: str  # What it was read for.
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
        row = (len(skeleton.names), 3)
        keypoints = [
            own if own.shape[1:] == row else np.zeros((len(own), *row), np.float32)
            for own in (part.keypoints for part in parts)
        ]
        points = np.concatenate([part.points for part in parts])
        offsets = joined_offsets([part.point_offsets for part in parts])
        return cls(task, points, offsets, np.concatenate(keypoints), skeleton)

    @property
    def has_outline(self) -> np.ndarray:
        """(M,) booleans."""
        return np.asarray(np.diff(self.point_offsets) > 0)

    @property
    def has_keypoints(self) -> np.ndarray:
        """(M,) booleans."""
        return np.asarray(self.keypoints[..., 2].any(axis=1))

    @cached_property
    def fingerprint(self) -> str:
        return fingerprint_of(self.points, self.point_offsets, self.keypoints)

    def taken(self, rows: np.ndarray) -> Geometry:
        points, offsets = taken_runs(self.points, self.point_offsets, rows)
        return replace(self, points=points, point_offsets=offsets, keypoints=self.keypoints[rows])

    def points_of(self, row: int) -> np.ndarray:
        return self.points[self.point_offsets[row] : self.point_offsets[row + 1]]

    def polygons(self, row: int) -> list[np.ndarray]:
        """Return the (n, 2) float64 polygons of one object."""
        return polygons_in(self.points_of(row))


def points_in(outlines: bytes | bytearray) -> np.ndarray:
    """View the bytes of ObjectGeometry's outlines as rows of Geometry's `points`."""
    return np.frombuffer(outlines, np.float32).reshape(-1, 2)


def polygons_in(points: np.ndarray) -> list[np.ndarray]:
    ends = np.flatnonzero(np.isnan(points[:, 0])).tolist()
    return [points[start + 1 : stop].astype(float) for start, stop in zip([-1, *ends], ends)]


def _shared_skeleton(skeletons: Sequence[Skeleton], is_needed: bool) -> Skeleton:
    own = [each for each in skeletons if each.names]
    names = {each.names for each in own if each.has_names}
    flips = {each.flip_idx for each in own if each.flip_idx}
    if max(len(names), len(flips), len({len(each.names) for each in own})) == 1:
        return Skeleton(next(iter(names), own[0].names), next(iter(flips), ()))
    if own and is_needed:
        found = (f"{len(each.names)} ({listed(each.names)})" for each in dict.fromkeys(own))
        raise DataError(
            "The datasets of a mix need the same keypoints, in the same order and with the same "
            f"flip_idx. These have {' and '.join(found)}."
        )
    return Skeleton()


# How far an edge of a box may lie from its outline: the larger of these two.
_SLACK_PIXELS = 2.0
_SLACK_SHARE = 0.1  # Of the box's side.
_QUADRILATERAL_ROWS = 5  # Four points, and the row that ends them.


def boxes_around_outlines(
    geometry: Geometry, boxes: np.ndarray, image_wh: np.ndarray
) -> np.ndarray:
    """Say of (M, 4) cx, cy, w, h, in images of (M, 2) sizes, which were drawn around their outline.

    A box that includes hidden parts, or whose outline is in another unit, says more than that
    outline does. An outline that is an upright rectangle says no more than its box.
    """
    is_followed = boxes_fit_outlines(geometry, boxes, image_wh)
    is_followed[_upright_rectangles(geometry)] = False
    return is_followed


def boxes_fit_outlines(geometry: Geometry, boxes: np.ndarray, image_wh: np.ndarray) -> np.ndarray:
    """Say which boxes have an outline that reaches their four edges, and goes no further."""
    do_fit = geometry.has_outline
    rows = np.flatnonzero(do_fit)
    if not len(rows):
        return do_fit
    starts, centres, sides = geometry.point_offsets[rows], boxes[rows, :2], boxes[rows, 2:]
    near = np.fmin.reduceat(geometry.points, starts).clip(0, 1)
    far = np.fmax.reduceat(geometry.points, starts).clip(0, 1)
    gaps = np.maximum(np.abs(near - (centres - sides / 2)), np.abs(far - (centres + sides / 2)))
    slack = np.maximum(_SLACK_PIXELS / image_wh[rows], _SLACK_SHARE * sides)
    do_fit[rows] = (gaps <= slack).all(axis=1)
    return do_fit


def _upright_rectangles(geometry: Geometry) -> np.ndarray:
    rows = np.flatnonzero(np.diff(geometry.point_offsets) == _QUADRILATERAL_ROWS)
    corners = geometry.points[geometry.point_offsets[rows, None] + np.arange(4)]
    is_along_an_axis = (corners == np.roll(corners, 1, axis=1)).any(axis=2)
    return np.asarray(rows[is_along_an_axis.all(axis=1)])
