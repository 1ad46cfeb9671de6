"""Comparing the bands and depth of a dataset's images with what a config asks for."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from yolo_data.config import Settings
from yolo_data.errors import DataError, warn
from yolo_data.index.contrast import images_outside
from yolo_data.index.notes import Kind, Note
from yolo_data.index.record import Index
from yolo_data.index.tiffs import Layout
from yolo_data.support.wording import counted


def bands_fit(counts: Any, layouts: Any, channels: int) -> Any:
    """Grey and RGB turn into each other. Any other number of bands must be the file's own."""
    is_convertible = (layouts != Layout.BANDS) | (counts == 1) | (counts == 3)
    return (counts == channels) | (is_convertible & (channels in (1, 3)))


def with_notes_for(index: Index, settings: Settings) -> Index:
    """Drop the notes on pixels that the config answers, and add those that it causes."""
    whole, channels = index.whole, settings.model.input_channels
    counts, layouts, are_deep = whole.bands.T
    notes = [note for note in index.notes if note.kind is not Kind.BAND_COUNT]
    if settings.dataset.value_range:
        notes = [note for note in notes if note.kind is not Kind.FLATTENED]
        notes += images_outside(whole, np.flatnonzero(are_deep), settings.dataset.value_range)
    if channels > 1 and any(note.kind is Kind.FURTHER_PAGES for note in notes):
        stacks = set(
            map(
                whole.path,
                np.flatnonzero((counts == channels) & (layouts == Layout.PAGES)).tolist(),
            )
        )
        notes = [n for n in notes if n.kind is not Kind.FURTHER_PAGES or n.path not in stacks]
    for image in np.flatnonzero((counts > 0) & ~bands_fit(counts, layouts, channels)).tolist():
        path, detail = whole.path(image), mismatch(counts[image], channels)
        notes.append(Note(Kind.BAND_COUNT, path, detail=detail, image=path))
    return index if tuple(notes) == index.notes else replace(index, notes=tuple(notes))


def mismatch(count: int, channels: int) -> str:
    more = " or more" * (int(count) == 255)  # An index counts no further.
    return f"it has {counted(count, 'band')}{more}, and model.input_channels is {channels}"


def check_pixels(index: Index, settings: Settings) -> None:
    """Refuse or warn of images that a loader cannot show as they are. It reads their notes."""
    unfit = [note for note in index.notes if note.kind is Kind.BAND_COUNT]
    for note in unfit[:1]:
        others = f" The same goes for {counted(len(unfit) - 1, 'other image')}."
        raise DataError(
            f"{note.path} does not fit: {note.detail}.{others * (len(unfit) > 1)} {note.remedy}"
        )
    counts, layouts, are_deep = index.whole.bands.T
    stacks = set(map(index.whole.path, np.flatnonzero(layouts == Layout.PAGES)[:1]))
    for note in [note for note in index.notes if note.kind is Kind.FLATTENED][:1]:
        warn(f"{note}. {note.remedy}")
    for note in [n for n in index.notes if n.kind is Kind.FURTHER_PAGES and n.path in stacks]:
        warn(f"{note}. {note.remedy}")
    low, high = settings.dataset.value_range or (0, 255)
    shallow = np.flatnonzero((counts > 0) & (are_deep == 0))
    if len(shallow) and min(high, 255) - max(low, 0) < (high - low) / 4:
        warn(
            f"dataset.value_range is [{low:g}, {high:g}], which leaves little of the contrast of "
            f"{counted(len(shallow), '8-bit image')}, such as {index.whole.path(shallow[0])}."
        )
