"""A picture of a batch, with its boxes, shapes and class names."""

from __future__ import annotations

import itertools
import math
from operator import itemgetter
from typing import Iterator, NamedTuple, Sequence

import numpy as np
import torch
from PIL import Image, ImageChops, ImageDraw, ImageFilter

from yolo_data.batch.conversion import as_levels
from yolo_data.batch.fields import BatchFields, map_tensors
from yolo_data.batch.framing import keypoints_in_pixels, oriented_corners
from yolo_data.batch.masks import real_masks
from yolo_data.imaging.overlays import (
    colour_of,
    draw_box,
    draw_keypoints,
    draw_polygon,
    font_of_size,
    write_name,
)
from yolo_data.support.wording import printable

_GAP = 6
# Maps a blurred mask to how much of the picture shows through it, of 255. Only its inside is 255.
_INTERIOR_TRANSPARENCY = [0] * 255 + [150]


class ShownImage(NamedTuple):
    """The file of one cell of a sample, and the middle of its visible part, in fractions."""

    path: str
    x: float
    y: float


def draw_sheet(
    batches: Sequence[BatchFields],
    names: Sequence[str],
    count: int = 16,
    cells: Sequence[Sequence[ShownImage]] = (),
) -> Image.Image:
    """Lay out the first `count` samples that are not fillers, exactly as a model gets them.

    With `cells`, each sample's files are named below it.
    """
    samples = (sample for batch in batches for sample in _pictures(batch, names))
    pictures = list(itertools.islice(samples, count))
    if cells:
        line_count = max(map(len, cells))
        pictures = [_captioned(*pair, line_count) for pair in zip(pictures, cells)]
    columns = math.ceil(math.sqrt(len(pictures)))
    rows = math.ceil(len(pictures) / columns)
    across, down = pictures[0].width + _GAP, pictures[0].height + _GAP
    sheet = Image.new("RGB", (columns * across - _GAP, rows * down - _GAP), "white")
    for number, picture in enumerate(pictures):
        sheet.paste(picture, (number % columns * across, number // columns * down))
    return sheet


def _pictures(batch: BatchFields, names: Sequence[str]) -> Iterator[Image.Image]:
    batch = map_tensors(batch, lambda tensor: tensor.cpu())
    for row in torch.nonzero(batch.indices >= 0).flatten().tolist():
        yield _picture(map_tensors(batch, itemgetter(slice(row, row + 1))), names)


def _picture(sample: BatchFields, names: Sequence[str]) -> Image.Image:
    """Draw a batch of one."""
    picture, classes = _as_picture(as_levels(sample)[0]), sample.classes()[sample.mask()].tolist()
    if "masks" in sample._fields:
        for class_id, mask in zip(classes, real_masks(sample)[0].numpy()):
            _tint(picture, mask, colour_of(class_id))
    if "oriented" in sample._fields:
        for class_id, points in zip(classes, oriented_corners(sample.oriented[0]).tolist()):
            draw_polygon(picture, points, colour_of(class_id))
            x, y = min(points, key=itemgetter(1))
            write_name(picture, x, y, names[class_id], class_id)
    else:
        for class_id, box in zip(classes, sample.corners()[0].tolist()):
            draw_box(picture, box, names[class_id], class_id)
    if "keypoints" in sample._fields:
        for keypoints in keypoints_in_pixels(sample)[sample.mask()].tolist():
            draw_keypoints(picture, keypoints)
    return picture


def _tint(picture: Image.Image, mask: np.ndarray, colour: tuple[int, ...]) -> None:
    """Colour a mask, with a solid edge that tells touching objects of one class apart."""
    if not mask.any():
        return
    top, rows = _shown_span(mask.max(axis=1), picture.height)
    left, columns = _shown_span(mask.max(axis=0), picture.width)
    shape = Image.fromarray(mask[rows].take(columns, axis=1) * np.uint8(255))
    inner = ImageChops.multiply(
        shape, shape.filter(ImageFilter.BoxBlur(1)).point(_INTERIOR_TRANSPARENCY)
    )
    picture.paste(colour, (left, top), ImageChops.subtract(shape, inner))


def _shown_span(is_used: np.ndarray, length: int) -> tuple[int, np.ndarray]:
    """Find a mask along one side of a picture, with a pixel to spare at each end for its edge.

    Return the first pixel of the picture, and the mask's pixel for each from there on.
    """
    sources = (2 * np.arange(length) + 1) * len(is_used) // (2 * length)
    first, last = np.flatnonzero(is_used)[[0, -1]]
    start, stop = np.searchsorted(sources, [first, last + 1]).tolist()
    start = max(start - 1, 0)
    return start, sources[start : stop + 1]


def _captioned(picture: Image.Image, cells: Sequence[ShownImage], line_count: int) -> Image.Image:
    """Return the picture with its files' names below it, and their numbers on its cells."""
    size = max(max(picture.size) // 40, 10)
    font, step = font_of_size(size), size + size // 3
    page = Image.new("RGB", (picture.width, picture.height + line_count * step + _GAP), "white")
    page.paste(picture)
    canvas = ImageDraw.Draw(page)
    for number, cell in enumerate(cells, 1):
        prefix = f"({number}) " if line_count > 1 else ""
        name = printable(cell.path.rpartition("/")[2])
        while len(name) > 4 and canvas.textlength(prefix + name, font) > picture.width:
            name = f"...{name[4:]}"  # The end of a name tells it from its neighbours.
        canvas.text((0, picture.height + 2 + (number - 1) * step), prefix + name, "black", font)
        if line_count > 1:
            radius = 0.7 * size
            x = min(max(cell.x * picture.width, radius), picture.width - radius)
            y = min(max(cell.y * picture.height, radius), picture.height - radius)
            canvas.ellipse((x - radius, y - radius, x + radius, y + radius), "black", "white")
            canvas.text((x, y), str(number), "white", font, anchor="mm")
    return page


def _as_picture(levels: torch.Tensor) -> Image.Image:
    """Show the first three bands as red, green and blue."""
    planes = [levels[min(band, len(levels) - 1)].numpy() for band in range(3)]
    return Image.merge("RGB", [Image.fromarray(plane) for plane in planes])
