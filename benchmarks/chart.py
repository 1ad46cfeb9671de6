"""Draw `docs/images/performance.svg` from the first table of the page on performance.

versus_ultralytics.py prints that table.
"""

from pathlib import Path
from xml.sax.saxutils import escape

DOCS = Path(__file__).parent.parent / "docs"
LEFT, BAR_WIDTH, ROW_HEIGHT = 250, 340, 56
SERIES = (("yolo_data", "#3d6fd1"), ("Ultralytics", "#9aa3b2"))


def table_rows():
    table = (DOCS / "performance.md").read_text().split("\n|", 1)[1].split("\n\n")[0]
    for line in table.splitlines()[2:]:
        work, *cells = (cell.strip() for cell in line.strip("|").split("|"))
        yield work.replace("`", ""), [float(cell.split()[0].replace(",", "")) for cell in cells[:2]]


def main():
    rows = list(table_rows())
    most = max(max(rates) for _, rates in rows)
    parts = [f'<text x="{LEFT}" y="24" font-weight="bold">images/s, on the same cores</text>']
    for number, (work, rates) in enumerate(rows):
        top = 40 + number * ROW_HEIGHT
        parts.append(
            f'<text x="{LEFT - 10}" y="{top + 25}" text-anchor="end">{escape(work)}</text>'
        )
        for y, rate, (name, colour) in zip((top, top + 22), rates, SERIES):
            width = round(BAR_WIDTH * rate / most)
            parts.append(f'<rect x="{LEFT}" y="{y}" width="{width}" height="20" fill="{colour}"/>')
            parts.append(f'<text x="{LEFT + width + 6}" y="{y + 15}">{rate:,.0f} {name}</text>')
    size = f'width="{LEFT + BAR_WIDTH + 130}" height="{44 + len(rows) * ROW_HEIGHT}"'
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="14">'
    )
    background = '<rect width="100%" height="100%" fill="white"/>'
    (DOCS / "images/performance.svg").write_text("\n".join([head, background, *parts, "</svg>\n"]))


if __name__ == "__main__":
    main()
