"""A report as text for a terminal, and as JSON for programs."""

from __future__ import annotations

from collections import Counter
from typing import Any, Iterator

from yolo_data.check.leaks import LeakKind
from yolo_data.check.report import DatasetReport, SplitReport, name_of
from yolo_data.check.statistics import spread_of
from yolo_data.redaction import redacted_values
from yolo_data.support.wording import capitalised, counted, printable

JSON_VERSION = 1
_MOST_LINES = 10
_MOST_CLASSES = 100


def as_text(report: DatasetReport) -> str:
    """Return the text for a terminal. The verdict comes last, where it is seen."""
    lines = [line for split in report.splits for line in _split_lines(split)]
    if report.shared:
        shared = [val if train == val else f"{val} = {train}" for train, val in report.shared]
        lines.append(
            f"Train and val share {counted(len(shared), 'image')}. Remove each from one split."
        )
        lines += [*_first_lines(shared, "  "), ""]
    for leak in report.leaks:
        lines.append(f"{leak.title}. {leak.remedy}")
        lines += [*_first_lines([f"{second} ~ {first}" for first, second in leak.pairs], "  "), ""]
    lines += [f"ignored: {message}" for message in report.ignored]
    lines += [f"warning: {warning}" for warning in report.warnings]
    lines += [f"error: {error}" for error in report.errors]
    failing = {finding.kind for finding in report.findings if report.level_of(finding) == "error"}
    if failing:
        lines.append(f"To accept these errors, add --ignore {','.join(sorted(failing))}")
    return "\n".join(map(printable, [*lines, report.verdict]))


def as_json(report: DatasetReport) -> dict[str, Any]:
    """Return what `--json` prints. Programs read its keys, so none may be renamed or removed."""
    content = {
        "version": JSON_VERSION,
        "ok": not report.errors,
        "errors": report.errors,
        "warnings": report.warnings,
        "findings": [
            {"kind": finding.kind, "level": report.level_of(finding), "message": finding.message}
            for finding in report.findings
        ],
        "deep": report.is_deep,
        "splits": {split.name: _split_json(split) for split in report.splits},
        "shared_images": [{"train": train, "val": val} for train, val in report.shared],
        **{kind.value: _leaks_json(report, kind) for kind in LeakKind},
    }
    return dict(redacted_values(content))


def _split_lines(split: SplitReport) -> Iterator[str]:
    yield split.name
    for title, text in split.figures().items():
        yield f"  {title + ':':<22}{text}"
    yield "  Boxes per class:"
    names = split.index.names
    counts = zip(names[:_MOST_CLASSES], split.statistics.class_counts)
    entries = [f"{count:>7} {name:<17}" for name, count in counts]
    for start in range(0, len(entries), 4):
        yield "".join(entries[start : start + 4]).rstrip()
    if len(names) > _MOST_CLASSES:
        yield f"    {_and_more(len(names) - _MOST_CLASSES)}"
    for kind, notes in split.notes.items():
        yield ""
        yield f"  {capitalised(kind.happened(len(notes)))}. {kind.remedy}"
        lines = [
            f"{note.location}: {note.detail}" if note.detail else note.location for note in notes
        ]
        yield from _first_lines(lines)
    if filtered := split.filtered_boxes():
        yield ""
        yield f"  The box filter always drops {counted(len(filtered), 'box')}."
        alike = Counter(f"{box.image}: {box.class_name}, {box.reason}" for box in filtered)
        lines = [f"{line} ({count} times)" if count > 1 else line for line, count in alike.items()]
        yield from _first_lines(lines)
    yield ""


def _first_lines(lines: list[str], indent: str = "    ") -> list[str]:
    if len(lines) > _MOST_LINES:
        lines = [*lines[:_MOST_LINES], _and_more(len(lines) - _MOST_LINES)]
    return [indent + line for line in lines]


def _and_more(count: int) -> str:
    return f"... and {count} more, which --json lists."


def _leaks_json(report: DatasetReport, kind: LeakKind) -> list[dict[str, str]]:
    return [
        {leak.first_split: first, leak.second_split: second}
        for leak in report.leaks
        if leak.kind is kind
        for first, second in leak.pairs
    ]


def _split_json(split: SplitReport) -> dict[str, Any]:
    index, statistics = split.index, split.statistics
    counts = zip(index.names, statistics.class_counts.tolist())
    return {
        "source": index.origin,
        "images": len(index),
        "boxes": len(index.box_rows),
        "polygons": index.polygon_count,
        "classes": [{"name": name, "boxes": count} for name, count in counts],
        "boxes_per_image": spread_of(statistics.boxes_per_image),
        "box_size_px": spread_of(statistics.box_sizes),
        "max_bbox": {
            "configured": split.recipe.max_bbox,
            "needed": split.max_bbox_needed,
            "upper_bound": statistics.most_possible,
            "samples_planned": len(statistics.boxes_per_sample),
        },
        "suggested_value_range": split.suggested_range,
        "filtered_boxes": [
            {"image": box.image, "class": box.class_name, "reason": box.reason}
            for box in split.filtered_boxes()
        ],
        "notes": [
            {
                "kind": name_of(kind),
                "file": note.path,
                "line": note.line or None,
                "image": note.image or None,
                "detail": note.detail,
                "reason": kind.reason,
                "remedy": kind.remedy,
            }
            for kind, notes in split.notes.items()
            for note in notes
        ],
    }
