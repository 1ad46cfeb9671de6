"""The records of all that a check has found, and the kinds of finding."""

from __future__ import annotations

import difflib
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Iterable, NamedTuple, Sequence

import numpy as np

from yolo_data.check.leaks import Leak, LeakKind
from yolo_data.check.statistics import BoxStatistics, spread_of
from yolo_data.config.settings import unfrozen
from yolo_data.errors import DataError
from yolo_data.index import Index, describe_contents
from yolo_data.index.notes import Kind, Note
from yolo_data.layout.levels import ValueRange
from yolo_data.plan import Recipe
from yolo_data.support.wording import counted, quoted

# The kinds of finding that are neither a kind of note nor a kind of leak.
MISSING_SPLIT = "missing_split"
REFUSED_CONFIG = "refused_config"
NO_BOXES = "no_boxes"
POLYGONS_AS_BOXES = "polygons_as_boxes"
MAX_BBOX = "max_bbox"
LOST_OBJECTS = "lost_objects"
FILTERED_BOXES = "filtered_boxes"


@dataclass(frozen=True, eq=False)
class DatasetReport:
    splits: list[SplitReport]
    shared: list[tuple[str, str]]  # The paths of a training image and of its twin in val.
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

    @property
    def verdict(self) -> str:
        outcome = "Failed" if self.errors else "Passed"
        errors = counted(len(self.errors), "error")
        warnings = counted(len(self.warnings), "warning")
        if self.is_deep:
            scope = "The pixels of all images were checked."
        else:
            scope = "Add --deep to decode every image too."
        return f"{outcome}, with {errors} and {warnings}. {scope}"

    def _messages(self, level: str) -> list[str]:
        return [finding.message for finding in self.findings if self.level_of(finding) == level]


@dataclass(frozen=True, eq=False)
class SplitReport:
    name: str
    index: Index
    recipe: Recipe
    statistics: BoxStatistics
    notes: dict[Kind, list[Note]]  # The kinds that lose data come first.
    value_range: ValueRange  # The range that a loader would use.
    suggested_range: tuple[float, float] | None  # Holds the values of images of over 8 bits.

    @cached_property
    def image_ids(self) -> dict[str, int]:
        """The position of each whole image in the index, by its path."""
        return {path: image_id for image_id, path in enumerate(self.index.whole.paths())}

    @property
    def max_bbox_needed(self) -> int:
        return int(self.statistics.boxes_per_sample.max(initial=0))

    def filtered_boxes(self) -> list[FilteredBox]:
        groups = {"too small": self.statistics.too_small, "too thin": self.statistics.too_thin}
        index, boxes = self.index, []
        for reason, rows in groups.items():
            for (class_id, *box), tile in zip(index.box_rows[rows].tolist(), index.images_of(rows)):
                name, in_image = index.names[int(class_id)], _box_in_whole_image(box, index, tile)
                boxes.append(FilteredBox(index.path(tile), name, reason, in_image))
        return boxes

    def figures(self) -> dict[str, str]:
        """Return the lines that sum up the split, in the terminal and on the page, by title."""
        index, statistics = self.index, self.statistics
        unit = "tile" if index.tiling else "image"
        sizes = _spread_text(statistics.box_sizes, " (the square root of the area)")
        figures = {
            "Source": index.origin,
            "Contents": describe_contents(index),
            f"Boxes per {unit}": _spread_text(statistics.boxes_per_image),
            f"Box size at {self.recipe.size.label} px": sizes,
            "Boxes per sample": self._max_bbox_text(),
        }
        if self.suggested_range:
            figures["Values"] = "Nearly all lie in [{:.10g}, {:.10g}].".format(
                *self.suggested_range
            )
            if self.value_range:
                figures["Values"] += f" dataset.value_range is {unfrozen(self.value_range)}."
        return figures

    def _max_bbox_text(self) -> str:
        needed, limit = self.max_bbox_needed, self.recipe.max_bbox
        count = len(self.statistics.boxes_per_sample)
        kind = "simulated sample" if self.recipe.augmentation else "sample"
        return (
            f"The busiest of {counted(count, kind)} had {counted(needed, 'box')}, so the limit of "
            f"{limit} is {'enough' if needed <= limit else 'too low'}. In the worst case, a sample "
            f"could have {self.statistics.most_possible}."
        )


class Finding(NamedTuple):
    """One sentence of the verdict. `--ignore` lets findings pass by their kind."""

    kind: str
    message: str
    is_error: bool = False


class FilteredBox(NamedTuple):
    """A box that training would drop from every sample, since it is too small or too thin."""

    image: str
    class_name: str
    reason: str
    box: Sequence[float]  # cx, cy, w, h, as fractions of the whole image


def name_of(kind: Kind) -> str:
    """Return the kind of finding for a kind of note."""
    return kind.name.lower()


KINDS = frozenset(
    [
        *map(name_of, Kind),
        *(kind.value for kind in LeakKind),
        *(MISSING_SPLIT, REFUSED_CONFIG, NO_BOXES, POLYGONS_AS_BOXES),
        *(MAX_BBOX, LOST_OBJECTS, FILTERED_BOXES),
    ]
)


def parse_kinds(ignore: Any) -> frozenset[str]:
    """Read one kind or several. A misspelt one is refused, or it would silently ignore nothing."""
    if isinstance(ignore, str) or not isinstance(ignore, Iterable):
        ignore = [ignore]
    texts = [name_of(given) if isinstance(given, Kind) else str(given) for given in ignore]
    return frozenset(_parse_kind(word) for text in texts for word in text.split(","))


def _parse_kind(word: str) -> str:
    kind = word.strip().lower().replace("-", "_")
    if kind in KINDS:
        return kind
    if nearest := difflib.get_close_matches(kind, KINDS, n=1):
        hint = f"Did you mean {nearest[0]}?"
    else:
        hint = f"The kinds are {', '.join(sorted(KINDS))}."
    raise DataError(f"{quoted(word)} is not a kind of finding to ignore. {hint}")


def _box_in_whole_image(box: Sequence[float], index: Index, tile: int) -> list[float]:
    """Turn cx, cy, w, h from fractions of a tile into fractions of the tile's image."""
    parent, (x0, y0, x1, y1) = index.window(tile)
    pixels = np.multiply(box, [x1 - x0, y1 - y0] * 2) + np.array([x0, y0, 0, 0])
    return (pixels / np.tile(index.whole.image_wh[parent], 2)).tolist()


def _spread_text(values: np.ndarray, remark: str = "") -> str:
    if not len(values):
        return "none"
    low, p5, median, p95, high = (f"{value:.0f}" for value in spread_of(values).values())
    return f"median {median}, range {low} to {high}, and 90% from {p5} to {p95}{remark}"
