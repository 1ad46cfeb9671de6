"""The outline of a mask, worked out from its runs without drawing a pixel.

So the cost follows the number of runs, whatever size the mask claims. The runs go along lines,
which are rows or columns. A corner of the outline lies between pixels, and has a line and a place
along the line.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np


class Runs(NamedTuple):
    """The drawn stretches of a mask, counted in pixels from its start. No two touch."""

    starts: np.ndarray  # (R,) int64, ascending
    stops: np.ndarray  # (R,) int64
    line_length: int

    @classmethod
    def of_lengths(cls, lengths: np.ndarray, line_length: int) -> Runs:
        """Take an even number of lengths, of which every second one is drawn."""
        changes, counts = np.unique(np.cumsum(lengths), return_counts=True)
        changes = changes[counts % 2 == 1]  # A length of 0 undoes the change before it.
        return cls(changes[::2], changes[1::2], line_length)

    @classmethod
    def along_rows(cls, mask: np.ndarray) -> Runs:
        changes = np.flatnonzero(np.diff(mask.ravel() != 0, prepend=False, append=False))
        return cls(changes[::2], changes[1::2], mask.shape[1])


class Corners(NamedTuple):
    """Sorted by line, and then by place. Where two pixels touch diagonally, there are two."""

    lines: np.ndarray  # (C,) int64
    places: np.ndarray  # (C,) int64
    # (C,) int64: the two pixels on the main diagonal that are drawn, less the other two. It is 1
    # at the top left corner of a part, -1 at that of a hole, and 2 or -2 where two pixels touch.
    signs: np.ndarray


def corners_of(runs: Runs) -> Corners:
    """Add up the corners of all runs. Where a run lies against its neighbour, they cancel."""
    length, stride = runs.line_length, runs.line_length + 1
    wraps = runs.starts // length != runs.stops // length
    keys, signs = [], []
    for pixels, sign in ((runs.starts, 1), (runs.stops, -1)):
        lines, places = np.divmod(pixels, length)
        key, line_end = lines * stride + places, lines[wraps] * stride + length
        # A run that goes on in the next line has corners where one line ends and the next begins.
        for corner, corner_sign in (
            (key, 1),
            (key + stride, -1),
            (line_end, -1),
            (line_end + 1, 1),
        ):
            keys.append(corner)
            signs.append(np.full(len(corner), sign * corner_sign))
    distinct, inverse = np.unique(np.concatenate(keys), return_inverse=True)
    sums = np.bincount(inverse, np.concatenate(signs)).astype(np.int64)
    lines, places = np.divmod(distinct.repeat(np.abs(sums)), stride)
    return Corners(lines, places, sums.repeat(np.abs(sums)))


def parts_of(runs: Runs, corners: Corners, are_columns: bool) -> list[list[np.ndarray]]:
    """Return each connected part as rings of (n, 2) x and y: its outside, and then its holes.

    Rings have the order, start and direction that OpenCV's `findContours` gives them. Saved states
    hold a digest of the outlines, so that must not change.
    """
    lines, places, signs = corners
    # In order along a line, and likewise across the lines, each two corners bound an edge.
    numbers = np.arange(len(lines))
    # Pixels that touch diagonally are one part, so the edges there turn round the empty pixels.
    across = np.lexsort((np.where(signs == 2, -numbers, numbers), lines, places))
    along_partners, across_partners = numbers ^ 1, np.empty_like(numbers)
    across_partners[across] = across[along_partners]
    if are_columns:
        points, by_row = np.column_stack([lines, places]), across
        horizontal, vertical = across_partners.tolist(), along_partners.tolist()
    else:
        points, by_row = np.column_stack([places, lines]), numbers
        horizontal, vertical = along_partners.tolist(), across_partners.tolist()

    is_outside = (signs > 0).tolist()
    rings: dict[int, list[int]] = {}  # By their top left corners, as is the next.
    ring_of = [-1] * len(lines)
    for start in by_row.tolist():
        if ring_of[start] >= 0:
            continue
        first, second = (vertical, horizontal) if is_outside[start] else (horizontal, vertical)
        rings[start], corner = [], start
        while ring_of[corner] < 0:
            rings[start] += corner, first[corner]
            ring_of[corner] = ring_of[first[corner]] = start
            corner = second[first[corner]]

    outside_of = {start: start for start in rings if is_outside[start]}
    holes = sorted(min(ring) for start, ring in rings.items() if not is_outside[start])
    # What lies before a hole is its part's outside, or an earlier hole of that part.
    for corner, before in zip(holes, _edges_before(holes, runs, corners, across[::2])):
        outside_of[ring_of[corner]] = outside_of[ring_of[before]]
    parts = {start: [points[rings[start]]] for start in reversed(rings) if is_outside[start]}
    for start in reversed(rings):
        if not is_outside[start]:
            parts[outside_of[start]].append(points[rings[start]])
    return list(parts.values())


def _edges_before(holes: list[int], runs: Runs, corners: Corners, edges: np.ndarray) -> list[int]:
    """For the first corner of each hole, find the edge at which the run that ends there begins.

    `edges` are those across the lines, each given by its first corner.
    """
    if not holes:
        return []
    lines, line_count = corners.lines[holes], corners.lines[-1] + 1
    line_starts = lines * runs.line_length
    run_starts = runs.starts[np.searchsorted(runs.stops, line_starts + corners.places[holes])]
    places = (run_starts - line_starts).clip(min=0)
    edge_keys = corners.places[edges] * line_count + corners.lines[edges]
    found = np.searchsorted(edge_keys, places * line_count + lines, "right") - 1
    return list(edges[found].tolist())
