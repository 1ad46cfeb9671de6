"""Reading an object's outline from COCO's `segmentation` or a PNG, and tracing masks into polygons.

A mask is traced from its run-length coding, so the cost follows the number of runs, whatever size
the mask claims. The runs go along lines, which are rows or columns. A corner of the outline lies
between pixels, and has a line and a position along that line.
"""

from __future__ import annotations

import base64
import io
import math
from typing import Any, NamedTuple, Sequence

import numpy as np
from PIL import Image

from yolo_data.imaging.headers import Header
from yolo_data.reading.labels.object_geometry import (
    BAD_OUTLINE,
    LARGE_OUTLINE,
    NO_GEOMETRY,
    ObjectGeometry,
    enclosing_xywh,
)
from yolo_data.support import limits

# The characters of one compressed run length. No mask within the limits needs more than the usual.
_USUAL_CHARACTERS, _MOST_CHARACTERS = 6, 12
_CHEAP_PIXELS = 2**22  # A PNG mask of this size is decoded whatever the size of its image.
_MALFORMED = (LookupError, TypeError, ValueError, ArithmeticError)


class PngMask(NamedTuple):
    text: Any  # In base64, unless the file is faulty.
    corner: tuple[int, int]  # Where its top left pixel lies in the image.


def outline_of(segmentation: Any) -> ObjectGeometry:
    """Read a run-length mask, a list of polygons or one polygon. Points may be flat or in pairs."""
    if not segmentation:
        return NO_GEOMETRY
    try:
        if not isinstance(segmentation, dict):
            return ObjectGeometry.of_polygons(_flat_polygons(segmentation))
        counts, height = segmentation["counts"], int(segmentation["size"][0])
        if len(counts) > _USUAL_CHARACTERS * limits.MASK_RUNS:
            return LARGE_OUTLINE
        return trace_run_lengths(_run_lengths(counts), height, are_columns=True)
    except _MALFORMED:
        return BAD_OUTLINE


def enclosing_box(segmentation: Any) -> Sequence[float] | None:
    """Return x, y, w and h around a run-length mask or a list of flat polygons."""
    try:
        if isinstance(segmentation, dict):
            return _box_around_runs(segmentation["counts"], int(segmentation["size"][0]))
        points = [point for ring in segmentation for point in zip(ring[::2], ring[1::2])]
        return enclosing_xywh(_flatten(points))
    except _MALFORMED:
        return None


def with_png_masks(
    geometry: ObjectGeometry, masks: Sequence[PngMask], image: Header
) -> ObjectGeometry:
    """Add the outlines of an object's masks to its geometry."""
    for mask in masks:
        traced = _trace_png(mask, image)
        geometry = geometry._replace(
            outline=geometry.outline + traced.outline, faults=geometry.faults + traced.faults
        )
    return geometry


def _trace_png(mask: PngMask, image: Header) -> ObjectGeometry:
    """A tiny PNG can claim many millions of pixels, so its size is checked before it is decoded."""
    # LabelMe's masks can be one pixel wider and higher than their boxes.
    most_pixels = max((image.width + 1) * (image.height + 1), _CHEAP_PIXELS)
    try:
        with Image.open(io.BytesIO(base64.b64decode(mask.text)), formats=["PNG"]) as picture:
            if picture.width * picture.height > min(most_pixels, limits.MASK_PIXELS):
                return LARGE_OUTLINE
            pixels = np.asarray(picture.convert("L"))
    except Exception:  # Pillow has many errors for damage.
        return BAD_OUTLINE
    return trace_mask(pixels, mask.corner)


def _flat_polygons(segmentation: list[Any]) -> list[Any]:
    first = segmentation[0]
    if not isinstance(first, list):  # One flat polygon.
        return [segmentation]
    if first and isinstance(first[0], list):  # Polygons of pairs.
        return list(map(_flatten, segmentation))
    if len(first) == 2 and all(len(point) == 2 for point in segmentation):  # One polygon of pairs.
        return [_flatten(segmentation)]
    return segmentation


def _flatten(points: list[Any]) -> list[Any]:
    return [value for x, y in points for value in (x, y)]


def _box_around_runs(counts: str | list[int], height: int) -> list[float]:
    """The runs go down each column in turn, and every second one is the object's."""
    lengths = np.array(_run_lengths(counts), np.int64)
    is_object = (np.arange(len(lengths)) % 2 == 1) & (lengths > 0)
    ends = np.cumsum(lengths)[is_object]
    first_x, first_y = np.divmod(ends - lengths[is_object], max(height, 1))
    last_x, last_y = np.divmod(ends - 1, max(height, 1))
    wraps = (first_x != last_x).any()
    top, bottom = (0, height) if wraps else (first_y.min(), last_y.max() + 1)
    return [first_x.min(), top, last_x.max() + 1 - first_x.min(), bottom - top]


def _run_lengths(counts: str | bytes | list[int]) -> list[int] | np.ndarray:
    """Decode run lengths if they are the text that COCO writes.

    Each character holds five bits of a signed number, and a sixth that says whether more follow.
    From the fourth on, a number is the difference from the run length two before it.
    """
    text = counts.encode("ascii") if isinstance(counts, str) else counts
    if not isinstance(text, bytes):
        return text
    codes = np.frombuffer(text, np.uint8).astype(np.int64) - 48
    lasts = np.flatnonzero(codes & 32 == 0)
    if not len(lasts):
        return lasts
    widths = np.diff(lasts, prepend=-1)
    if widths.max() > _MOST_CHARACTERS:
        raise ValueError("No run is so long.")
    firsts, codes = lasts + 1 - widths, codes[: lasts[-1] + 1]
    shifts = 5 * (np.arange(len(codes)) - firsts.repeat(widths))
    lengths = np.add.reduceat((codes & 31) << shifts, firsts)
    lengths -= (codes[lasts] >> 4 & 1) << 5 * widths
    lengths[1::2], lengths[2::2] = np.cumsum(lengths[1::2]), np.cumsum(lengths[2::2])
    return np.asarray(lengths)


# Tracing


def trace_run_lengths(
    lengths: Sequence[int] | np.ndarray,
    line_length: int,
    are_columns: bool,
    top_left: Sequence[float] = (0, 0),
) -> ObjectGeometry:
    """Trace a mask whose runs go along its rows or columns. Every second run is the object's."""
    if len(lengths) > limits.MASK_RUNS:
        return LARGE_OUTLINE
    paired = np.array(lengths, np.int64)[: len(lengths) // 2 * 2]
    if line_length < 1 or paired.min(initial=0) < 0 or paired.max(initial=0) > limits.IMAGE_PIXELS:
        return BAD_OUTLINE
    if not paired[1::2].any():
        return NO_GEOMETRY
    if int(paired[0]) % line_length + int(paired[1:].sum()) + line_length > limits.MASK_PIXELS:
        return LARGE_OUTLINE
    changes, counts = np.unique(np.cumsum(paired), return_counts=True)
    changes = changes[counts % 2 == 1]  # A length of 0 undoes the change before it.
    return _trace(_Runs(changes[::2], changes[1::2], line_length), are_columns, top_left)


def trace_mask(mask: np.ndarray, top_left: Sequence[float] = (0, 0)) -> ObjectGeometry:
    """Trace an (H, W) mask, unless it is past the limits. `top_left` is where it lies."""
    runs = _Runs.along_rows(mask)
    if 2 * len(runs.starts) > limits.MASK_RUNS:
        return LARGE_OUTLINE
    return _trace(runs, False, top_left)


def trace_polygons(mask: np.ndarray) -> list[np.ndarray]:
    """Return polygons that follow the very edges of an (H, W) mask's pixels, with their holes."""
    runs = _Runs.along_rows(mask)
    return list(map(join_rings, _connected_parts(runs, _corners_of(runs), are_columns=False)))


def join_rings(rings: Sequence[np.ndarray]) -> np.ndarray:
    """Join (n, 2) rings into one polygon, by a path that visits each and then retraces its steps.

    The path winds through them band by band, since the cost of filling grows with its length.
    """
    first, *others = rings
    if not others:
        return first
    x, y = np.array([ring[0] for ring in others], float).T
    bands = np.floor((y - y.min()) / (np.ptp(y) or 1) * math.sqrt(len(others) / 2))
    tour = [others[number] for number in np.lexsort((np.where(bands % 2, -x, x), bands))]
    pieces, stops = [], []
    stop = tour[0][0]
    for ring in (first, *tour):
        nearest = int(np.square(ring - stop).sum(axis=1).argmin())
        stop = ring[nearest]
        pieces += [ring[nearest:], ring[: nearest + 1]]
        stops.append(ring[nearest : nearest + 1])
    return np.concatenate([*pieces, *reversed(stops[1:-1])])


class _Runs(NamedTuple):
    """The runs of a mask's object, counted in pixels from the mask's start. No two touch."""

    starts: np.ndarray  # (R,) int64, ascending
    stops: np.ndarray  # (R,) int64
    line_length: int

    @classmethod
    def along_rows(cls, mask: np.ndarray) -> _Runs:
        changes = np.flatnonzero(np.diff(mask.ravel() != 0, prepend=False, append=False))
        return cls(changes[::2], changes[1::2], mask.shape[1])


class _Corners(NamedTuple):
    """An outline's corners, by line and then position. Pixels that touch diagonally make two."""

    lines: np.ndarray  # (C,) int64
    positions: np.ndarray  # (C,) int64
    # (C,) int64: the set pixels on the corner's main diagonal, less those on the other one. It is
    # 1 at the top left corner of a part, -1 at that of a hole, and 2 or -2 where two pixels touch.
    signs: np.ndarray


def _trace(runs: _Runs, are_columns: bool, top_left: Sequence[float]) -> ObjectGeometry:
    # The points are counted before each step that takes long for a speckled mask.
    corners = _corners_of(runs)
    if len(corners.signs) > limits.OUTLINE_POINTS:
        return LARGE_OUTLINE
    parts = _connected_parts(runs, corners, are_columns)
    # A row of NaNs ends each part, and the bridge to a hole adds two points.
    if len(corners.signs) + sum(2 * len(rings) - 1 for rings in parts) > limits.OUTLINE_POINTS:
        return LARGE_OUTLINE
    polygons = ((join_rings(rings) + top_left).ravel().tolist() for rings in parts)
    return ObjectGeometry.of_polygons(polygons)


def _corners_of(runs: _Runs) -> _Corners:
    """Add up the corners of all runs. Where a run lies against its neighbour, they cancel."""
    length, stride = runs.line_length, runs.line_length + 1
    wraps = runs.starts // length != runs.stops // length
    keys, signs = [], []
    for pixels, sign in ((runs.starts, 1), (runs.stops, -1)):
        lines, positions = np.divmod(pixels, length)
        key = lines * stride + positions
        # A run that goes on in the next line has corners where one line ends and the next begins.
        line_end = lines[wraps] * stride + length
        corners = ((key, sign), (key + stride, -sign), (line_end, -sign), (line_end + 1, sign))
        for corner_keys, corner_sign in corners:
            keys.append(corner_keys)
            signs.append(np.full(len(corner_keys), corner_sign))
    distinct, inverse = np.unique(np.concatenate(keys), return_inverse=True)
    sums = np.bincount(inverse, np.concatenate(signs)).astype(np.int64)
    lines, positions = np.divmod(distinct.repeat(np.abs(sums)), stride)
    return _Corners(lines, positions, sums.repeat(np.abs(sums)))


def _connected_parts(runs: _Runs, corners: _Corners, are_columns: bool) -> list[list[np.ndarray]]:
    """Return each connected part as rings of (n, 2) x and y: its outside, and then its holes.

    Rings have the order, start and direction that OpenCV's `findContours` gives them. Saved states
    hold a digest of the outlines, so that must not change.
    """
    lines, positions, signs = corners
    # In order along a line, and likewise across the lines, each two corners bound an edge.
    along = np.arange(len(lines))
    # Pixels that touch diagonally are one part, so the edges there turn round the empty pixels.
    across = np.lexsort((np.where(signs == 2, -along, along), lines, positions))
    along_partners, across_partners = along ^ 1, np.empty_like(along)
    across_partners[across] = across[along_partners]
    if are_columns:
        points, by_row = np.column_stack([lines, positions]), across
        horizontal, vertical = across_partners.tolist(), along_partners.tolist()
    else:
        points, by_row = np.column_stack([positions, lines]), along
        horizontal, vertical = along_partners.tolist(), across_partners.tolist()

    is_outside = (signs > 0).tolist()
    rings: dict[int, list[int]] = {}  # A ring is known by its top left corner.
    ring_of = [-1] * len(lines)  # For each corner.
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


def _edges_before(holes: list[int], runs: _Runs, corners: _Corners, edges: np.ndarray) -> list[int]:
    """For the first corner of each hole, find the edge at which the run that ends there begins.

    `edges` are those across the lines, each given by its first corner.
    """
    if not holes:
        return []
    lines, line_count = corners.lines[holes], corners.lines[-1] + 1
    line_starts = lines * runs.line_length
    run_starts = runs.starts[np.searchsorted(runs.stops, line_starts + corners.positions[holes])]
    positions = (run_starts - line_starts).clip(min=0)
    edge_keys = corners.positions[edges] * line_count + corners.lines[edges]
    found = np.searchsorted(edge_keys, positions * line_count + lines, "right") - 1
    return list(edges[found].tolist())
