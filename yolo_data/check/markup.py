"""Building a page as a tree that is serialised once, so that no name or path can become markup."""

from __future__ import annotations

import base64
import io
from xml.etree.ElementTree import Element, tostring

from PIL import Image

from yolo_data.support.wording import printable

_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1d2330; background: #fff;
       max-width: 1100px; margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere }
h2 { border-bottom: 1px solid #ccd; margin-top: 2.5rem }
table { border-collapse: collapse } th { font-weight: 600 }
th, td { text-align: left; vertical-align: top; padding: 2px 14px 2px 0 }
.figures th, .number { white-space: nowrap }
.number { text-align: right; font-variant-numeric: tabular-nums }
.verdict { padding: 10px 14px; border-radius: 6px; font-weight: 600; background: #e4f3e6 }
.verdict.error { background: #fbe7e5 }
.error { color: #b3261e } .warning { color: #7a5200 } .quiet { color: #5b6272; font-size: 13px }
.row { display: flex; flex-wrap: wrap; gap: 8px 24px; align-items: flex-start }
.plot { flex: 1 1 300px; font-size: 13px } .plot table, .shares table { width: 100% }
.plot th { font-weight: 400; width: 30% } .plot td:last-child { width: 55% }
.shares { max-height: 560px; overflow-y: auto; font-size: 13px }
.shares thead th { position: sticky; top: 0; background: #fff }
.shares tbody th { font-weight: 400; width: 18% } .shares tbody tr:hover { background: #f1f3f8 }
.shares .track { width: 18% } .track { vertical-align: middle }
.bar { background: #3d6fd1; height: 11px }
.val { background: #e08a2c } .test { background: #7d5bb5 }
.gallery { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(100%, 520px), 1fr));
           gap: 4px 24px }
.gallery h3 { font-size: 14px; margin: 8px 0 2px } .gallery img { margin: 0 3px 0 0; width: 100px }
figure { margin: 0; width: 256px } figcaption { font-size: 12px }
.pair { display: flex; flex-wrap: wrap; gap: 4px; margin-bottom: 8px }
details { margin-top: 8px; font-size: 13px }
"""


def page(title: str, *content: Element) -> str:
    """Return one document that loads nothing and runs nothing."""
    style = Element("style")
    style.text = _STYLE
    head = tag(
        "head",
        Element("meta", charset="utf-8"),
        Element("meta", {"http-equiv": "Content-Security-Policy", "content": _POLICY}),
        Element("meta", name="viewport", content="width=device-width"),
        tag("title", title),
        style,
    )
    root = tag("html", head, tag("body", tag("h1", title), *content))
    root.set("lang", "en")
    return "<!doctype html>\n" + tostring(root, encoding="unicode", method="html")


def tag(name: str, *children: Element | str, css: str = "") -> Element:
    """Make an element that holds either text or other elements."""
    element = Element(name, {"class": css} if css else {})
    element.text = printable("".join(child for child in children if isinstance(child, str)))
    element.extend([child for child in children if not isinstance(child, str)])
    return element


def bar(share: float, css: str = "") -> Element:
    """Make a table cell with a bar that fills some share of it."""
    style = f"width: {100 * share:.1f}%"
    return tag("td", Element("div", {"class": f"bar {css}", "style": style}), css="track")


def image(picture: Image.Image, title: str) -> Element:
    jpeg = io.BytesIO()
    picture.save(jpeg, "JPEG", quality=85, subsampling=0)  # Thin coloured lines need full chroma.
    source = f"data:image/jpeg;base64,{base64.b64encode(jpeg.getvalue()).decode()}"
    return Element("img", src=source, alt=printable(title), title=printable(title))
