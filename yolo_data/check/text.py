"""A report for a terminal. The verdict comes last, where it is seen."""

from __future__ import annotations

from typing import Iterator

import numpy as np

from yolo_data.check.report import DatasetReport, SplitReport
from yolo_data.check.statistics import spread_of
from yolo_data.index.summary import contents
from yolo_data.support.wording import counted, printable


def as_text(report: DatasetReport) -> str:
    lines = [line for split in report.splits for line in _split_lines(split)]
    if report.shared:
        lines += [f"In both train and val ({len(report.shared)}). Remove each from one split."]
        lines += [f"  {val}" + f" = {train}" * (train != val) for train, val in report.shared] + [
            ""
        ]
    lines += [f"warning: {warning}" for warning in report.warnings]
    lines += [f"error: {error}" for error in report.errors]
    return "\n".join(map(printable, [*lines, verdict(report)]))


def verdict(report: DatasetReport) -> str:
    outcome = "Failed" if report.errors else "Passed"
    scope = "Every image was decoded." if report.is_deep else "--deep also decodes every image."
    counts = counted(len(report.errors), "error"), counted(len(report.warnings), "warning")
    return f"{outcome}, with {' and '.join(counts)}. {scope}"


def figures(split: SplitReport) -> dict[str, str]:
    index, statistics = split.index, split.statistics
    return {
        "Source": index.origin,
        "Holds": contents(index),
        "Boxes an image": _spread(statistics.boxes_per_image),
        f"Box size at {split.recipe.size.label} px": _spread(statistics.box_sizes),
        "max_bbox": f"is {split.recipe.max_bbox}; {len(statistics.boxes_per_sample)} planned "
        f"samples needed {split.max_bbox_needed}, and none can exceed {statistics.most_possible}",
    }


def _split_lines(split: SplitReport) -> Iterator[str]:
    yield split.name
    for title, text in figures(split).items():
        yield f"  {title + ':':<22}{text}"
    counts = zip(split.index.names, split.statistics.class_counts)
    cells = [f"{count:>7} {name:<17}" for name, count in counts]
    yield "  Boxes of each class:"
    yield from ("".join(cells[start : start + 4]).rstrip() for start in range(0, len(cells), 4))
    for kind, notes in split.notes.items():
        yield from ("", f"  {len(notes)} x {kind.reason}. {kind.remedy}")
        yield from (f"    {note.place}" + f": {note.detail}" * bool(note.detail) for note in notes)
    if filtered := split.filtered_boxes():
        yield from ("", f"  {len(filtered)} x box that the filter always drops.")
        yield from (f"    {image}: {name}, {reason}" for image, name, reason in filtered)
    yield ""


def _spread(values: np.ndarray) -> str:
    return ", ".join(f"{name} {value:g}" for name, value in spread_of(values).items())
