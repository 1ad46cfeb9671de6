"""A report for a terminal. The verdict comes last, where it is seen."""

from __future__ import annotations

from collections import Counter
from typing import Iterator

import numpy as np

from yolo_data.check.report import DatasetReport, SplitReport
from yolo_data.check.statistics import spread_of
from yolo_data.config.settings import unfrozen
from yolo_data.index import contents
from yolo_data.support.wording import capitalised, counted, printable

_MOST_LINES = 10
_MOST_CLASSES = 100


def as_text(report: DatasetReport) -> str:
    lines = [line for split in report.splits for line in _split_lines(split)]
    if report.shared:
        shared = [val + f" = {train}" * (train != val) for train, val in report.shared]
        lines.append(
            f"Train and val share {counted(len(shared), 'image')}. Remove each from one split."
        )
        lines += [*_cut(shared, "  "), ""]
    for leak in report.leaks:
        lines.append(f"{leak.title}. {leak.remedy}")
        lines += [*_cut([f"{second} ~ {first}" for first, second in leak.pairs], "  "), ""]
    lines += [f"ignored: {message}" for message in report.ignored]
    lines += [f"warning: {warning}" for warning in report.warnings]
    lines += [f"error: {error}" for error in report.errors]
    failing = {finding.kind for finding in report.findings if report.level_of(finding) == "error"}
    if failing:
        lines.append(f"To accept these errors, add --ignore {','.join(sorted(failing))}")
    return "\n".join(map(printable, [*lines, verdict(report)]))


def verdict(report: DatasetReport) -> str:
    outcome = "Failed" if report.errors else "Passed"
    scope = (
        "The pixels of all images were checked."
        if report.is_deep
        else "Add --deep to decode every image too."
    )
    counts = counted(len(report.errors), "error"), counted(len(report.warnings), "warning")
    return f"{outcome}, with {' and '.join(counts)}. {scope}"


def figures(split: SplitReport) -> dict[str, str]:
    index, statistics = split.index, split.statistics
    found = {
        "Source": index.origin,
        "Contents": contents(index),
        f"Boxes per {'tile' if index.tiling else 'image'}": _spread(statistics.boxes_per_image),
        f"Box size at {split.recipe.size.label} px": _spread(
            statistics.box_sizes, " (the square root of the area)"
        ),
        "Boxes per sample": _on_the_limit(split),
    }
    if split.suggested_range:
        ends = "[{:.10g}, {:.10g}]".format(*split.suggested_range)
        found["Values"] = f"Nearly all lie in {ends}."
        if split.value_range:
            found["Values"] += f" dataset.value_range is {unfrozen(split.value_range)}."
    return found


def _on_the_limit(split: SplitReport) -> str:
    needed, limit = split.max_bbox_needed, split.recipe.max_bbox
    count = len(split.statistics.boxes_per_sample)
    kind = "simulated sample" if split.recipe.augmentation else "sample"
    return (
        f"The busiest of {counted(count, kind)} had {counted(needed, 'box')}, so the limit of "
        f"{limit} is {'enough' if needed <= limit else 'too low'}. In the worst case, a sample "
        f"could have {split.statistics.most_possible}."
    )


def _split_lines(split: SplitReport) -> Iterator[str]:
    yield split.name
    for title, text in figures(split).items():
        yield f"  {title + ':':<22}{text}"
    counts = zip(split.index.names[:_MOST_CLASSES], split.statistics.class_counts)
    cells = [f"{count:>7} {name:<17}" for name, count in counts]
    yield "  Boxes per class:"
    yield from ("".join(cells[start : start + 4]).rstrip() for start in range(0, len(cells), 4))
    yield from _rest(len(split.index.names) - _MOST_CLASSES, "    ")
    for kind, notes in split.notes.items():
        yield from ("", f"  {capitalised(kind.happened(len(notes)))}. {kind.remedy}")
        yield from _cut([note.place + f": {note.detail}" * bool(note.detail) for note in notes])
    if filtered := split.filtered_boxes():
        yield from ("", f"  The box filter always drops {counted(len(filtered), 'box')}.")
        alike = Counter(f"{box.image}: {box.class_name}, {box.reason}" for box in filtered)
        yield from _cut([line + f" ({n} times)" * (n > 1) for line, n in alike.items()])
    yield ""


def _cut(lines: list[str], indent: str = "    ") -> list[str]:
    return [indent + line for line in lines[:_MOST_LINES]] + _rest(len(lines) - _MOST_LINES, indent)


def _rest(count: int, indent: str) -> list[str]:
    return [f"{indent}... and {count} more, which --json lists."] * (count > 0)


def _spread(values: np.ndarray, meaning: str = "") -> str:
    if not len(values):
        return "none"
    low, p5, median, p95, high = (f"{value:.0f}" for value in spread_of(values).values())
    return f"median {median}, range {low} to {high}, and 90% from {p5} to {p95}{meaning}"
