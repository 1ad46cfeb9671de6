"""Drawing a box, an outline, keypoints or a class name on a picture."""

from __future__ import annotations

import colorsys
import functools
from typing import Any, Sequence

from PIL import Image, ImageDraw, ImageFont

from yolo_data.support.wording import printable

_MAX_NAME = 60
_GOLDEN_RATIO = (5**0.5 - 1) / 2  # Steps of this keep the hues of nearby classes far apart.


def draw_polygon(picture: Image.Image, points: Any, colour: Any, width: int = 2) -> None:
    ImageDraw.Draw(picture).line([*map(tuple, points), tuple(points[0])], colour, width)


def draw_keypoints(picture: Image.Image, keypoints: Sequence[Sequence[float]]) -> None:
    """Draw the labelled keypoints, each number in its colour, so that a wrong flip_idx shows."""
    canvas, radius = ImageDraw.Draw(picture), max(max(picture.size) // 180, 2)
    for number, (x, y, visibility) in enumerate(keypoints):
        if visibility:
            disc = (x - radius, y - radius, x + radius, y + radius)
            canvas.ellipse(disc, colour_of(number), "black")


def colour_of(class_id: int) -> tuple[int, ...]:
    rgb = colorsys.hsv_to_rgb(class_id * _GOLDEN_RATIO % 1, 0.7, 1)
    return tuple(round(255 * channel) for channel in rgb)


def draw_box(picture: Image.Image, box: Sequence[float], name: str, class_id: int) -> None:
    """Draw x0, y0, x1, y1 in the class's colour, with its name above."""
    left, top, right, bottom = map(round, box)
    # Pillow's rectangle includes its last row and column.
    corners = (left, top, max(right - 1, left), max(bottom - 1, top))
    ImageDraw.Draw(picture).rectangle(corners, None, colour_of(class_id), 2)
    write_name(picture, left, top, name, class_id)


def write_name(picture: Image.Image, left: float, top: float, name: str, class_id: int) -> None:
    tag = _name_tag(name, class_id, max(max(picture.size) // 48, 10))
    x, y = min(round(left), picture.width - tag.width + 1), round(top) - tag.height + 1
    picture.paste(tag, (max(x, 0), max(y, 0)))


@functools.lru_cache(maxsize=None)
def font_of_size(size: int) -> Any:
    return ImageFont.load_default(size)


@functools.lru_cache(maxsize=1024)  # Setting the text takes far longer than pasting it.
def _name_tag(name: str, class_id: int, font_size: int) -> Image.Image:
    text, font = f" {printable(name)[:_MAX_NAME]} ", font_of_size(font_size)
    _, _, width, height = font.getbbox(text)
    tag = Image.new("RGB", (width + 1, height + 3), colour_of(class_id))
    ImageDraw.Draw(tag).text((0, 0), text, "black", font)
    return tag
