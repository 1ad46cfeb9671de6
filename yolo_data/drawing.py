"""A picture of a batch, with its boxes and class names."""

from __future__ import annotations

import colorsys
import math
from typing import Sequence

import torch
from PIL import Image, ImageDraw, ImageFont

from yolo_data.batch import Batch

_MAX_SAMPLES = 16
_GAP = 6
_GOLDEN_RATIO = (5**0.5 - 1) / 2  # Steps of this keep the hues of nearby classes far apart.


def draw_sheet(batch: Batch, names: Sequence[str]) -> Image.Image:
    """Lay out the first samples that are not fillers, exactly as a model gets them."""
    batch = batch.to("cpu")
    shown = torch.nonzero(batch.indices >= 0).flatten().tolist()[:_MAX_SAMPLES]
    size = batch.images.shape[-1]
    columns = math.ceil(math.sqrt(len(shown)))
    rows = math.ceil(len(shown) / columns)
    pitch = size + _GAP
    sheet = Image.new("RGB", (columns * pitch - _GAP, rows * pitch - _GAP), "white")
    mask, classes, corners = batch.mask(), batch.classes(), batch.corners()
    for place, row in enumerate(shown):
        picture = _as_picture(batch.images[row])
        boxes = zip(classes[row, mask[row]].tolist(), corners[row, mask[row]].tolist())
        for class_id, box in boxes:
            _draw_box(picture, box, names[class_id], _colour(class_id))
        sheet.paste(picture, (place % columns * pitch, place // columns * pitch))
    return sheet


def _as_picture(image: torch.Tensor) -> Image.Image:
    levels = (image.float() * 255).round().byte() if image.is_floating_point() else image
    return Image.fromarray(levels.expand(3, -1, -1).permute(1, 2, 0).contiguous().numpy())


def _colour(class_id: int) -> tuple[int, ...]:
    rgb = colorsys.hsv_to_rgb(class_id * _GOLDEN_RATIO % 1, 0.7, 1)
    return tuple(round(255 * channel) for channel in rgb)


def _draw_box(picture: Image.Image, box: list[float], name: str, colour: tuple[int, ...]) -> None:
    canvas = ImageDraw.Draw(picture)
    left, top, right, bottom = map(round, box)
    # Pillow's rectangle includes its last row and column.
    canvas.rectangle((left, top, max(right - 1, left), max(bottom - 1, top)), None, colour, 2)
    font = ImageFont.load_default(max(picture.width // 48, 10))
    _, _, width, height = canvas.textbbox((0, 0), f" {name} ", font)
    x, y = min(left, picture.width - width), max(top - height - 2, 0)
    canvas.rectangle((x, y, x + width, y + height + 2), colour)
    canvas.text((x, y), f" {name} ", "black", font)
