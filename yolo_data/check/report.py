"""The result of a check, as text for a terminal and as JSON for programs."""

from __future__ import annotations

from collections import Counter
from typing import Any, Iterator, NamedTuple

from yolo_data.check.leaks import LEAK_KINDS, Leak
from yolo_data.check.page import page_contents
from yolo_data.check.statistics import SplitReport, spread_of
from yolo_data.index.notes import Kind
from yolo_data.redaction import redacted_values
from yolo_data.support.pages import render_page
from yolo_data.support.wording import capitalised, counted, printable

JSON_VERSION = 1
_MOST_LINES = 10
_MOST_CLASSES = 100


class Finding(NamedTuple):
    """One sentence of the verdict. `--ignore` lets findings pass by their kind."""

    kind: str
    message: str
    is_error: bool = False


class Report:
    """What `check` has found. It prints as the command does, and is true if the check passed.

    Attributes:
        ok: Whether there is no error.
        errors: The findings that fail the check, as sentences.
        warnings: The other findings.
        ignored: The findings of the kinds that were to be ignored.
    """

    def __init__(
        self,
        splits: list[SplitReport],
        shared: list[tuple[str, str]],  # The paths of a training image and of its twin in val.
        leaks: list[Leak],
        findings: list[Finding],
        ignored_kinds: frozenset[str],
        is_deep: bool,
    ) -> None:
        self._splits, self._shared, self._leaks = splits, shared, leaks
        self._findings, self._ignored_kinds, self._is_deep = findings, ignored_kinds, is_deep
        self.errors, self.warnings, self.ignored = (
            [finding.message for finding in findings if self._level_of(finding) == level]
            for level in ("error", "warning", "ignored")
        )
        self.ok = not self.errors

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        return f"<Report: {self._verdict()}>"

    def __str__(self) -> str:
        lines = [line for split in self._splits for line in _split_lines(split)]
        if shared := [val if train == val else f"{val} = {train}" for train, val in self._shared]:
            images = counted(len(shared), "image")
            lines.append(f"Train and val share {images}. Remove each from one split.")
            lines += [*_first_lines(shared, "  "), ""]
        for leak in self._leaks:
            pairs = [f"{second} ~ {first}" for first, second in leak.pairs]
            lines += [f"{leak.title}. {leak.remedy}", *_first_lines(pairs, "  "), ""]
        lines += [f"ignored: {message}" for message in self.ignored]
        lines += [f"warning: {message}" for message in self.warnings]
        lines += [f"error: {message}" for message in self.errors]
        if failing := {each.kind for each in self._findings if self._level_of(each) == "error"}:
            lines.append(f"To accept these errors, add --ignore {','.join(sorted(failing))}")
        lines.append(self._verdict())  # It comes last, where it is seen.
        return "\n".join(map(printable, lines))

    def as_json(self) -> dict[str, Any]:
        """Return what `--json` prints."""
        content: dict[str, Any] = {  # Programs read these keys, so none may be renamed or removed.
            "version": JSON_VERSION,
            "ok": self.ok,
            "errors": self.errors,
            "warnings": self.warnings,
            "findings": [
                {"kind": finding.kind, "level": self._level_of(finding), "message": finding.message}
                for finding in self._findings
            ],
            "deep": self._is_deep,
            "splits": {split.name: _split_json(split) for split in self._splits},
            "shared_images": [{"train": train, "val": val} for train, val in self._shared],
            **{kind: [] for kind in LEAK_KINDS},
        }
        for leak in self._leaks:
            for first, second in leak.pairs:
                content[leak.kind].append({leak.first_split: first, leak.second_split: second})
        return dict(redacted_values(content))

    def as_html(self) -> str:
        """Return the page that `--html` writes."""
        contents = page_contents(self._splits, self._shared, self._leaks)
        return render_page("check.html", report=self, verdict=self._verdict(), **contents)

    def _level_of(self, finding: Finding) -> str:
        if finding.kind in self._ignored_kinds:
            return "ignored"
        return "error" if finding.is_error else "warning"

    def _verdict(self) -> str:
        outcome = "Passed" if self.ok else "Failed"
        errors = counted(len(self.errors), "error")
        warnings = counted(len(self.warnings), "warning")
        if self._is_deep:
            scope = "The pixels of all images were checked."
        else:
            scope = "Add --deep to decode every image too."
        return f"{outcome}, with {errors} and {warnings}. {scope}"


def name_of(kind: Kind) -> str:
    """Return the kind of finding for a kind of note."""
    return kind.name.lower()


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
