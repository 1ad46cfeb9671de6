"""A report as JSON. Programs read these keys, so none may be renamed or removed."""

from __future__ import annotations

from typing import Any

from yolo_data.check.leaks import LeakKind
from yolo_data.check.report import DatasetReport, SplitReport
from yolo_data.check.statistics import spread_of
from yolo_data.redaction import redacted_values

FORMAT_VERSION = 1


def as_json(report: DatasetReport) -> dict[str, Any]:
    content = {
        "version": FORMAT_VERSION,
        "ok": not report.errors,
        "errors": report.errors,
        "warnings": report.warnings,
        "findings": [
            {"kind": finding.kind, "level": report.level_of(finding), "message": finding.message}
            for finding in report.findings
        ],
        "deep": report.is_deep,
        "splits": {split.name: _split(split) for split in report.splits},
        "shared_images": [{"train": train, "val": val} for train, val in report.shared],
        **{kind.value: _leaked_pairs(report, kind) for kind in LeakKind},
    }
    return dict(redacted_values(content))


def _leaked_pairs(report: DatasetReport, kind: LeakKind) -> list[dict[str, str]]:
    return [
        {leak.first_split: first, leak.second_split: second}
        for leak in report.leaks
        if leak.kind is kind
        for first, second in leak.pairs
    ]


def _split(split: SplitReport) -> dict[str, Any]:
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
                "kind": kind.name.lower(),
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
