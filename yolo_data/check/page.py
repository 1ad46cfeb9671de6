"""A report as one HTML page that loads nothing and runs nothing.

It is built as a tree and serialised once, so that no name or path can become markup.
"""

from __future__ import annotations

import base64
import io
from typing import Iterable, Iterator, Sequence
from xml.etree.ElementTree import Element, tostring

import numpy as np
from PIL import Image

from yolo_data.batching.drawing import draw_box
from yolo_data.batching.letterbox import OutputSize
from yolo_data.check.report import DatasetReport, SplitReport
from yolo_data.check.text import figures, verdict
from yolo_data.pixels import HostDecoder, UndecodableError
from yolo_data.support.wording import printable

_THUMBNAIL_SIZE = 240
_MAX_THUMBNAILS = 12  # For each kind of problem.
_MAX_ROWS = 500  # The text and JSON reports list everything.
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1d2330; background: #fff;
       max-width: 1100px; margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere }
h2 { border-bottom: 1px solid #ccd; margin-top: 2.5rem }
th, td { text-align: left; vertical-align: top; padding: 1px 12px 1px 0 }
th { font-weight: 600 } .figures th { white-space: nowrap }
.error { color: #b3261e } .warning { color: #7a5200 }
.row { display: flex; flex-wrap: wrap; gap: 8px 24px; align-items: flex-start }
.plot { flex: 1 1 300px; max-height: 420px; overflow-y: auto; font-size: 13px }
.plot table { width: 100% } .plot th { font-weight: 400; width: 35% }
.plot td:last-child { width: 50%; vertical-align: middle } .plot td { white-space: nowrap }
.bar { background: #3d6fd1; height: 11px }
figure { margin: 0; width: 240px } figcaption { font-size: 12px }
"""


def as_html(report: DatasetReport) -> str:
    style = Element("style")
    style.text = _STYLE
    head = _tag(
        "head",
        Element("meta", charset="utf-8"),
        Element("meta", {"http-equiv": "Content-Security-Policy", "content": _POLICY}),
        Element("meta", name="viewport", content="width=device-width"),
        _tag("title", "Dataset check"),
        style,
    )
    findings = [_tag("li", f"Error: {error}", css="error") for error in report.errors]
    findings += [_tag("li", f"Warning: {warning}", css="warning") for warning in report.warnings]
    body = _tag(
        "body", _tag("h1", "Dataset check"), _tag("p", verdict(report)), _tag("ul", *findings)
    )
    for split in report.splits:
        body.extend(list(_split_section(split)))
    if report.shared:
        body.append(_tag("h2", "In both train and val"))
        images = [val for _, val in report.shared]
        body.extend(
            list(_problem(report.splits[-1], "Remove each from one split.", report.shared, images))
        )
    page = _tag("html", head, body)
    page.set("lang", "en")
    return "<!doctype html>\n" + tostring(page, encoding="unicode", method="html")


def _split_section(split: SplitReport) -> Iterator[Element]:
    statistics = split.statistics
    yield _tag("h2", split.name)
    rows = (
        _tag("tr", _tag("th", title), _tag("td", text)) for title, text in figures(split).items()
    )
    yield _tag("table", *rows, css="figures")
    commonest = np.argsort(-statistics.class_counts, kind="stable")[:_MAX_ROWS]
    yield _tag(
        "div",
        _plot(
            "Boxes of each class",
            [(split.index.names[i], statistics.class_counts[i]) for i in commonest],
        ),
        _plot("Boxes by size in pixels", _doubling_bins(statistics.box_sizes)),
        _plot("Images by their boxes", _doubling_bins(statistics.boxes_per_image)),
        css="row",
    )
    for kind, notes in split.notes.items():
        yield _tag("h3", f"{len(notes)} x {kind.reason}")
        places = [(note.place, note.detail) for note in notes]
        yield from _problem(split, kind.remedy, places, [note.image for note in notes])
    if filtered := split.filtered_boxes():
        yield _tag("h3", f"{len(filtered)} x box that the filter always drops")
        yield from _problem(split, "", filtered, [image for image, _, _ in filtered])


def _problem(
    split: SplitReport, remedy: str, rows: Sequence[Sequence[str]], images: Iterable[str]
) -> Iterator[Element]:
    yield _tag("p", remedy)
    yield _tag("div", *_thumbnails(split, images), css="row")
    cells = (_tag("tr", *(_tag("td", cell) for cell in row)) for row in rows[:_MAX_ROWS])
    title = "Where" if len(rows) <= _MAX_ROWS else f"The first {_MAX_ROWS} of {len(rows)}"
    details = _tag("details", _tag("summary", title), _tag("table", *cells))
    if len(rows) <= _MAX_THUMBNAILS:
        details.set("open", "")
    yield details


def _thumbnails(split: SplitReport, images: Iterable[str]) -> Iterator[Element]:
    """Draw images as the loader decodes them, with the boxes that it kept."""
    index, wanted = split.index, list(dict.fromkeys(filter(None, images)))[:_MAX_THUMBNAILS]
    decoder = HostDecoder(index, OutputSize(_THUMBNAIL_SIZE, _THUMBNAIL_SIZE), channels=3)
    for image_id in sorted(split.image_ids[path] for path in wanted if path in split.image_ids):
        width, height = decoder.stored_wh[image_id].tolist()
        pixels = np.empty((height, width, 3), np.uint8)
        try:
            decoder.decode(image_id, decoder.read(image_id), pixels.reshape(-1))
        except UndecodableError:
            continue
        picture, jpeg = Image.fromarray(pixels[..., ::-1].copy()), io.BytesIO()
        for class_id, cx, cy, w, h in index.boxes(image_id) * [1, width, height, width, height]:
            corners = (cx - w / 2, cy - h / 2, cx + w / 2, cy + h / 2)
            draw_box(picture, corners, index.names[int(class_id)], int(class_id))
        picture.save(jpeg, "JPEG", quality=85)
        name = printable(index.path(image_id).rpartition("/")[2])
        source = f"data:image/jpeg;base64,{base64.b64encode(jpeg.getvalue()).decode()}"
        yield _tag("figure", Element("img", src=source, alt=name), _tag("figcaption", name))


def _doubling_bins(values: np.ndarray) -> list[tuple[str, int]]:
    """Count values in 0, 1, 2 to 3, 4 to 7, and so on."""
    counts = np.bincount(np.frexp(np.floor(values))[1])
    titles = ["0", "1", *(f"{2 ** (n - 1)} to {2**n - 1}" for n in range(2, len(counts)))]
    return list(zip(titles, counts.tolist()))


def _plot(title: str, counts: Sequence[tuple[str, int]]) -> Element:
    most = max([1, *(count for _, count in counts)])
    rows = []
    for name, count in counts:
        bar = Element("div", {"class": "bar", "style": f"width: {100 * count / most:.1f}%"})
        rows.append(_tag("tr", _tag("th", name), _tag("td", str(count)), _tag("td", bar)))
    return _tag("div", _tag("h3", title), _tag("table", *rows), css="plot")


def _tag(name: str, *children: Element | str, css: str = "") -> Element:
    """Make an element that holds either text or other elements."""
    element = Element(name, {"class": css} if css else {})
    element.text = printable("".join(child for child in children if isinstance(child, str)))
    element.extend([child for child in children if not isinstance(child, str)])
    return element
