"""A picture of a batch, with its boxes and class names."""

from __future__ import annotations

import colorsys
import itertools
import math
from typing import TYPE_CHECKING, Iterator, NamedTuple, Sequence

import torch
from PIL import Image, ImageDraw, ImageFont

from yolo_data.support.wording import printable

if TYPE_CHECKING:
    from yolo_data.batch import Batch

_MAX_NAME = 60
_GAP = 6
_GOLDEN_RATIO = (5**0.5 - 1) / 2  # Steps of this keep the hues of nearby classes far apart.


class Tile(NamedTuple):
    """One of the images in a sample, and the middle of what shows of it, in fractions."""

    path: str
    x: float
    y: float


def draw_sheet(
    batches: Sequence[Batch],
    names: Sequence[str],
    count: int = 16,
    tiles: Sequence[Sequence[Tile]] = (),
) -> Image.Image:
    """Lay out the first `count` samples that are not fillers, exactly as a model gets them.

    With `tiles`, each sample's files are named below it.
    """
    samples = (sample for batch in batches for sample in _pictures(batch.to("cpu"), names))
    pictures = list(itertools.islice(samples, count))
    if tiles:
        line_count = max(map(len, tiles))
        pictures = [_captioned(*pair, line_count) for pair in zip(pictures, tiles)]
    columns = math.ceil(math.sqrt(len(pictures)))
    rows = math.ceil(len(pictures) / columns)
    across, down = (side + _GAP for side in pictures[0].size)
    sheet = Image.new("RGB", (columns * across - _GAP, rows * down - _GAP), "white")
    for place, picture in enumerate(pictures):
        sheet.paste(picture, (place % columns * across, place // columns * down))
    return sheet


def _pictures(batch: Batch, names: Sequence[str]) -> Iterator[Image.Image]:
    mask, classes, corners = batch.mask(), batch.classes(), batch.corners()
    for row in torch.nonzero(batch.indices >= 0).flatten().tolist():
        picture = _as_picture(batch.images[row])
        boxes = zip(classes[row, mask[row]].tolist(), corners[row, mask[row]].tolist())
        for class_id, box in boxes:
            draw_box(picture, box, names[class_id], class_id)
        yield picture


def _captioned(picture: Image.Image, tiles: Sequence[Tile], line_count: int) -> Image.Image:
    size = max(max(picture.size) // 40, 10)
    font, step = ImageFont.load_default(size), size + size // 3
    page = Image.new("RGB", (picture.width, picture.height + line_count * step + _GAP), "white")
    page.paste(picture)
    canvas = ImageDraw.Draw(page)
    for number, tile in enumerate(tiles, 1):
        prefix = f"{number}. " * (line_count > 1)
        name = printable(tile.path.rpartition("/")[2])
        while len(name) > 4 and canvas.textlength(prefix + name, font) > picture.width:
            name = f"...{name[4:]}"  # The end of a name tells it from its neighbours.
        canvas.text((0, picture.height + 2 + (number - 1) * step), prefix + name, "black", font)
        if line_count > 1:
            radius = 0.7 * size
            x = min(max(tile.x * picture.width, radius), picture.width - radius)
            y = min(max(tile.y * picture.height, radius), picture.height - radius)
            canvas.ellipse((x - radius, y - radius, x + radius, y + radius), "black", "white")
            canvas.text((x, y), str(number), "white", font, anchor="mm")
    return page


def _as_picture(image: torch.Tensor) -> Image.Image:
    levels = (image.float() * 255).round().byte() if image.is_floating_point() else image
    return Image.fromarray(levels.expand(3, -1, -1).permute(1, 2, 0).contiguous().numpy())


def colour_of(class_id: int) -> tuple[int, ...]:
    rgb = colorsys.hsv_to_rgb(class_id * _GOLDEN_RATIO % 1, 0.7, 1)
    return tuple(round(255 * channel) for channel in rgb)


def draw_box(picture: Image.Image, box: Sequence[float], name: str, class_id: int) -> None:
    """Draw x0, y0, x1, y1 in the class's colour, with its name above."""
    canvas, colour, name = ImageDraw.Draw(picture), colour_of(class_id), printable(name)[:_MAX_NAME]
    left, top, right, bottom = map(round, box)
    # Pillow's rectangle includes its last row and column.
    canvas.rectangle((left, top, max(right - 1, left), max(bottom - 1, top)), None, colour, 2)
    font = ImageFont.load_default(max(max(picture.size) // 48, 10))
    _, _, width, height = canvas.textbbox((0, 0), f" {name} ", font)
    x, y = max(min(left, picture.width - width), 0), max(top - height - 2, 0)
    canvas.rectangle((x, y, x + width, y + height + 2), colour)
    canvas.text((x, y), f" {name} ", "black", font)
