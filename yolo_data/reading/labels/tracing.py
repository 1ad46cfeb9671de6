"""Turning masks and curves into polygons, and rings into one polygon."""

from __future__ import annotations

import math
from typing import Sequence

import numpy as np

from yolo_data.index.notes import Kind
from yolo_data.reading.labels.drawn import ObjectGeometry, outlined
from yolo_data.reading.labels.run_outlines import Runs, corners_of, parts_of
from yolo_data.support import limits

TOO_LARGE = ObjectGeometry(faults=(Kind.LARGE_OUTLINE,))
_ELLIPSE_POINTS = 128  # At a radius of 500 px, the polygon strays by 0.15 px.


def from_runs(
    lengths: Sequence[int] | np.ndarray,
    line: int,
    are_columns: bool,
    corner: Sequence[float] = (0, 0),
) -> ObjectGeometry:
    """Trace runs that go along rows or columns of `line` pixels. Every second one is drawn."""
    if len(lengths) > limits.MASK_RUNS:
        return TOO_LARGE
    runs = np.array(lengths, np.int64)
    runs = runs[: len(runs) // 2 * 2]
    if line < 1 or runs.min(initial=0) < 0 or runs.max(initial=0) > limits.IMAGE_PIXELS:
        return ObjectGeometry(faults=(Kind.BAD_OUTLINE,))
    if not runs[1::2].any():
        return ObjectGeometry()
    if int(runs[0]) % line + int(runs[1:].sum()) + line > limits.MASK_PIXELS:
        return TOO_LARGE
    return _outline(Runs.of_lengths(runs, line), are_columns, corner)


def from_mask(mask: np.ndarray, corner: Sequence[float] = (0, 0)) -> ObjectGeometry:
    runs = Runs.along_rows(mask)
    return TOO_LARGE if 2 * len(runs.starts) > limits.MASK_RUNS else _outline(runs, False, corner)


def _outline(runs: Runs, are_columns: bool, corner: Sequence[float]) -> ObjectGeometry:
    """Count the points before each step that takes long for a speckled mask."""
    corners = corners_of(runs)
    if len(corners.signs) > limits.OUTLINE_POINTS:
        return TOO_LARGE
    parts = parts_of(runs, corners, are_columns)
    # A part has a mark at its end, and the bridge to a hole adds two points.
    if len(corners.signs) + sum(2 * len(rings) - 1 for rings in parts) > limits.OUTLINE_POINTS:
        return TOO_LARGE
    return outlined((bridged(rings) + corner).ravel().tolist() for rings in parts)


def traced(mask: np.ndarray) -> list[np.ndarray]:
    """Return polygons that follow the very edges of an (H, W) mask's pixels, with their holes."""
    runs = Runs.along_rows(mask)
    return list(map(bridged, parts_of(runs, corners_of(runs), are_columns=False)))


def bridged(rings: Sequence[np.ndarray]) -> np.ndarray:
    """Join (n, 2) rings into one polygon, by a path that visits each and then retraces its steps.

    The path winds through them band by band, since the cost of filling grows with its length.
    """
    first, *others = rings
    if not others:
        return first
    x, y = np.array([ring[0] for ring in others], float).T
    bands = np.floor((y - y.min()) / (np.ptp(y) or 1) * math.sqrt(len(others) / 2))
    tour = [others[place] for place in np.lexsort((np.where(bands % 2, -x, x), bands))]
    pieces, stop, stops = [], tour[0][0], []
    for ring in (first, *tour):
        entry = _nearest(ring, stop)
        stop = ring[entry]
        pieces += [ring[entry:], ring[: entry + 1]]
        stops.append(ring[entry : entry + 1])
    return np.concatenate([*pieces, *stops[-2:0:-1]])


def ellipse(cx: float, cy: float, rx: float, ry: float, degrees: float = 0) -> ObjectGeometry:
    along = np.linspace(0, 2 * np.pi, _ELLIPSE_POINTS, endpoint=False)
    turn = complex(math.cos(math.radians(degrees)), math.sin(math.radians(degrees)))
    points = complex(cx, cy) + (rx * np.cos(along) + 1j * ry * np.sin(along)) * turn
    return outlined([points.view(np.float64).tolist()])


def _nearest(points: np.ndarray, target: np.ndarray) -> int:
    return int(np.square(points - target).sum(axis=1).argmin())
