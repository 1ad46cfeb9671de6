"""Small pictures of images and of boxes, decoded as the loader decodes them."""

from __future__ import annotations

from typing import Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageOps

from yolo_data.imaging.decoding import UndecodableError
from yolo_data.imaging.overlays import colour_of, draw_box, draw_keypoints, draw_polygon
from yolo_data.index import Index
from yolo_data.layout.boxes import pixel_corners
from yolo_data.layout.letterbox import OutputSize
from yolo_data.layout.levels import ValueRange
from yolo_data.pixels.decoder import DecodedForm, HostDecoder

_DECODED_SIDE = 1280  # Enough for a crop of a small object.
_THUMBNAIL_SIDE, _MARGIN = 232, 12  # The margin shows a box that leaves its image.
_CROP_SIDE, _CROP_OVER_BOX = 100, 1.35
_RED, _BACKGROUND = (255, 0, 0), (232, 234, 240)
_RING_RADIUS = 12


class Pictures:
    """Draws the images of an index. An image that cannot be decoded gives no picture."""

    def __init__(self, index: Index, value_range: ValueRange) -> None:
        self._index = index
        size = OutputSize(_DECODED_SIDE, _DECODED_SIDE)
        self._decoder = HostDecoder(index, DecodedForm.for_show(size, value_range))

    def thumbnail(self, image_id: int, faulty: Sequence[float] = ()) -> Image.Image | None:
        """Draw the boxes that were kept, and highlight a `faulty` cx, cy, w, h in fractions."""
        if (whole := self._decode(image_id)) is None:
            return None
        scale = _THUMBNAIL_SIDE / max(whole.size)
        size = (max(round(whole.width * scale), 1), max(round(whole.height * scale), 1))
        picture = ImageOps.expand(whole.resize(size), _MARGIN, _BACKGROUND)
        for row in range(*self._index.box_offsets[image_id : image_id + 2]):
            class_id, *box = self._index.box_rows[row].tolist()
            self._draw_shapes(picture, row, size, (_MARGIN, _MARGIN))
            corners = (_corners(box, size) + _MARGIN).tolist()
            if faulty:  # Names would hide the highlight.
                ImageDraw.Draw(picture).rectangle(corners, None, "white")
            else:
                draw_box(picture, corners, self._index.names[int(class_id)], int(class_id))
        if faulty:
            _highlight(picture, _corners(faulty, size) + _MARGIN)
        return picture

    def plain_thumbnail(self, image_id: int) -> Image.Image | None:
        """Shrink an image, and draw nothing on it."""
        picture = self._decode(image_id)
        if picture is not None:
            picture.thumbnail((_THUMBNAIL_SIDE + 2 * _MARGIN,) * 2)
        return picture

    def crops(self, image_id: int, rows: Sequence[int]) -> dict[int, Image.Image]:
        """Cut a square around each of an image's boxes that `rows` of `box_rows` name."""
        whole = self._decode(image_id)
        return {} if whole is None else {row: self._crop(whole, row) for row in rows}

    def _crop(self, whole: Image.Image, row: int) -> Image.Image:
        class_id, *box = self._index.box_rows[row].tolist()
        corners = _corners(box, whole.size).reshape(2, 2)
        side = max(round(_CROP_OVER_BOX * (corners[1] - corners[0]).max()), 24)
        left, top = (corners.mean(axis=0) - side / 2).round().astype(int).tolist()
        square = Image.new("RGB", (side, side), _BACKGROUND)
        square.paste(whole, (-left, -top))
        picture = square.resize((_CROP_SIDE, _CROP_SIDE))
        outline = ((corners - (left, top)) * _CROP_SIDE / side).ravel().tolist()
        ImageDraw.Draw(picture).rectangle(outline, None, colour_of(int(class_id)), 2)
        zoom = _CROP_SIDE / side
        zoomed_size = (whole.width * zoom, whole.height * zoom)
        self._draw_shapes(picture, row, zoomed_size, (-left * zoom, -top * zoom))
        return picture

    def _draw_shapes(
        self, picture: Image.Image, row: int, scale: Sequence[float], shift: Sequence[float]
    ) -> None:
        """Draw an object's outline and keypoints, whose fractions are scaled and then shifted."""

        def in_pixels(points: np.ndarray) -> np.ndarray:
            return np.asarray(points.clip(-1, 2) * scale + shift)

        if geometry := self._index.geometry:
            for polygon in geometry.polygons(row):
                draw_polygon(picture, in_pixels(polygon).tolist(), "white", 1)
            points, visibility = np.hsplit(geometry.keypoints[row], [2])
            draw_keypoints(picture, np.hstack([in_pixels(points), visibility]).tolist())

    def _decode(self, image_id: int) -> Image.Image | None:
        try:
            pixels = self._decoder.decoded_bgr(image_id, self._decoder.read(image_id))
        except UndecodableError:
            return None
        height, width, _ = pixels.shape
        return Image.frombytes("RGB", (width, height), pixels.data, "raw", "BGR")


def _corners(cxcywh: Sequence[float], size: tuple[int, int]) -> np.ndarray:
    """Return a box's corners in pixels. A faulty box may have any numbers, even NaN."""
    box = np.nan_to_num(np.array([cxcywh], np.float64)).clip(-1e6, 1e6)
    box[:, 2:] = np.abs(box[:, 2:])
    return pixel_corners(box, size).ravel()


def _highlight(picture: Image.Image, corners: np.ndarray) -> None:
    """Outline a box in red, within the picture. A box that is too small to see gets a ring."""
    near, far = corners.reshape(2, 2).clip(3, np.subtract(picture.size, 4))
    canvas = ImageDraw.Draw(picture)
    if (far - near).max() < _RING_RADIUS:
        draw, gap = canvas.ellipse, _RING_RADIUS
    else:
        draw, gap = canvas.rectangle, 1
    draw([*(near - gap - 1), *(far + gap + 1)], None, "white", 5)
    draw([*(near - gap), *(far + gap)], None, _RED, 3)
