"""The bands and the depth of a dataset's images: measuring them, and comparing them with a config.

A deep image has 16 bits or floats.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any, Callable, Sequence

import numpy as np

from yolo_data.config import Settings
from yolo_data.errors import DataError, warn
from yolo_data.imaging.decoding import raw_pixels, tiff_in
from yolo_data.imaging.pillow_formats import MissingPluginError
from yolo_data.imaging.tiffs import Layout
from yolo_data.imaging.value_samples import ValueSample, band_spans, sample_of
from yolo_data.index import Index
from yolo_data.index.image_bytes import ImageBytes
from yolo_data.index.notes import Kind, Note
from yolo_data.storage.files import Storage
from yolo_data.support import limits
from yolo_data.support.imports import MissingExtraError
from yolo_data.support.log import inform
from yolo_data.support.wording import counted

_KEY = "model.input_channels"
_FEWEST_PROBES, _MOST_PROBES = 4, 64
_PROBED_PIXELS = 2**27
_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2
_MOST_COUNTED = 255  # An index holds the number of bands in a byte.


def with_measured_values(index: Index, storage: Storage) -> Index:
    """Decode a few of a new index's deep images. A scan decodes nothing else."""
    try:
        samples = measure_deep_images(index, storage)
    except MissingExtraError:  # Labels can be read without the extra. A loader asks for it.
        return index
    (part,) = index.parts
    return replace(index, parts=(replace(part, value_samples=samples),))


def measure_deep_images(index: Index, storage: Storage) -> tuple[ValueSample, ...]:
    deep = np.flatnonzero(index.bands[:, 2])
    if not len(deep):
        return ()
    images = ImageBytes(index, storage)
    chosen = deep[positions_to_probe(index.image_wh[deep])].tolist()
    samples = [measure_image(images.read, image_id, index.path(image_id)) for image_id in chosen]
    return tuple(filter(None, samples))


def positions_to_probe(image_wh: np.ndarray) -> list[int]:
    """Choose the images to measure. A fixed step could meet only one of alternating cameras."""
    affordable = int(_PROBED_PIXELS / image_wh.prod(axis=1).mean())
    count = min(max(affordable, _FEWEST_PROBES), _MOST_PROBES)
    if len(image_wh) <= count:
        return list(range(len(image_wh)))
    share = len(image_wh) / count
    return sorted({int((n + n * _GOLDEN_RATIO % 1) * share) for n in range(count)})


def measure_image(read: Callable[[int], bytes], image_id: int, path: str) -> ValueSample | None:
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


def bands_fit(counts: Any, layouts: Any, channels: int) -> Any:
    """Tell whether images can give `channels` bands. Only grey and RGB turn into each other."""
    is_convertible = (layouts != Layout.BANDS) | (counts == 1) | (counts == 3)
    return (counts == channels) | (is_convertible & (channels in (1, 3)))


def with_channels(settings: Settings, index: Index) -> Settings:
    """Obey the `channels` of a manifest, unless the user has set `model.input_channels`."""
    if _KEY not in settings.automatic:
        return settings
    origins = {part.stated_channels: part.origin for part in index.parts if part.stated_channels}
    if len(origins) > 1:
        stated = ", and ".join(f"{count} for {origin}" for count, origin in origins.items())
        raise DataError(f"The manifests give different 'channels': {stated}. Set {_KEY}.")
    if not origins:
        _refuse_stacks(index.whole, settings.model.input_channels)
        return settings
    ((channels, origin),) = origins.items()
    if channels > limits.BANDS:
        raise DataError(
            f"The manifest of {origin} gives 'channels: {channels}', and at most {limits.BANDS} "
            f"bands are read. Save the bands that you need, or set {_KEY}."
        )
    if channels == 1:
        _refuse_to_grey_other_datasets(index.whole, origin)
    if channels == settings.model.input_channels:
        return settings
    inform(f"{_KEY} is {channels}, as the dataset's manifest says.")
    return settings.changed({_KEY: channels})


def with_pixel_notes(index: Index, settings: Settings) -> Index:
    """Drop the notes on bands and values that a config settles, and add those that it causes."""
    whole, channels = index.whole, settings.model.input_channels
    if _KEY in settings.automatic:  # `with_channels` may not have set the key yet.
        channels = max(part.stated_channels for part in index.parts) or channels
    counts, layouts, _ = whole.bands.T
    notes = [note for note in index.notes if note.kind not in (Kind.BAND_COUNT, Kind.FLATTENED)]
    if ends := settings.levels.ends:
        notes += notes_on_clipping(whole, ends)
    if channels > 1 and any(note.kind is Kind.FURTHER_PAGES for note in notes):
        pages_are_bands = (counts == channels) & (layouts == Layout.PAGES)
        stacks = set(map(whole.path, np.flatnonzero(pages_are_bands).tolist()))
        notes = [n for n in notes if n.kind is not Kind.FURTHER_PAGES or n.path not in stacks]
    for image in np.flatnonzero((counts > 0) & ~bands_fit(counts, layouts, channels)).tolist():
        path, detail = whole.path(image), describe_band_mismatch(counts[image], channels)
        notes.append(Note(Kind.BAND_COUNT, path, detail=detail, image=path))
    return index if tuple(notes) == index.notes else replace(index, notes=tuple(notes))


def describe_band_mismatch(count: int, channels: int) -> str:
    more = " or more" if count == _MOST_COUNTED else ""
    return f"it has {counted(count, 'band')}{more}, and {_KEY} is {channels}"


def check_pixels(index: Index) -> None:
    """Refuse or warn of the images that, by their notes, a loader cannot show as they are."""
    unfit = [note for note in index.notes if note.kind is Kind.BAND_COUNT]
    if unfit:
        first, *others = unfit
        more = f" The same goes for {counted(len(others), 'other image')}." if others else ""
        raise DataError(f"{first.path} does not fit: {first.detail}.{more} {first.remedy}")
    for note in index.notes:
        if note.kind is Kind.FLATTENED:
            warn(f"{note}. {note.remedy}")


def _refuse_stacks(index: Index, channels: int) -> None:
    """Refuse TIFFs of grey pages, since only the user knows if they are bands, slices or frames."""
    counts, layouts, _ = index.bands.T
    stacks = np.flatnonzero((layouts == Layout.PAGES) & (counts != channels))
    if len(stacks) > len(index) / 2:
        count = counts[stacks[0]]
        raise DataError(
            f"{index.path(stacks[0])} has {count} grey pages, and most of the images have several. "
            f"If they are bands, set {_KEY} to {count}. To read only the first page, set it to "
            f"{channels} or 1."
        )


def _refuse_to_grey_other_datasets(index: Index, origin: str) -> None:
    is_unstated = np.array([not part.stated_channels for part in index.parts])
    if not is_unstated.any():
        return
    coloured = np.flatnonzero(is_unstated[index.part_ids] & (index.bands[:, 0] > 2))
    if len(coloured):
        raise DataError(
            f"The manifest of {origin} gives 'channels: 1', and {index.path(coloured[0])} in "
            f"another dataset of the mix has colours. Set {_KEY} to 3 or 1."
        )


def notes_on_clipping(index: Index, ends: Sequence[float]) -> list[Note]:
    """Give a note for each dataset in which a range misses most values of most images."""
    floor, ceiling = ends
    notes = []
    for part in index.parts:
        outside = [each for each in part.value_samples if not floor <= each.median <= ceiling]
        if len(outside) > len(part.value_samples) / 2:
            path, low, high = outside[0].path, outside[0].low, outside[0].high
            detail = (
                f"its values from {low:g} to {high:g} are clipped to the range from {floor:g} to "
                f"{ceiling:g}"
            )
            notes.append(Note(Kind.FLATTENED, path, detail=detail, image=path))
    return notes
