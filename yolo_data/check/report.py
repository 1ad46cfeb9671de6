"""All that a check finds, and its verdict."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from typing import Mapping

import numpy as np

from yolo_data.check.files import shared_images, undecodable_images
from yolo_data.check.statistics import BoxStatistics, box_statistics
from yolo_data.config import Settings
from yolo_data.index import Index, read_unchecked
from yolo_data.index.notes import Kind, Loss, Note
from yolo_data.index.reader import Source
from yolo_data.plan import Recipe
from yolo_data.support.wording import counted


@dataclass(frozen=True, eq=False)
class SplitReport:
    name: str
    index: Index
    recipe: Recipe
    statistics: BoxStatistics
    notes: dict[Kind, list[Note]]  # Those that lose data come first.

    @cached_property
    def image_ids(self) -> dict[str, int]:
        """Each image's place in the index, by its path."""
        return {self.index.path(image_id): image_id for image_id in range(len(self.index))}

    @property
    def max_bbox_needed(self) -> int:
        return int(self.statistics.boxes_per_sample.max(initial=0))

    def filtered_boxes(self) -> list[tuple[str, str, str]]:
        """Return the image, the class name and the reason for each box that the filter drops."""
        groups = {"too small": self.statistics.too_small, "too thin": self.statistics.too_thin}
        index = self.index
        return [
            (index.path(image), index.names[int(index.box_rows[row, 0])], reason)
            for reason, rows in groups.items()
            for row, image in zip(rows, np.searchsorted(index.box_offsets, rows, "right") - 1)
        ]


@dataclass(frozen=True, eq=False)
class DatasetReport:
    splits: list[SplitReport]
    shared: list[tuple[str, str]]  # A training image, and its twin in val.
    is_deep: bool
    errors: list[str]  # Any of these fails the check.
    warnings: list[str]


def check_dataset(
    sources: Mapping[str, Source], absences: list[str], settings: Settings, is_deep: bool
) -> DatasetReport:
    # A dataset without splits serves both modes, and is checked once.
    is_whole = all(source.is_whole for source in sources.values())
    chosen = {"train": sources["train"]} if is_whole else sources
    splits = [_check_split(name, source, settings, is_deep) for name, source in chosen.items()]
    shared = shared_images(*(split.index for split in splits)) if len(splits) == 2 else []
    errors: list[str] = []
    warnings = list(absences)
    for split in splits:
        _judge(split, errors, warnings, settings.dataset.strict)
    if shared:
        errors.append(
            f"val shares {counted(len(shared), 'image')} with train, which inflates its scores."
        )
    return DatasetReport(splits, shared, is_deep, errors, warnings)


def _check_split(name: str, source: Source, settings: Settings, is_deep: bool) -> SplitReport:
    index, recipe = (
        read_unchecked(source, name, settings.dataset),
        Recipe.from_settings(settings, name == "train"),
    )
    notes = list(index.notes)
    if is_deep:
        notes += undecodable_images(index, settings.model.size, settings.model.input_channels)
    by_kind = defaultdict(list)
    for note in sorted(notes, key=lambda note: -note.kind.loss.value):
        by_kind[note.kind].append(note)
    return SplitReport(name, index, recipe, box_statistics(index, recipe), dict(by_kind))


def _judge(split: SplitReport, errors: list[str], warnings: list[str], is_strict: bool) -> None:
    name, statistics = split.name, split.statistics
    for kind, notes in split.notes.items():
        is_error = is_strict or kind.loss is not Loss.NOTHING
        (errors if is_error else warnings).append(f"{name}: {len(notes)} x {kind.reason}.")
    if not len(split.index.box_rows):
        (errors if name == "train" else warnings).append(f"{name}: there are no boxes.")
    elif absent := int((statistics.class_counts == 0).sum()):
        warnings.append(f"{name}: no box for {counted(absent, 'class')}.")
    if split.index.polygon_count:
        warnings.append(
            f"{name}: {split.index.polygon_count} polygon rows were read as boxes. If they are "
            "poses, set kpt_shape in data.yaml."
        )
    if split.max_bbox_needed > split.recipe.max_bbox:
        share = (statistics.boxes_per_sample > split.recipe.max_bbox).mean()
        warnings.append(
            f"{name}: {share:.2%} of samples lose boxes. Raise dataset.max_bbox_per_scale from "
            f"{split.recipe.max_bbox} to {split.max_bbox_needed}."
        )
    if filtered := len(statistics.too_small) + len(statistics.too_thin):
        warnings.append(
            f"{name}: the box filter always drops {counted(filtered, 'box')}. Raise "
            "model.image_size, or loosen min_box_side and max_box_aspect in dataset.train."
        )
