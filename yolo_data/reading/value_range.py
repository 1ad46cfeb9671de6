"""Deciding `dataset.value_range` from the train split, so that every split has the same one.

Deep images, with 16 bits or floats, are turned into levels by that range. It should clip few of
their values, and keep their contrast.
"""

from __future__ import annotations

import math
from collections import defaultdict
from contextlib import suppress
from typing import NamedTuple, Sequence

import numpy as np

from yolo_data.config import Settings
from yolo_data.errors import DataError, ignoring_bad_input, warn
from yolo_data.imaging.decoding import header_in
from yolo_data.imaging.value_samples import ValueSample, whole_range
from yolo_data.index import Index
from yolo_data.index.parts import Part
from yolo_data.layout.levels import WHOLE_TYPE, Levels
from yolo_data.reading.bands import (
    measure_deep_images,
    measure_image,
    notes_on_clipping,
    positions_to_probe,
)
from yolo_data.reading.discovery.splits import MissingSplitError
from yolo_data.reading.finding import Data, find_source, read_context
from yolo_data.reading.from_records.images import Records
from yolo_data.reading.reader import read_part, read_split
from yolo_data.storage.files import Storage, watching
from yolo_data.support.log import inform

Datasets = Sequence[Sequence[ValueSample]]  # For each dataset, a few of its deep images.
_KEY = "dataset.value_range"
_CHOICES = f"Set {_KEY} to image, which stretches each image by its own values"

_IMAGES_PER_OUTLIER = 32
_SENSOR_TOPS = (255, 1023, 4095, 16383)  # Of 8, 10, 12 and 14 bits.
_FEWEST_LEVELS = 16  # Of 256. An image that keeps fewer has lost its contrast.


class _Measured(NamedTuple):
    """The values of a few deep images of one dataset."""

    samples: Sequence[ValueSample]
    is_train: bool  # Whether they are known to come from a train split.


def with_value_range(settings: Settings, index: Index, data: Data, is_training: bool) -> Settings:
    """Give deep images a range, unless the user has set one.

    It comes from each dataset's train split as that was read, so no choice of images, classes or
    tiles changes it, and the two sides of `split` share it.
    """
    if settings.dataset.value_range:
        return settings
    parts = index.parts
    unread = {part: _samples_of_unread_records(part) for part in parts}
    if not any(part.value_samples or unread[part] for part in parts):
        # Deep images go unmeasured if they need the `tiff` extra. This raises that error.
        measure_deep_images(index.whole, Storage())
        return settings
    with watching(settings.dataset.storage_timeout) as storage:
        if isinstance(data, (list, tuple)) and len(data) > 1 and not is_training:
            with suppress(MissingSplitError):  # Some of the mix's datasets may have no val.
                parts = read_split(data, "train", settings.dataset, storage).parts
        measured = [_measure_train_split(part, unread.get(part, ()), storage) for part in parts]
    datasets = [each.samples for each in measured]
    is_from_train = all(each.is_train for each in measured)
    if not any(datasets):  # Train has only 8 bits.
        datasets = [part.value_samples for part in index.parts]
        is_from_train = False

    # Without ends, each image has the whole range of its type.
    ends = () if _whole_types_suffice(datasets) else range_holding(datasets)
    _refuse_lost_contrast(datasets, ends, settings)
    if not ends:
        return settings.changed({_KEY: WHOLE_TYPE})
    _refuse_if_8_bits_change(index.whole, ends)
    for note in notes_on_clipping(index, ends):
        warn(f"{note}. {note.remedy}")
    if is_training or is_from_train:
        inform(f"{_KEY} is {list(ends)}, which holds the values of the training images.")
    else:
        inform(
            f"{_KEY} is {list(ends)}, which holds the values of this dataset. For a model that was "
            "trained on another, set that key to the range of its training."
        )
    return settings.changed({_KEY: ends})


def _measure_train_split(
    part: Part, of_unread_records: Sequence[ValueSample], storage: Storage
) -> _Measured:
    """Return the samples of the train split of a part's dataset, or else the part's."""
    if part.request is None:
        return _Measured([*part.value_samples, *of_unread_records], is_train=False)
    dataset = part.request.dataset
    request = part.request._replace(split="train", task=dataset.shapes_for(True))
    try:
        (train,) = read_part(request, storage).parts
    except MissingSplitError:
        return _Measured(part.value_samples, is_train=False)
    except DataError as error:
        raise DataError(
            "Deep images take their range of values from the train split, which cannot be read. "
            f"To do without it, set {_KEY} to the range of the training. {error}"
        ) from None
    if train.role != "train":  # The user named one split's folder or file. Look around it.
        with ignoring_bad_input(), read_context(storage, dataset) as context:
            if not find_source(context, part.root, "train").is_whole:
                (train,) = read_part(request._replace(path=part.root), storage).parts
    return _Measured(train.value_samples, is_train=train.origin != part.origin)


def _samples_of_unread_records(part: Part) -> list[ValueSample]:
    """Measure the records that the scan did not open, if the first of them is deep."""
    records = part.containers[0] if part.containers else None
    if not isinstance(records, Records) or not records.stated_sizes:
        return []
    positions = list(records.stated_sizes)
    first = records.images[positions[0]]
    if isinstance(first, str) and first.lower().endswith((".jpg", ".jpeg")):
        return []

    def read(position: int) -> bytes:
        return records.read([position], [0], Storage())[0]

    with suppress(OSError):
        header = header_in(read(positions[0]))
        if header and not header.is_deep:
            return []
    sizes = np.array(list(records.stated_sizes.values()))
    chosen = [positions[n] for n in positions_to_probe(sizes)]
    return list(filter(None, (measure_image(read, n, f"record {n}") for n in chosen)))


def _refuse_lost_contrast(datasets: Datasets, ends: Sequence[float], settings: Settings) -> None:
    """Refuse a range that would leave most images of a dataset, or one band, with few levels."""
    value = list(ends) if ends else WHOLE_TYPE
    for samples in datasets:
        if loss := describe_lost_contrast(samples, ends):
            raise DataError(
                f"The images differ too much for one range of values: {loss}. {_CHOICES}. If the "
                f"values themselves matter, set it to {value}."
            )
    if settings.model.uint_io and settings.model.input_channels not in (1, 3):
        for samples in datasets:
            if loss := _describe_flat_band(samples, ends):
                raise DataError(
                    f"The bands differ too much for one range in 8 bits: {loss}. Set model.uint_io "
                    "to false and model.precision to single, which keep all levels. Or set "
                    f"{_KEY} to {value} to accept the loss."
                )


def _refuse_if_8_bits_change(index: Index, ends: tuple[float, ...]) -> None:
    counts, _, are_deep = index.bands.T
    shallow = np.flatnonzero((counts > 0) & (are_deep == 0))
    if len(shallow) and ends != (0, 255) and Levels(ends).changes_8_bits:
        raise DataError(
            f"The deep images need the range {list(ends)}, which would spoil the 8-bit ones, such "
            f"as {index.path(shallow[0])}. {_CHOICES}, or to {WHOLE_TYPE}, which gives each the "
            "whole range of its type."
        )


def _whole_types_suffice(datasets: Datasets) -> bool:
    """Tell whether the whole range of each type clips nothing, and keeps half of the levels."""
    for dtype in {sample.dtype for samples in datasets for sample in samples}:
        of_type = [[each for each in samples if each.dtype == dtype] for samples in datasets]
        low, high = _extent(of_type)
        floor, ceiling = whole_range(dtype)
        is_narrow = 0 < high - low < (ceiling - floor) / 2
        if is_narrow or low < floor or high > ceiling:
            return False
    return True


def range_holding(datasets: Datasets) -> tuple[float, float]:
    """Return round ends around the values of some datasets, of which one at least has samples."""
    low, high = _extent(datasets)
    if low == high:  # Every image is blank.
        low, high = min(low, 0), max(high, 1)
    for top in _SENSOR_TOPS:
        if low >= 0 and high <= top and high - low >= 0.75 * top:
            return 0, top
    # Round outwards, to three significant digits of the span.
    digits = 2 - math.floor(math.log10(high - low))
    if all(np.dtype(sample.dtype).kind != "f" for samples in datasets for sample in samples):
        digits = min(digits, 0)
    unit = 10.0**-digits
    floor, ceiling = math.floor(low / unit) * unit, math.ceil(high / unit) * unit
    ends = round(floor, digits), round(ceiling, digits)
    low, high = (int(end) if end.is_integer() else end for end in ends)
    return low, high


def describe_lost_contrast(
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


def _describe_flat_band(samples: Sequence[ValueSample], ends: Sequence[float]) -> str | None:
    """Describe the loss, if one band keeps only a few of 256 levels in most images."""
    losses: dict[int, list[str]] = defaultdict(list)
    for sample in samples:
        floor, ceiling = ends or whole_range(sample.dtype)
        for band, span in enumerate(sample.band_spans, 1):
            levels = math.floor(255 * span / (ceiling - floor)) + 1
            if span and levels < _FEWEST_LEVELS:
                loss = f"band {band} of {sample.path} would keep {levels} of 256 levels"
                losses[band].append(loss)
    return next((found[0] for found in losses.values() if len(found) > len(samples) / 2), None)


def _extent(datasets: Datasets) -> tuple[float, float]:
    """Return the lowest and the highest value, less rare outliers that would flatten the others."""
    low, high = math.inf, -math.inf
    for samples in filter(None, datasets):
        lows = sorted(sample.low for sample in samples)
        highs = sorted((sample.high for sample in samples), reverse=True)
        outliers = len(samples) // _IMAGES_PER_OUTLIER
        usual_span = highs[outliers] - lows[outliers]
        if not 0 < 4 * usual_span < highs[0] - lows[0]:
            outliers = 0
        low, high = min(low, lows[outliers]), max(high, highs[outliers])
    return low, high
