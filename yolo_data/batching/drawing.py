"""A picture of a batch, with its boxes, shapes and class names."""

from __future__ import annotations

import colorsys
import itertools
import math
from operator import itemgetter
from typing import TYPE_CHECKING, Any, Iterator, NamedTuple, Sequence

import torch
from PIL import Image, ImageChops, ImageDraw, ImageFilter, ImageFont

from yolo_data.batching.levels import as_levels
from yolo_data.batching.task_methods import keypoints_in_pixels, real_masks
from yolo_data.support.wording import printable

if TYPE_CHECKING:
    from yolo_data.batch import Batch

_MAX_NAME = 60
_GAP = 6
_IF_FULL = [0] * 255 + [150]  # How much of the picture shows through a mask, of 255.
_GOLDEN_RATIO = (5**0.5 - 1) / 2  # Steps of this keep the hues of nearby classes far apart.


class ShownImage(NamedTuple):
    """One of the images in a sample, and the middle of what shows of it, in fractions."""

    path: str
    x: float
    y: float


def draw_sheet(
    batches: Sequence[Batch],
    names: Sequence[str],
    count: int = 16,
    tiles: Sequence[Sequence[ShownImage]] = (),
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


def _pictures(batch: Any, names: Sequence[str]) -> Iterator[Image.Image]:
    mask, classes, corners = batch.mask(), batch.classes(), batch.corners()
    images = as_levels(batch)
    masks = real_masks(batch) if "masks" in batch._fields else None
    for row in torch.nonzero(batch.indices >= 0).flatten().tolist():
        picture, own = _as_picture(images[row]), classes[row, mask[row]].tolist()
        for class_id, pixels in zip(own, () if masks is None else masks[row]):
            _tint(picture, Image.fromarray(pixels.byte().numpy() * 255), colour_of(class_id))
        if "oriented" in batch._fields:
            for class_id, points in zip(own, batch.oriented_corners()[row].tolist()):
                draw_polygon(picture, points, colour_of(class_id))
                x, y = min(points, key=itemgetter(1))
                _write_name(picture, x, y, names[class_id], class_id)
        else:
            for class_id, box in zip(own, corners[row].tolist()):
                draw_box(picture, box, names[class_id], class_id)
        for keypoints in keypoints_in_pixels(batch)[row] if "keypoints" in batch._fields else ():
            draw_keypoints(picture, keypoints.tolist())
        yield picture


def _tint(picture: Image.Image, mask: Image.Image, colour: tuple[int, ...]) -> None:
    """Its edge is solid, so that touching objects of one class can be told apart."""
    mask = mask.resize(picture.size, Image.Resampling.NEAREST)
    inner = ImageChops.multiply(mask, mask.filter(ImageFilter.BoxBlur(1)).point(_IF_FULL))
    picture.paste(colour, mask=ImageChops.subtract(mask, inner))


def draw_polygon(picture: Image.Image, points: Any, colour: Any, width: int = 2) -> None:
    ImageDraw.Draw(picture).line([*map(tuple, points), tuple(points[0])], colour, width)


def draw_keypoints(picture: Image.Image, keypoints: Sequence[Sequence[float]]) -> None:
    """Each number has its colour, so that a wrong flip_idx shows."""
    canvas, radius = ImageDraw.Draw(picture), max(max(picture.size) // 180, 2)
    for number, (x, y, visibility) in enumerate(keypoints):
        if visibility:
            disc = (x - radius, y - radius, x + radius, y + radius)
            canvas.ellipse(disc, colour_of(number), "black")


def _captioned(picture: Image.Image, tiles: Sequence[ShownImage], line_count: int) -> Image.Image:
    size = max(max(picture.size) // 40, 10)
    font, step = ImageFont.load_default(size), size + size // 3
    page = Image.new("RGB", (picture.width, picture.height + line_count * step + _GAP), "white")
    page.paste(picture)
    canvas = ImageDraw.Draw(page)
    for number, tile in enumerate(tiles, 1):
        prefix = f"({number}) " * (line_count > 1)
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


def _as_picture(levels: torch.Tensor) -> Image.Image:
    """Show the first three bands as red, green and blue."""
    shown = [min(band, len(levels) - 1) for band in range(3)]
    return Image.fromarray(levels[shown].permute(1, 2, 0).contiguous().numpy())


def colour_of(class_id: int) -> tuple[int, ...]:
    rgb = colorsys.hsv_to_rgb(class_id * _GOLDEN_RATIO % 1, 0.7, 1)
    return tuple(round(255 * channel) for channel in rgb)


def draw_box(picture: Image.Image, box: Sequence[float], name: str, class_id: int) -> None:
    """Draw x0, y0, x1, y1 in the class's colour, with its name above."""
    left, top, right, bottom = map(round, box)
    # Pillow's rectangle includes its last row and column.
    corners = (left, top, max(right - 1, left), max(bottom - 1, top))
    ImageDraw.Draw(picture).rectangle(corners, None, colour_of(class_id), 2)
    _write_name(picture, left, top, name, class_id)


def _write_name(picture: Image.Image, left: float, top: float, name: str, class_id: int) -> None:
    canvas, colour, name = ImageDraw.Draw(picture), colour_of(class_id), printable(name)[:_MAX_NAME]
    font = ImageFont.load_default(max(max(picture.size) // 48, 10))
    _, _, width, height = canvas.textbbox((0, 0), f" {name} ", font)
    x, y = max(min(left, picture.width - width), 0), max(top - height - 2, 0)
    canvas.rectangle((x, y, x + width, y + height + 2), colour)
    canvas.text((x, y), f" {name} ", "black", font)
