"""Reading the outline of an object from COCO's `segmentation`, or from a mask in a PNG picture."""

from __future__ import annotations

import base64
import io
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
from yolo_data.reading.labels.tracing import trace_mask, trace_run_lengths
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
        # LabelMe's masks can be one pixel wider and higher than their boxes.
        most_pixels = max((image.width + 1) * (image.height + 1), _CHEAP_PIXELS)
        traced = _trace_png(mask, min(most_pixels, limits.MASK_PIXELS))
        geometry = geometry._replace(
            outline=geometry.outline + traced.outline, faults=geometry.faults + traced.faults
        )
    return geometry


def _trace_png(mask: PngMask, most_pixels: int) -> ObjectGeometry:
    """A tiny PNG can claim many millions of pixels, so its size is checked before it is decoded."""
    try:
        with Image.open(io.BytesIO(base64.b64decode(mask.text)), formats=["PNG"]) as picture:
            if picture.width * picture.height > most_pixels:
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
    if isinstance(counts, str):
        counts = counts.encode("ascii")
    return _decompress(counts) if isinstance(counts, bytes) else counts


def _decompress(text: bytes) -> np.ndarray:
    """Decode the run lengths that COCO writes as text.

    Each character holds five bits of a signed number, and a sixth that says whether more follow.
    From the fourth on, a number is the difference from the run length two before it.
    """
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
