"""The rules that a box must meet, whichever format it comes from."""

from __future__ import annotations

from typing import Any, Hashable, NamedTuple, Sequence, Tuple

import numpy as np

from yolo_data.imaging.headers import Header
from yolo_data.index.notes import Kind, Note, excerpt
from yolo_data.reading.labels.fields import numbers
from yolo_data.reading.labels.object_geometry import (
    ObjectGeometry,
    Outline,
    is_stored_size,
    upright_points,
    upright_xywh,
)

_ROUNDING = 1e-3  # Three decimals in a centre and a size can put a corner this far outside.
_SMALLEST_SIDE = 1e-9  # A side must still be above 0 as a float32.

Box = Tuple[float, float, float, float, float]  # Class, then cx, cy, w, h as fractions.


class ShapeDigest(NamedTuple):
    """A hash of an object's shape, for a parser that has no outline to compare objects by."""

    value: float


class GeometryEntry(NamedTuple):
    """An object's geometry, with what a note needs to point to it in its file."""

    geometry: ObjectGeometry
    line: int
    detail: Any


class ImageLabels:
    """Collects one image's boxes, and the notes on them."""

    def __init__(self, path: str) -> None:
        self.path = path  # Of the file that notes refer to.
        self.boxes: list[Box] = []
        self.notes: list[Note] = []
        self.polygon_count = 0
        self.geometries: dict[int, GeometryEntry] = {}  # By position in `boxes`, if a task asks.
        self.outlines: list[bytes] = []  # Replaces `geometries` if each box has just an outline.
        self.difficult: set[int] = set()  # Positions in `boxes`.
        self.regions: list[Box] = []  # Crowds and regions to ignore, which give no box.
        self._image: Header | None = None  # Only if the labels are in pixels.
        self._is_stored_frame = False  # Whether boxes in pixels must still be turned upright.
        self._first_shapes: dict[Box, Outline | ShapeDigest] = {}
        self._shapes_of_repeats: dict[Box, set[Hashable]] = {}

    def set_image(self, image: Header, stated_wh: Sequence[Any], image_name: str) -> None:
        """Compare an image with the size that its labels state. Call this before `add_pixels`.

        The stated size tells whether the labels were made before EXIF turned the image upright.
        """
        self._image = image
        is_stated = any(side is not None for side in stated_wh)
        if is_stated and numbers(stated_wh) != [image.width, image.height]:
            self._is_stored_frame = is_stored_size(stated_wh, image)
            kind = Kind.STORED_FRAME if self._is_stored_frame else Kind.STATED_SIZE
            sizes = f"{stated_wh[0]}x{stated_wh[1]}, not {image.width}x{image.height}"
            self.note(kind, 0, f"{sizes}, for {image_name}")

    def add(
        self,
        class_id: float,
        cxcywh: Sequence[float],
        line: int,
        detail: Any,
        shape: Outline | ShapeDigest = (),
    ) -> bool:
        """Clip a box in fractions and keep it, or note why not. Return whether it was kept.

        `shape` serves only to tell apart objects that have the same class and box.
        """
        cx, cy, w, h = cxcywh
        overhang = 0.0
        if not (w / 2 <= cx <= 1 - w / 2 and h / 2 <= cy <= 1 - h / 2):
            overhang = max(abs(cx - 0.5) + w / 2, abs(cy - 0.5) + h / 2) - 0.5
            cx, w = _clip(cx, w)
            cy, h = _clip(cy, h)
        box = (class_id, cx, cy, w, h)
        if not (w > _SMALLEST_SIDE and h > _SMALLEST_SIDE):
            is_swapped = min(cxcywh[2:]) < 0
            self.note(Kind.SWAPPED_CORNERS if is_swapped else Kind.NO_AREA, line, detail, cxcywh)
            return False
        if box not in self._first_shapes:
            self._first_shapes[box] = shape
        elif not self._is_new_shape(box, shape):
            self.note(Kind.REPEATED_BOX, line, detail, cxcywh)
            return False
        if overhang > _ROUNDING:
            self.note(Kind.CLIPPED, line, detail, cxcywh)
        self.boxes.append(box)
        return True

    def add_pixels(
        self,
        class_id: int,
        xywh: Sequence[float],
        line: int,
        detail: Any,
        shape: Outline | ShapeDigest = (),
    ) -> bool:
        """Convert a top left corner and a size from pixels to fractions, and `add` that box."""
        x, y, w, h = xywh
        if 0 < w <= 1 and 0 < h <= 1 and max(x, y) <= 1 and min(w, h) < 1:
            self.note(Kind.FRACTION_VALUES, line, detail, (x + w / 2, y + h / 2, w, h))
            return False
        return self.add(class_id, self._box_in_fractions(xywh), line, detail, shape)

    def add_if_clean(self, boxes: list[Box]) -> bool:
        """Take all of an image's boxes in one step, if there are any and none needs a note."""
        for _, cx, cy, w, h in boxes:
            if w <= _SMALLEST_SIDE or h <= _SMALLEST_SIDE:
                return False
            if not (w / 2 <= cx <= 1 - w / 2 and h / 2 <= cy <= 1 - h / 2):  # A NaN fails here.
                return False
        if boxes and len(set(boxes)) == len(boxes):
            self.boxes = boxes
        return bool(self.boxes)

    def add_region(self, class_id: int, xywh: Sequence[float]) -> None:
        """Keep a crowd or an ignored region, in pixels. No detection in it counts as false."""
        if min(xywh[2:]) > 0:
            self.regions.append((class_id, *self._box_in_fractions(xywh)))

    def note(self, kind: Kind, line: int = 0, detail: Any = "", box: Sequence[float] = ()) -> None:
        self.notes.append(Note(kind, self.path, line, excerpt(detail), box=tuple(box)))

    def note_last(self, kind: Kind, line: int, detail: Any) -> None:
        """Add a note on the box that was kept last."""
        self.note(kind, line, detail, self.boxes[-1][1:])

    def set_last_geometry(self, geometry: ObjectGeometry, line: int, detail: Any) -> None:
        self.geometries[len(self.boxes) - 1] = GeometryEntry(geometry, line, detail)

    def set_last_difficult(self) -> None:
        self.difficult.add(len(self.boxes) - 1)

    def as_fractions(self, points: np.ndarray) -> np.ndarray:
        """Convert (n, 2) points that have the unit and the frame of the boxes that were added."""
        if self._image is None:
            return points
        if self._is_stored_frame:
            points = upright_points(points, self._image)
        return points / (self._image.width, self._image.height)

    def _box_in_fractions(self, xywh: Sequence[float]) -> tuple[float, float, float, float]:
        image = self._image
        assert image, "Boxes in pixels need set_image()."
        x, y, w, h = upright_xywh(xywh, image) if self._is_stored_frame else xywh
        width, height = image.width, image.height
        return (x + w / 2) / width, (y + h / 2) / height, w / width, h / height

    def _is_new_shape(self, box: Box, shape: Outline | ShapeDigest) -> bool:
        """Tell a second object from a repeat. Two ships that cross can have one enclosing box."""
        first = self._first_shapes[box]
        if not (shape and first):
            return False
        if box not in self._shapes_of_repeats:
            self._shapes_of_repeats[box] = {_comparable(first)}
        seen, key = self._shapes_of_repeats[box], _comparable(shape)
        is_new = key not in seen
        seen.add(key)
        return is_new


def unlabelled(image_path: str) -> ImageLabels:
    """Return the labels of an image that has no label file."""
    labels = ImageLabels(image_path)
    labels.note(Kind.NO_LABEL_FILE)
    return labels


def _clip(centre: float, side: float) -> tuple[float, float]:
    near, far = max(centre - side / 2, 0.0), min(centre + side / 2, 1.0)
    return (near + far) / 2, far - near


def _comparable(shape: Outline | ShapeDigest) -> Hashable:
    """Two outlines are the same if they have the same points, in any order."""
    if isinstance(shape, ShapeDigest):
        return shape
    return frozenset(zip(shape[::2], shape[1::2]))
