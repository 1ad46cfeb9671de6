"""A report as one HTML page: the verdict, each split and its problems, and then the classes."""

from __future__ import annotations

from typing import Iterator, Mapping, NamedTuple, Sequence
from xml.etree.ElementTree import Element

import numpy as np

from yolo_data.check.class_sections import class_sections
from yolo_data.check.leaks import Leak
from yolo_data.check.markup import bar, image, page, tag
from yolo_data.check.pictures import Pictures
from yolo_data.check.report import DatasetReport, SplitReport
from yolo_data.check.text import figures, verdict
from yolo_data.support.wording import capitalised, counted

_MAX_THUMBNAILS = 12  # For each kind of problem.
_MAX_ROWS = 500  # The JSON report lists everything.


class _Finding(NamedTuple):
    place: str
    detail: str
    image: str
    box: Sequence[float] = ()


def as_html(report: DatasetReport) -> str:
    findings = [tag("li", f"Error: {error}", css="error") for error in report.errors]
    findings += [tag("li", f"Warning: {warning}", css="warning") for warning in report.warnings]
    findings += [tag("li", f"Ignored: {message}") for message in report.ignored]
    content = [
        tag("p", verdict(report), css="verdict error" if report.errors else "verdict"),
        tag("ul", *findings),
    ]
    for split in report.splits:
        content += _split_section(split)
    if report.shared:
        val = next(split for split in report.splits if split.name == "val")
        shared = [_Finding(own, f"= {twin}" * (twin != own), own) for twin, own in report.shared]
        content += [tag("h2", "In both train and val")]
        content += _problem(val, "Remove each from one split.", shared)
    for leak in report.leaks:
        content += _leak_section(leak, {split.name: split for split in report.splits})
    return page("Dataset check", *content, *class_sections(report.splits))


def _split_section(split: SplitReport) -> Iterator[Element]:
    statistics = split.statistics
    yield tag("h2", split.name)
    rows = (tag("tr", tag("th", title), tag("td", text)) for title, text in figures(split).items())
    yield tag("table", *rows, css="figures")
    yield tag(
        "div",
        _plot("Boxes by size in pixels", statistics.box_sizes, split.name),
        _plot("Images by their number of boxes", statistics.boxes_per_image, split.name),
        css="row",
    )
    for kind, notes in split.notes.items():
        yield tag("h3", capitalised(kind.happened(len(notes))))
        findings = [_Finding(note.place, note.detail, note.image, note.box) for note in notes]
        yield from _problem(split, kind.remedy, findings)
    if filtered := split.filtered_boxes():
        yield tag("h3", f"The box filter always drops {counted(len(filtered), 'box')}")
        findings = [
            _Finding(b.image, f"{b.class_name}, {b.reason}", b.image, b.box) for b in filtered
        ]
        yield from _problem(split, "Raise model.image_size, or loosen the filter.", findings)


def _leak_section(leak: Leak, splits: Mapping[str, SplitReport]) -> Iterator[Element]:
    """Show each pair side by side, without boxes, so that the eye can judge it."""
    sides = splits[leak.first_split], splits[leak.second_split]
    pictures = [Pictures(side.index.whole, side.value_range) for side in sides]
    yield tag("h2", leak.title)
    yield tag("p", leak.remedy)
    one_for_each_image = {second: (first, second) for first, second in leak.pairs}
    shown = []
    for paths in list(one_for_each_image.values())[:_MAX_THUMBNAILS]:
        halves = []
        for side, drawer, path in zip(sides, pictures, paths):
            if picture := drawer.plain_thumbnail(side.image_ids[path]):
                caption = tag("figcaption", f"{side.name}: {path.rpartition('/')[2]}")
                halves.append(tag("figure", image(picture, path), caption))
        shown.append(tag("div", *halves, css="pair"))
    yield tag("div", *shown, css="row")
    yield _listing(leak.pairs)


def _problem(split: SplitReport, remedy: str, findings: Sequence[_Finding]) -> Iterator[Element]:
    yield tag("p", remedy)
    yield tag("div", *_thumbnails(split, findings), css="row")
    yield _listing([(finding.place, finding.detail) for finding in findings])


def _listing(lines: Sequence[tuple[str, str]]) -> Element:
    rows = (tag("tr", tag("td", left), tag("td", right)) for left, right in lines[:_MAX_ROWS])
    count = len(lines)
    title = "Where" if count <= _MAX_ROWS else f"The first {_MAX_ROWS} of {count}"
    details = tag("details", tag("summary", title), tag("table", *rows))
    if count <= _MAX_THUMBNAILS:
        details.set("open", "")
    return details


def _thumbnails(split: SplitReport, findings: Sequence[_Finding]) -> Iterator[Element]:
    shown = {(f.image, *f.box): f for f in findings[:_MAX_ROWS] if f.image in split.image_ids}
    pictures = Pictures(split.index.whole, split.value_range)
    for finding in list(shown.values())[:_MAX_THUMBNAILS]:
        if picture := pictures.thumbnail(split.image_ids[finding.image], finding.box):
            name = finding.image.rpartition("/")[2]
            detail = [tag("div", finding.detail, css="error")] if finding.box else []
            caption = tag("figcaption", tag("div", name), *detail)
            yield tag("figure", image(picture, finding.image), caption)


def _plot(title: str, values: np.ndarray, css: str) -> Element:
    """Count values in 0, 1, 2 to 3, 4 to 7, and so on."""
    counts = np.bincount(np.frexp(np.floor(values))[1])
    bins = ["0", "1", *(f"{2 ** (n - 1)} to {2**n - 1}" for n in range(2, len(counts)))]
    rows = [
        tag(
            "tr",
            tag("th", name),
            tag("td", f"{count:,}", css="number"),
            bar(count / max(counts), css),
        )
        for name, count, is_reached in zip(bins, counts, counts.cumsum())
        if is_reached
    ]
    return tag("div", tag("h3", title), tag("table", *rows), css="plot")
