"""Finding 16-bit images that look flat once they are reduced to 8 bits."""

from __future__ import annotations

from typing import Iterator, Sequence

import cv2
import numpy as np

from yolo_data.index.image_bytes import ImageBytes
from yolo_data.index.notes import Kind, Note
from yolo_data.index.record import Index
from yolo_data.support.probing import evenly_spaced

_PROBES = 16  # A scan decodes nothing else, and a sensor's images are alike.
_FEWEST_LEVELS = 32


def flattened_images(index: Index, deep_images: Sequence[int]) -> Iterator[Note]:
    images = ImageBytes(index)
    for image_id in evenly_spaced(deep_images, _PROBES):
        path = index.path(image_id)
        try:
            content = np.frombuffer(images.read(image_id), np.uint8)
            pixels = cv2.imdecode(content, cv2.IMREAD_UNCHANGED)
        except (OSError, cv2.error):
            continue
        if pixels is None or pixels.dtype != np.uint16:
            continue
        # Percentiles, since one hot pixel spans the range.
        low, high = map(int, np.percentile(np.atleast_3d(pixels)[..., :3], [0.1, 99.9]))
        levels = high // 256 - low // 256 + 1
        if levels <= _FEWEST_LEVELS and high - low > levels:
            detail = f"its values from {low} to {high} become {levels} of 256 levels"
            yield Note(Kind.FLATTENED, path, detail=detail, image=path)
