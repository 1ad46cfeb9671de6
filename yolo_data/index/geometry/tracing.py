"""Turning masks and curves into polygons, and rings into one polygon."""

from __future__ import annotations

import math
from typing import Sequence

import cv2
import numpy as np

from yolo_data.index.geometry.drawn import Drawn, outlined
from yolo_data.index.notes import Kind
from yolo_data.support import limits

_ELLIPSE_POINTS = 128  # At a radius of 500 px, the polygon strays by 0.15 px.


def from_runs(
    lengths: Sequence[int], line: int, are_columns: bool, corner: Sequence[float] = (0, 0)
) -> Drawn:
    """Trace runs that go along rows or columns of `line` pixels. Every second one is drawn."""
    runs = np.array(lengths, np.int64)
    runs = runs[: len(runs) // 2 * 2]
    if line < 1 or runs.min(initial=0) < 0 or runs.max(initial=0) > limits.IMAGE_PIXELS:
        return Drawn(faults=(Kind.BAD_OUTLINE,))
    if not runs[1::2].any():
        return Drawn()
    skipped, runs[0] = divmod(runs[0], line)
    if runs.sum() + line > limits.MASK_PIXELS:
        return Drawn(faults=(Kind.LARGE_OUTLINE,))
    runs = np.append(runs, -runs.sum() % line)
    lines = (np.arange(len(runs)) % 2).astype(np.uint8).repeat(runs).reshape(-1, line)
    if are_columns:
        return from_mask(lines.T, (corner[0] + skipped, corner[1]))
    return from_mask(lines, (corner[0], corner[1] + skipped))


def from_mask(mask: np.ndarray, corner: Sequence[float] = (0, 0)) -> Drawn:
    return outlined((polygon + corner).ravel().tolist() for polygon in traced(mask))


def traced(mask: np.ndarray) -> list[np.ndarray]:
    """Return polygons that follow the very edges of an (H, W) mask's pixels, with their holes."""
    mask = np.ascontiguousarray(mask != 0).view(np.uint8)
    x, y, width, height = cv2.boundingRect(mask)
    if not width:
        return []
    # OpenCV follows the centres of pixels. At twice the size, each of those is nearest to a corner.
    doubled = mask[y : y + height, x : x + width].repeat(2, axis=0).repeat(2, axis=1)
    contours, (links,) = cv2.findContours(doubled, cv2.RETR_CCOMP, cv2.CHAIN_APPROX_SIMPLE)
    rings = [_without_repeats((each[:, 0] + 1) // 2 + (x, y)) for each in contours]
    parents = links[:, 3].tolist()
    families = {number: [rings[number]] for number, parent in enumerate(parents) if parent < 0}
    for ring, parent in zip(rings, parents):
        if parent >= 0:
            families[parent].append(ring)
    return list(map(bridged, families.values()))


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
        ring = np.roll(ring, -_nearest(ring, stop), axis=0)
        stop = ring[0]
        pieces += [ring, ring[:1]]
        stops.append(ring[:1])
    return np.concatenate([*pieces, *stops[-2:0:-1]])


def ellipse(cx: float, cy: float, rx: float, ry: float, degrees: float = 0) -> Drawn:
    along = np.linspace(0, 2 * np.pi, _ELLIPSE_POINTS, endpoint=False)
    turn = complex(math.cos(math.radians(degrees)), math.sin(math.radians(degrees)))
    points = complex(cx, cy) + (rx * np.cos(along) + 1j * ry * np.sin(along)) * turn
    return outlined([points.view(np.float64).tolist()])


def _nearest(points: np.ndarray, target: np.ndarray) -> int:
    return int(np.square(points - target).sum(axis=1).argmin())


def _without_repeats(ring: np.ndarray) -> np.ndarray:
    return np.asarray(ring[(ring != np.roll(ring, 1, axis=0)).any(axis=1)])
