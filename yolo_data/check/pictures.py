"""Small pictures of images and of boxes, decoded as the loader decodes them."""

from __future__ import annotations

from typing import Any, Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageOps

from yolo_data.check.decoding import decoder_for
from yolo_data.imaging.decoding import UndecodableError
from yolo_data.imaging.overlays import colour_of, draw_box, draw_keypoints, draw_polygon
from yolo_data.index import Index
from yolo_data.layout.letterbox import OutputSize
from yolo_data.layout.levels import ValueRange
from yolo_data.pixels.decoder import DecodedForm

_DECODED_SIDE = 1280  # Enough for a crop of a small object.
_THUMBNAIL_SIDE, _MARGIN = 232, 12  # The margin shows a box that leaves its image.
_CROP_SIDE, _CONTEXT = 100, 1.35
_MARK, _BACKGROUND = (255, 0, 0), (232, 234, 240)
_SMALLEST_MARK = 12


class Pictures:
    """Its methods give no picture for an image that cannot be decoded."""

    def __init__(self, index: Index, value_range: ValueRange) -> None:
        self._index = index
        size = OutputSize(_DECODED_SIDE, _DECODED_SIDE)
        self._decoder = decoder_for(index, DecodedForm.for_show(size, value_range))

    def thumbnail(self, image_id: int, faulty: Sequence[float] = ()) -> Image.Image | None:
        """Draw the boxes that were kept, and mark a `faulty` one: cx, cy, w, h, as fractions."""
        if (whole := self._whole(image_id)) is None:
            return None
        scale = _THUMBNAIL_SIDE / max(whole.size)
        size = (max(round(whole.width * scale), 1), max(round(whole.height * scale), 1))
        picture = ImageOps.expand(whole.resize(size), _MARGIN, _BACKGROUND)
        for row in range(*self._index.box_offsets[image_id : image_id + 2]):
            class_id, *box = self._index.box_rows[row].tolist()
            self._draw_shapes(picture, row, size, _MARGIN)
            corners = (_corners(box, size) + _MARGIN).tolist()
            if faulty:  # Names would hide the mark.
                ImageDraw.Draw(picture).rectangle(corners, None, "white")
            else:
                draw_box(picture, corners, self._index.names[int(class_id)], int(class_id))
        if faulty:
            _mark(picture, _corners(faulty, size) + _MARGIN)
        return picture

    def plain_thumbnail(self, image_id: int) -> Image.Image | None:
        if (whole := self._whole(image_id)) is not None:
            whole.thumbnail((_THUMBNAIL_SIDE + 2 * _MARGIN,) * 2)
        return whole

    def crops(self, image_id: int, rows: Sequence[int]) -> list[Image.Image]:
        """Cut a square around each of some rows of the index's boxes, which lie in one image."""
        whole = self._whole(image_id)
        return [] if whole is None else [self._crop(whole, row) for row in rows]

    def _crop(self, whole: Image.Image, row: int) -> Image.Image:
        class_id, *box = self._index.box_rows[row].tolist()
        corners = _corners(box, whole.size).reshape(2, 2)
        side = max(round(_CONTEXT * (corners[1] - corners[0]).max()), 24)
        left, top = (corners.mean(axis=0) - side / 2).round().astype(int).tolist()
        square = Image.new("RGB", (side, side), _BACKGROUND)
        square.paste(whole, (-left, -top))
        picture = square.resize((_CROP_SIDE, _CROP_SIDE))
        outline = ((corners - (left, top)) * _CROP_SIDE / side).ravel().tolist()
        ImageDraw.Draw(picture).rectangle(outline, None, colour_of(int(class_id)), 2)
        zoom = _CROP_SIDE / side
        self._draw_shapes(picture, row, np.multiply(whole.size, zoom), (-left * zoom, -top * zoom))
        return picture

    def _draw_shapes(self, picture: Image.Image, row: int, scale: Any, shift: Any) -> None:
        def placed(points: np.ndarray) -> np.ndarray:
            return np.asarray(points.clip(-1, 2) * scale + shift)

        if geometry := self._index.geometry:
            for polygon in geometry.polygons(row):
                draw_polygon(picture, placed(polygon).tolist(), "white", 1)
            points, visibility = np.hsplit(geometry.keypoints[row], [2])
            draw_keypoints(picture, np.hstack([placed(points), visibility]).tolist())

    def _whole(self, image_id: int) -> Image.Image | None:
        try:
            pixels = self._decoder.decoded_bgr(image_id, self._decoder.read(image_id))
        except UndecodableError:
            return None
        height, width, _ = pixels.shape
        return Image.frombytes("RGB", (width, height), pixels.data, "raw", "BGR")


def _corners(cxcywh: Sequence[float], size: tuple[int, int]) -> np.ndarray:
    box = np.nan_to_num(np.array(cxcywh, np.float64)).clip(-1e6, 1e6)
    centre, half = box[:2] * size, np.abs(box[2:]) * size / 2
    return np.concatenate([centre - half, centre + half])


def _mark(picture: Image.Image, corners: np.ndarray) -> None:
    """Outline a box within the picture. One too small to see gets a ring around it."""
    near, far = corners.reshape(2, 2).clip(3, np.subtract(picture.size, 4))
    is_small = (far - near).max() < _SMALLEST_MARK
    canvas = ImageDraw.Draw(picture)
    draw, reach = (canvas.ellipse, _SMALLEST_MARK) if is_small else (canvas.rectangle, 1)
    for colour, grown, width in (("white", reach + 1, 5), (_MARK, reach, 3)):
        draw([*(near - grown), *(far + grown)], None, colour, width)
