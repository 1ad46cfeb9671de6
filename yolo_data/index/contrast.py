"""Measuring a split's deep images, and finding the range that keeps their contrast."""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import replace
from typing import Callable, Sequence

import numpy as np

from yolo_data.errors import DataError
from yolo_data.imaging.pillow_formats import MissingPluginError
from yolo_data.imaging.raw_pixels import raw_pixels, tiff_in
from yolo_data.imaging.value_samples import ValueSample, band_spans, sample_of, whole_range
from yolo_data.index.image_bytes import ImageBytes
from yolo_data.index.notes import Kind, Note
from yolo_data.index.record import Index
from yolo_data.support import limits
from yolo_data.support.extras import MissingExtraError

_FEWEST_PROBES, _MOST_PROBES = 4, 64
_PROBED_PIXELS = 2**27
_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2
_IMAGES_PER_OUTLIER = 32
_SENSOR_TOPS = (255, 1023, 4095, 16383)  # Of 8, 10, 12 and 14 bits.
_FEWEST_LEVELS = 16


def with_measured_values(index: Index) -> Index:
    """Decode a few of a new index's deep images. It is all that a scan decodes."""
    deep = np.flatnonzero(index.bands[:, 2])
    if not len(deep):
        return index
    images = ImageBytes(index)
    chosen = deep[positions_to_probe(index.image_wh[deep])].tolist()
    try:
        samples = [probe(images.read, image_id, index.path(image_id)) for image_id in chosen]
    except MissingExtraError:  # Labels can be read without it. A loader asks for it.
        return index
    (part,) = index.parts
    return replace(index, parts=(replace(part, value_samples=tuple(filter(None, samples))),))


def positions_to_probe(image_wh: np.ndarray) -> list[int]:
    """Spread the choice without a fixed step, which could meet only one of alternating cameras."""
    affordable = int(_PROBED_PIXELS / image_wh.prod(axis=1).mean())
    count = min(max(affordable, _FEWEST_PROBES), _MOST_PROBES)
    if len(image_wh) <= count:
        return list(range(len(image_wh)))
    share = len(image_wh) / count
    return sorted({int((n + n * _GOLDEN_RATIO % 1) * share) for n in range(count)})


def probe(read: Callable[[int], bytes], image_id: int, path: str) -> ValueSample | None:
    """Return None for an image that is damaged or holds no data. A loader reports the damage."""
    try:
        data = read(image_id)
        pixels, tiff = raw_pixels(data), tiff_in(data)
    except (OSError, MissingPluginError):
        return None
    except MemoryError:
        raise DataError(
            f"There is not enough memory to decode {path}. Split it into several files, or remove "
            "it if it is damaged."
        ) from None
    if pixels is None or pixels.dtype == np.uint8:
        return None
    no_data = tiff.no_data if tiff else None
    sample = sample_of(pixels, no_data, path)
    if sample and pixels.shape[2] not in (1, 3):
        return sample._replace(band_spans=band_spans(pixels[..., : limits.BANDS], no_data))
    return sample


def fill_their_types(datasets: Sequence[Sequence[ValueSample]]) -> bool:
    """Tell whether the whole range of each type clips nothing, and keeps half of the levels."""
    for dtype in {sample.dtype for samples in datasets for sample in samples}:
        of_type = [[each for each in samples if each.dtype == dtype] for samples in datasets]
        (low, high), (floor, ceiling) = _extent(of_type), whole_range(dtype)
        is_narrow = 0 < high - low < (ceiling - floor) / 2
        if is_narrow or low < floor or high > ceiling:
            return False
    return True


def range_holding(datasets: Sequence[Sequence[ValueSample]]) -> tuple[float, float]:
    """Return round ends around the values of some datasets, of which one at least has samples."""
    low, high = _extent(datasets)
    if low == high:  # Every image is blank.
        low, high = min(low, 0), max(high, 1)
    for top in _SENSOR_TOPS:
        if low >= 0 and high <= top and high - low >= 0.75 * top:
            return 0, top
    digits = 2 - math.floor(math.log10(high - low))
    if all(np.dtype(sample.dtype).kind != "f" for samples in datasets for sample in samples):
        digits = min(digits, 0)
    unit = 10.0**-digits
    ends = (
        round(math.floor(low / unit) * unit, digits),
        round(math.ceil(high / unit) * unit, digits),
    )
    low, high = (int(end) if end.is_integer() else end for end in ends)
    return low, high


def flattened(
    samples: Sequence[ValueSample], ends: Sequence[float], fewest_levels: int = _FEWEST_LEVELS
) -> str | None:
    """Describe the loss, if most images of some type keep only a few of 256 levels.

    Without `ends`, each image has the whole range of its type.
    """
    for dtype in sorted({sample.dtype for sample in samples}):
        of_type = [sample for sample in samples if sample.dtype == dtype]
        floor, ceiling = ends or whole_range(dtype)
        losses = []
        for sample in of_type:
            span = max(min(sample.high, ceiling) - max(sample.low, floor), 0)
            levels = math.floor(255 * span / (ceiling - floor)) + 1
            if levels < fewest_levels and sample.distinct > 2 * levels:
                losses.append(
                    f"{sample.path} has values from {sample.low:g} to {sample.high:g}, which would "
                    f"become {levels} of 256 levels"
                )
        if len(losses) > len(of_type) / 2:
            return losses[0]
    return None


def flattened_band(samples: Sequence[ValueSample], ends: Sequence[float]) -> str | None:
    """Describe the loss, if one band keeps only a few of 256 levels in most images."""
    losses: dict[int, list[str]] = defaultdict(list)
    for sample in samples:
        floor, ceiling = ends or whole_range(sample.dtype)
        for band, span in enumerate(sample.band_spans, 1):
            levels = math.floor(255 * span / (ceiling - floor)) + 1
            if span and levels < _FEWEST_LEVELS:
                losses[band].append(
                    f"band {band} of {sample.path} would keep {levels} of 256 levels"
                )
    return next((found[0] for found in losses.values() if len(found) > len(samples) / 2), None)


def notes_on_clipping(index: Index, ends: Sequence[float]) -> list[Note]:
    """Give a note for each dataset in which a range misses most values of most images."""
    floor, ceiling = ends
    notes = []
    for part in index.parts:
        outside = [each for each in part.value_samples if not floor <= each.median <= ceiling]
        if len(outside) > len(part.value_samples) / 2:
            path, low, _, high, *_ = outside[0]
            detail = (
                f"its values from {low:g} to {high:g} are clipped to the range from {floor:g} to "
                f"{ceiling:g}"
            )
            notes.append(Note(Kind.FLATTENED, path, detail=detail, image=path))
    return notes


def _extent(datasets: Sequence[Sequence[ValueSample]]) -> tuple[float, float]:
    lows, highs = zip(*(_extent_of_one(samples) for samples in datasets if samples))
    return min(lows), max(highs)


def _extent_of_one(samples: Sequence[ValueSample]) -> tuple[float, float]:
    """Hold every image, unless a rare one, such as a frame of a fire, would flatten the others."""
    lows = sorted(sample.low for sample in samples)
    highs = sorted((sample.high for sample in samples), reverse=True)
    outliers = len(samples) // _IMAGES_PER_OUTLIER
    usual_span = highs[outliers] - lows[outliers]
    if 0 < 4 * usual_span < highs[0] - lows[0]:
        return lows[outliers], highs[outliers]
    return lows[0], highs[0]
