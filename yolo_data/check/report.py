"""All that a check finds, and its verdict."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Sequence

import numpy as np

from yolo_data.batching.levels import ValueRange
from yolo_data.check.files import undecodable_images
from yolo_data.check.leaks import Leak, leaks_between
from yolo_data.check.statistics import BoxStatistics, box_statistics
from yolo_data.config import Settings
from yolo_data.errors import DataError
from yolo_data.index import WHOLE, Data, Index, read_splits
from yolo_data.index.bands import with_notes_for
from yolo_data.index.contrast import range_holding
from yolo_data.index.identical import shared_images
from yolo_data.index.notes import Kind, Loss, Note
from yolo_data.index.summary import has_polygons_as_boxes, polygons_as_boxes
from yolo_data.plan import Recipe
from yolo_data.plan.lost_objects import lost_objects
from yolo_data.plan.settling import settled
from yolo_data.support.wording import counted


class FilteredBox(NamedTuple):
    image: str
    class_name: str
    reason: str
    box: Sequence[float]  # cx, cy, w, h, as fractions


@dataclass(frozen=True, eq=False)
class SplitReport:
    name: str
    index: Index
    recipe: Recipe
    statistics: BoxStatistics
    notes: dict[Kind, list[Note]]  # Those that lose data come first.
    value_range: ValueRange  # That a loader would use.
    suggested_range: tuple[float, float] | None  # That holds this split's own deep images.

    @cached_property
    def image_ids(self) -> dict[str, int]:
        """Each whole image's place, by its path."""
        return {path: image_id for image_id, path in enumerate(self.index.whole.paths())}

    @property
    def max_bbox_needed(self) -> int:
        return int(self.statistics.boxes_per_sample.max(initial=0))

    def filtered_boxes(self) -> list[FilteredBox]:
        groups = {"too small": self.statistics.too_small, "too thin": self.statistics.too_thin}
        index = self.index
        return [
            FilteredBox(
                index.path(image), index.names[int(class_id)], reason, _in_whole(box, index, image)
            )
            for reason, rows in groups.items()
            for (class_id, *box), image in zip(index.box_rows[rows].tolist(), index.images_of(rows))
        ]


@dataclass(frozen=True, eq=False)
class DatasetReport:
    splits: list[SplitReport]
    shared: list[tuple[str, str]]  # A training image, and its twin in val.
    leaks: list[Leak]
    is_deep: bool
    errors: list[str]  # Any of these fails the check.
    warnings: list[str]


def _in_whole(box: Sequence[float], index: Index, tile: int) -> list[float]:
    parent, (x0, y0, x1, y1) = index.window(tile)
    pixels = np.multiply(box, [x1 - x0, y1 - y0] * 2) + np.array([x0, y0, 0, 0])
    return (pixels / np.tile(index.whole.image_wh[parent], 2)).tolist()


def check_dataset(data: Data, settings: Settings, is_deep: bool) -> DatasetReport:
    indexes, warnings = read_splits(data, settings.dataset)
    indexes = {name: with_notes_for(index, settings) for name, index in indexes.items()}
    if WHOLE in indexes:  # Train and test mode both read it, and it is checked once.
        indexes = {"train": indexes[WHOLE]}
        if len(indexes["train"].box_rows) and indexes["train"].parts[0].role == "train":
            warnings.append(
                "The dataset has no splits, so it has no val. Set dataset.val_fraction to make one."
            )
    splits, errors = [], []
    for name, notes in _notes_by_split(indexes).items():
        try:
            split_settings = settled(settings, indexes[name], data, name == "train")
        except DataError as refusal:  # A loader would stop here, and the check goes on.
            errors.append(f"{name}: {refusal}")
            split_settings = settings
        splits.append(_check_split(name, indexes[name], notes, split_settings, is_deep))
    for split in splits:
        _judge(split, errors, warnings, settings.dataset.strict)
    shared = {
        name: shared_images(indexes["train"].whole, index.whole)
        for name, index in indexes.items()
        if name != "train" and "train" in indexes
    }
    for name, pairs in shared.items():
        if pairs:
            errors.append(
                f"{name} shares {counted(len(pairs), 'image')} with train, which inflates its "
                "scores." + f" The first is {pairs[0][1]}." * (name != "val")
            )
    leaks = list(leaks_between(indexes))
    for leak in leaks:
        # A model never learns from val, so a leak from there into test does far less harm.
        is_error = leak.first_split == "train" or settings.dataset.strict
        (errors if is_error else warnings).append(f"{leak.title}, which inflates its scores.")
    return DatasetReport(splits, shared.get("val", []), leaks, is_deep, errors, warnings)


def _notes_by_split(indexes: dict[str, Index]) -> dict[str, list[Note]]:
    """Give a note on an image to the splits that hold it, and any other to the first that has it.

    Shared images have a section of their own.
    """
    seen: set[Note] = set()
    notes = {}
    for name, index in indexes.items():
        paths = set(index.paths())
        notes[name] = [
            note
            for note in index.notes
            if (note.image in paths if note.image else note not in seen)
            and note.kind is not Kind.SHARED_IMAGES
        ]
        seen.update(index.notes)
    return notes


def _check_split(
    name: str, index: Index, notes: list[Note], settings: Settings, is_deep: bool
) -> SplitReport:
    if is_deep:
        notes = notes + undecodable_images(index, settings)
    by_kind = defaultdict(list)
    for note in sorted(notes, key=lambda note: -note.kind.loss.value):
        by_kind[note.kind].append(note)
    recipe = Recipe.from_settings(settings, name == "train")
    samples = [part.value_samples for part in index.parts]
    ranges = (
        settings.dataset.value_range,
        range_holding(samples) if any(samples) else None,
    )
    return SplitReport(name, index, recipe, box_statistics(index, recipe), dict(by_kind), *ranges)


def _judge(split: SplitReport, errors: list[str], warnings: list[str], is_strict: bool) -> None:
    name, statistics = split.name, split.statistics
    for kind, notes in split.notes.items():
        is_error = is_strict or kind.loss is not Loss.NOTHING
        (errors if is_error else warnings).append(f"{name}: {kind.happened(len(notes))}.")
    if not len(split.index.box_rows):
        (errors if name == "train" else warnings).append(f"{name}: there are no boxes.")
    elif absent := int((statistics.class_counts == 0).sum()):
        warnings.append(f"{name}: there is no box for {counted(absent, 'class')}.")
    if has_polygons_as_boxes(split.index):
        warnings.append(f"{name}: {polygons_as_boxes(split.index)}")
    if split.max_bbox_needed > split.recipe.max_bbox:
        share = (statistics.boxes_per_sample > split.recipe.max_bbox).mean()
        warnings.append(
            f"{name}: {share:.2%} of samples lose boxes. Raise dataset.max_bbox_per_scale from "
            f"{split.recipe.max_bbox} to {split.max_bbox_needed}."
        )
    warnings += [f"{name}: {message}" for message in lost_objects(split.index, split.recipe)]
    if filtered := len(statistics.too_small) + len(statistics.too_thin):
        warnings.append(
            f"{name}: the box filter always drops {counted(filtered, 'box')}, whatever the zoom. "
            "Raise model.image_size, set dataset.tile_size, or loosen min_box_side and "
            "max_box_aspect in dataset.train."
        )
