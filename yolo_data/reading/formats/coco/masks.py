"""COCO's `segmentation`, which is polygons or a run-length mask."""

from __future__ import annotations

from typing import Any, Sequence

import numpy as np

from yolo_data.index.notes import Kind
from yolo_data.reading.labels.coordinates import enclosing_xywh
from yolo_data.reading.labels.drawn import NO_GEOMETRY, ObjectGeometry, outlined
from yolo_data.reading.labels.tracing import TOO_LARGE, from_runs
from yolo_data.support import limits

# In characters. No run of a mask within the limits needs more than the usual number.
_USUAL_NUMBER, _LONGEST_NUMBER = 6, 12


def enclosing_box(segmentation: Any) -> Sequence[float] | None:
    try:
        if isinstance(segmentation, dict):
            return _around_runs(segmentation["counts"], int(segmentation["size"][0]))
        points = (point for ring in segmentation for point in zip(ring[::2], ring[1::2]))
        return enclosing_xywh([value for point in points for value in point])
    except (LookupError, TypeError, ValueError, ArithmeticError):
        return None


def outline_of(segmentation: Any) -> ObjectGeometry:
    """Also take one bare polygon, and polygons that are lists of pairs."""
    if not segmentation:
        return NO_GEOMETRY
    try:
        if isinstance(segmentation, dict):
            counts, height = segmentation["counts"], int(segmentation["size"][0])
            if len(counts) > _USUAL_NUMBER * limits.MASK_RUNS:
                return TOO_LARGE
            return from_runs(_lengths(counts), height, are_columns=True)
        first = segmentation[0]
        if not isinstance(first, list):
            return outlined([segmentation])
        if first and isinstance(first[0], list):
            return outlined(map(_flat, segmentation))
        is_pairs = len(first) == 2 and set(map(len, segmentation)) == {2}
        return outlined([_flat(segmentation)] if is_pairs else segmentation)
    except (LookupError, TypeError, ValueError, ArithmeticError):
        return ObjectGeometry(faults=(Kind.BAD_OUTLINE,))


def _flat(points: list[Any]) -> list[Any]:
    return [value for x, y in points for value in (x, y)]


def _lengths(counts: str | bytes | list[int]) -> list[int] | np.ndarray:
    counts = counts.encode("ascii") if isinstance(counts, str) else counts
    return _unpacked(counts) if isinstance(counts, bytes) else counts


def _around_runs(counts: str | list[int], height: int) -> list[float]:
    """The runs go down each column in turn, and every second one is the object's."""
    lengths = np.array(_lengths(counts), np.int64)
    is_drawn = (np.arange(len(lengths)) % 2 == 1) & (lengths > 0)
    ends = np.cumsum(lengths)[is_drawn]
    first_x, first_y = np.divmod(ends - lengths[is_drawn], max(height, 1))
    last_x, last_y = np.divmod(ends - 1, max(height, 1))
    wraps = (first_x != last_x).any()
    top, bottom = (0, height) if wraps else (first_y.min(), last_y.max() + 1)
    return [first_x.min(), top, last_x.max() + 1 - first_x.min(), bottom - top]


def _unpacked(text: bytes) -> np.ndarray:
    """Each character holds five bits of a signed number, and a sixth that says whether more follow.

    From the fourth on, a number is the difference from the run two before it.
    """
    codes = np.frombuffer(text, np.uint8).astype(np.int64) - 48
    lasts = np.flatnonzero(codes & 32 == 0)
    if not len(lasts):
        return lasts
    widths = np.diff(lasts, prepend=-1)
    if widths.max() > _LONGEST_NUMBER:
        raise ValueError("No run is so long.")
    firsts, codes = lasts + 1 - widths, codes[: lasts[-1] + 1]
    shifts = 5 * (np.arange(len(codes)) - firsts.repeat(widths))
    runs = np.add.reduceat((codes & 31) << shifts, firsts)
    runs -= (codes[lasts] >> 4 & 1) << 5 * widths
    runs[1::2], runs[2::2] = np.cumsum(runs[1::2]), np.cumsum(runs[2::2])
    return np.asarray(runs)
