"""Masks that a label file holds as PNG pictures. A tiny one can claim many millions of pixels."""

from __future__ import annotations

import base64
import io
from typing import Any, NamedTuple, Sequence

import numpy as np
from PIL import Image

from yolo_data.imaging.headers import Header
from yolo_data.index.notes import Kind
from yolo_data.reading.labels import tracing
from yolo_data.reading.labels.drawn import ObjectGeometry
from yolo_data.support import limits

_CHEAP_PIXELS = 2**22  # A mask of this size is decoded whatever the size of its image.


class PngMask(NamedTuple):
    text: Any  # In base64, unless the file is faulty.
    corner: tuple[int, int]  # Where its top left pixel lies in the image.


def with_masks(drawn: ObjectGeometry, masks: Sequence[PngMask], image: Header) -> ObjectGeometry:
    """Add the outlines of an object's masks. One that is far too large is not even decoded."""
    for mask in masks:
        # LabelMe's masks can be one pixel wider and higher than their boxes.
        most_pixels = max((image.width + 1) * (image.height + 1), _CHEAP_PIXELS)
        traced = _traced(mask, min(most_pixels, limits.MASK_PIXELS))
        outline, faults = drawn.outline + traced.outline, drawn.faults + traced.faults
        drawn = drawn._replace(outline=outline, faults=faults)
    return drawn


def _traced(mask: PngMask, most_pixels: int) -> ObjectGeometry:
    try:
        with Image.open(io.BytesIO(base64.b64decode(mask.text)), formats=["PNG"]) as picture:
            if picture.width * picture.height > most_pixels:
                return tracing.TOO_LARGE
            pixels = np.asarray(picture.convert("L"))
    except Exception:  # Pillow has many errors for damage.
        return ObjectGeometry(faults=(Kind.BAD_OUTLINE,))
    return tracing.from_mask(pixels, mask.corner)
