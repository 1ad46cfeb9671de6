"""All that a check finds, and its verdict."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from typing import Iterator, NamedTuple, Sequence

import numpy as np

from yolo_data.check import findings as kinds
from yolo_data.check.coinciding import coinciding_boxes
from yolo_data.check.files import undecodable_images
from yolo_data.check.findings import Finding, name_of
from yolo_data.check.leaks import Leak, LeakKind, leaks_between
from yolo_data.check.statistics import BoxStatistics, box_statistics
from yolo_data.config import Settings
from yolo_data.errors import DataError
from yolo_data.index import Index, has_polygons_as_boxes, polygons_as_boxes, shared_images
from yolo_data.index.notes import OF_A_SPLIT, Kind, Loss, Note
from yolo_data.layout.levels import ValueRange
from yolo_data.plan import Recipe
from yolo_data.plan.lost_objects import lost_objects
from yolo_data.plan.settling import settled
from yolo_data.reading import WHOLE, Data, read_splits
from yolo_data.reading.bands import with_notes_for
from yolo_data.reading.value_range import range_holding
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
    findings: list[Finding]
    ignored_kinds: frozenset[str]

    def level_of(self, finding: Finding) -> str:
        if finding.kind in self.ignored_kinds:
            return "ignored"
        return "error" if finding.is_error else "warning"

    @property
    def errors(self) -> list[str]:
        """Any of these fails the check."""
        return self._messages("error")

    @property
    def warnings(self) -> list[str]:
        return self._messages("warning")

    @property
    def ignored(self) -> list[str]:
        return self._messages("ignored")

    def _messages(self, level: str) -> list[str]:
        return [finding.message for finding in self.findings if self.level_of(finding) == level]


def _in_whole(box: Sequence[float], index: Index, tile: int) -> list[float]:
    parent, (x0, y0, x1, y1) = index.window(tile)
    pixels = np.multiply(box, [x1 - x0, y1 - y0] * 2) + np.array([x0, y0, 0, 0])
    return (pixels / np.tile(index.whole.image_wh[parent], 2)).tolist()


def check_dataset(
    data: Data, settings: Settings, is_deep: bool, ignored_kinds: frozenset[str] = frozenset()
) -> DatasetReport:
    indexes, absences = read_splits(data, settings.dataset)
    return check_indexes(indexes, absences, data, settings, is_deep, ignored_kinds)


def check_indexes(
    indexes: dict[str, Index],
    absences: Sequence[str],
    data: Data,
    settings: Settings,
    is_deep: bool,
    ignored_kinds: frozenset[str],
) -> DatasetReport:
    """Check the splits of `data`. `absences` say why any of train and val is missing."""
    findings = [Finding(kinds.MISSING_SPLIT, absence) for absence in absences]
    indexes = {name: with_notes_for(index, settings) for name, index in indexes.items()}
    if WHOLE in indexes:  # Train and test mode both read it, and it is checked once.
        indexes = {"train": indexes[WHOLE]}
        is_unsplit = indexes["train"].parts[0].role == "train" and not isinstance(data, Index)
        if len(indexes["train"].box_rows) and is_unsplit:
            message = (
                "The dataset has no splits, so it has no val. Set dataset.val_fraction to make one."
            )
            findings.append(Finding(kinds.MISSING_SPLIT, message))
    splits = []
    for name, notes in _notes_by_split(indexes).items():
        try:
            split_settings = settled(settings, indexes[name], data, name == "train")
        except DataError as refusal:  # A loader would stop here, and the check goes on.
            findings.append(Finding(kinds.REFUSED_CONFIG, f"{name}: {refusal}", is_error=True))
            split_settings = settings
        splits.append(_check_split(name, indexes[name], notes, split_settings, is_deep))
    for split in splits:
        for finding in _findings_in(split, settings.dataset.strict):
            findings.append(finding._replace(message=f"{split.name}: {finding.message}"))
    shared = {
        name: shared_images(indexes["train"].whole, index.whole)
        for name, index in indexes.items()
        if name != "train" and "train" in indexes
    }
    for name, pairs in shared.items():
        if pairs:
            images = counted(len(pairs), "image")
            message = f"{name} shares {images} with train, which inflates its scores."
            if name != "val":  # Those of val have a section of their own.
                message += f" The first is {pairs[0][1]}."
            findings.append(Finding(name_of(Kind.SHARED_IMAGES), message, is_error=True))
    # The search for near copies reads every image, so ignoring them also spares that.
    leaks = list(leaks_between(indexes, LeakKind.NEAR_COPIES.value not in ignored_kinds))
    for leak in leaks:
        # A model never learns from val, so a leak from there into test does far less harm.
        is_error = leak.first_split == "train" or settings.dataset.strict
        message = f"{leak.title}, which inflates its scores."
        findings.append(Finding(leak.kind.value, message, is_error))
    return DatasetReport(splits, shared.get("val", []), leaks, is_deep, findings, ignored_kinds)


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
    notes = notes + coinciding_boxes(index.whole)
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


def _findings_in(split: SplitReport, is_strict: bool) -> Iterator[Finding]:
    statistics = split.statistics
    for kind, notes in split.notes.items():
        is_error = kind.loss is not Loss.NOTHING or (is_strict and kind not in OF_A_SPLIT)
        yield Finding(name_of(kind), f"{kind.happened(len(notes))}.", is_error)
    absent_count = int((statistics.class_counts == 0).sum())
    if not len(split.index.box_rows):
        yield Finding(kinds.NO_BOXES, "there are no boxes.", is_error=split.name == "train")
    elif absent_count:
        message = f"there is no box for {counted(absent_count, 'class')}."
        yield Finding(name_of(Kind.LACKING_CLASS), message)
    if has_polygons_as_boxes(split.index):
        yield Finding(kinds.POLYGONS_AS_BOXES, polygons_as_boxes(split.index))
    if split.max_bbox_needed > split.recipe.max_bbox:
        share = (statistics.boxes_per_sample > split.recipe.max_bbox).mean()
        yield Finding(
            kinds.MAX_BBOX,
            f"{share:.2%} of samples lose boxes. Raise dataset.max_bbox_per_scale from "
            f"{split.recipe.max_bbox} to {split.max_bbox_needed}.",
        )
    for message in lost_objects(split.index, split.recipe):
        yield Finding(kinds.LOST_OBJECTS, message)
    if filtered := len(statistics.too_small) + len(statistics.too_thin):
        yield Finding(
            kinds.FILTERED_BOXES,
            f"the box filter always drops {counted(filtered, 'box')}, whatever the zoom. "
            "Raise model.image_size, set dataset.tile_size, or loosen min_box_side and "
            "max_box_aspect in dataset.train.",
        )
