"""The values that deep images hold, and whether they would look flat without a `value_range`."""

from __future__ import annotations

from typing import Any, Iterator, Sequence

import numpy as np

from yolo_data.index.image_bytes import ImageBytes
from yolo_data.index.notes import Kind, Note
from yolo_data.index.pillow_formats import MissingPluginError
from yolo_data.index.raw_pixels import raw_pixels
from yolo_data.index.record import Index
from yolo_data.support.extras import MissingExtraError
from yolo_data.support.probing import evenly_spaced

_PROBES = 16  # A scan decodes nothing else, and a sensor's images are alike.
_PROBED_PIXELS = 2**27
_QUICK_PROBES, _QUICK_PIXELS = 3, 2**25  # These are decoded at every start.
_CLIPPED = "its values from {:g} to {:g} are clipped to the range from {:g} to {:g}"
_PIXELS_PER_IMAGE = 2**14
_FEWEST_LEVELS = 32
_MOST_CLIPPED = 0.05


def flattened_images(index: Index, deep_images: Sequence[int]) -> Iterator[Note]:
    for path, values, dtype in _probed(index, deep_images, _PROBES):
        (low, high), (floor, ceiling) = usual_range(values), whole_range(dtype)
        found = f"its values from {low:g} to {high:g}"
        first, last = ((end - floor) * 256 // (ceiling - floor) for end in (low, high))
        levels = int(last - first) + 1
        if np.mean((values < floor) | (values > ceiling)) > _MOST_CLIPPED:
            detail = _CLIPPED.format(low, high, floor, ceiling)
            yield Note(Kind.FLATTENED, path, detail=detail, image=path)
        elif levels <= _FEWEST_LEVELS and len(np.unique(values)) > levels + 1:
            yield Note(
                Kind.FLATTENED, path, detail=f"{found} become {levels} of 256 levels", image=path
            )


def images_outside(index: Index, deep_images: np.ndarray, ends: Sequence[float]) -> list[Note]:
    """Return a note if a `value_range` misses most values of each of a few images."""
    floor, ceiling = ends
    quick = deep_images[index.image_wh[deep_images].prod(axis=1) <= _QUICK_PIXELS].tolist()
    notes = []
    for path, values, _ in _probed(index, quick, _QUICK_PROBES):
        if np.mean((values < floor) | (values > ceiling)) <= 0.5:
            return []
        low, high = usual_range(values)
        detail = _CLIPPED.format(low, high, floor, ceiling)
        notes.append(Note(Kind.FLATTENED, path, detail=detail, image=path))
    return notes[:1]


def _probed(index: Index, image_ids: Sequence[int], count: int) -> Iterator[tuple[str, Any, Any]]:
    """Yield the path, some values and the dtype of up to `count` images."""
    images, budget = ImageBytes(index), _PROBED_PIXELS
    for image_id in evenly_spaced(image_ids, count):
        if budget < 0:
            return
        budget -= index.image_wh[image_id].prod()
        try:
            pixels = raw_pixels(images.read(image_id))
        except (OSError, MissingExtraError, MissingPluginError):  # The loader reports these.
            continue
        if pixels is not None and len(values := some_values(pixels)):
            yield index.path(image_id), values, pixels.dtype


def whole_range(dtype: Any) -> tuple[float, float]:
    """Return the values that become black and white when no `value_range` says otherwise."""
    return (0, 256**dtype.itemsize - 1) if dtype.kind in "iu" else (0, 1)


def some_values(pixels: np.ndarray) -> np.ndarray:
    """Return an even sample of an image's values, without alpha or marks of no data."""
    step = int(np.sqrt(pixels.shape[0] * pixels.shape[1] / _PIXELS_PER_IMAGE)) + 1
    values = pixels[::step, ::step]
    if values.shape[2] == 4 and (values[..., 3] == whole_range(values.dtype)[1]).mean() > 0.5:
        values = values[..., :3]
    extremes = np.iinfo(values.dtype) if values.dtype.kind in "iu" else None
    marks = [-9999, extremes.min, extremes.max] if extremes else [-9999]
    values = values.astype(np.float64).ravel()
    return values[(np.abs(values) < 1e30) & ~np.isin(values, marks)]  # A NaN fails it too.


def usual_range(values: np.ndarray) -> tuple[float, float]:
    """Take percentiles, since one hot pixel spans the range. The ends are rounded outwards."""
    low, high = np.percentile(values, [0.1, 99.9]).tolist()
    digits = 2 - int(np.floor(np.log10(high - low))) if high > low else 0
    unit = 10.0 ** min(digits, 0 if (values % 1 == 0).all() else digits)
    return float(np.floor(low * unit) / unit), float(np.ceil(high * unit) / unit)
