"""The rules that a box must meet, whichever format it comes from."""

from __future__ import annotations

from typing import Any, NamedTuple, Sequence, Tuple

import numpy as np

from yolo_data.imaging.headers import Header
from yolo_data.index.notes import Kind, Note, excerpt
from yolo_data.reading.labels.coordinates import (
    Outline,
    is_stored_size,
    numbers,
    upright_points,
    upright_xywh,
)
from yolo_data.reading.labels.drawn import ObjectGeometry

_ROUNDING = 1e-3  # Three decimals in a centre and a size can put a corner this far outside.
_SMALLEST_SIDE = 1e-9  # A side must still be above 0 as a float32.

Box = Tuple[float, float, float, float, float]  # Class, then cx, cy, w, h as fractions.


class GeometryEntry(NamedTuple):
    """An object's shapes, and its place in its file."""

    drawn: ObjectGeometry
    line: int
    detail: Any


class ImageLabels:
    """Collects one image's boxes, and the notes on them."""

    def __init__(self, path: str) -> None:
        self.path = path  # Of the file that notes refer to.
        self.boxes: list[Box] = []
        self.notes: list[Note] = []
        self.polygon_count = 0
        self.marked: dict[int, GeometryEntry] = {}  # By place in `boxes`, if a task needs shapes.
        self.outlines: list[bytes] = []  # In place of that, if each box has one and nothing else.
        self.difficult: set[int] = set()  # Places in `boxes`.
        self.regions: list[Box] = []  # Crowds and regions to ignore, which give no box.
        self._image: Header | None = None  # Only if the labels are in pixels.
        self._first_outlines: dict[Box, Outline] = {}
        self._shapes: dict[Box, set[frozenset[Any]]] = {}  # Of the boxes that came again.
        self._is_stored_frame = False  # Whether boxes in pixels must still be turned upright.

    def note(self, kind: Kind, line: int = 0, detail: Any = "", box: Sequence[float] = ()) -> None:
        self.notes.append(Note(kind, self.path, line, excerpt(detail), box=tuple(box)))

    def note_last(self, kind: Kind, line: int, detail: Any) -> None:
        """Remark on the box that was just kept."""
        self.note(kind, line, detail, self.boxes[-1][1:])

    def mark_last(self, drawn: ObjectGeometry, line: int, detail: Any) -> None:
        """Give the box that was just kept its shapes."""
        self.marked[len(self.boxes) - 1] = GeometryEntry(drawn, line, detail)

    def as_fractions(self, points: np.ndarray) -> np.ndarray:
        """Convert (n, 2) points that have the unit and the frame of the boxes that were added."""
        if self._image is None:
            return points
        if self._is_stored_frame:
            points = upright_points(points, self._image)
        return points / self._image[:2]

    def add(
        self,
        class_id: float,
        cxcywh: Sequence[float],
        line: int,
        detail: Any,
        outline: Outline = (),
    ) -> bool:
        """Clip a box and keep it, or note why not."""
        cx, cy, w, h = cxcywh
        overhang = 0.0
        if not (w / 2 <= cx <= 1 - w / 2 and h / 2 <= cy <= 1 - h / 2):
            overhang = max(abs(cx - 0.5) + w / 2, abs(cy - 0.5) + h / 2) - 0.5
            (cx, w), (cy, h) = _clipped(cx, w), _clipped(cy, h)
        box = (class_id, cx, cy, w, h)
        if not (w > _SMALLEST_SIDE and h > _SMALLEST_SIDE):
            is_swapped = min(cxcywh[2:]) < 0
            self.note(Kind.SWAPPED_CORNERS if is_swapped else Kind.NO_AREA, line, detail, cxcywh)
            return False
        if box not in self._first_outlines:
            self._first_outlines[box] = outline
        elif not self._is_new_shape(box, outline):
            self.note(Kind.REPEATED_BOX, line, detail, cxcywh)
            return False
        if overhang > _ROUNDING:
            self.note(Kind.CLIPPED, line, detail, cxcywh)
        self.boxes.append(box)
        return True

    def add_if_clean(self, boxes: list[Box]) -> bool:
        """Take all of an image's boxes in one step, if there are any and none needs a note."""
        for _, cx, cy, w, h in boxes:
            if not (
                w > _SMALLEST_SIDE < h and w / 2 <= cx <= 1 - w / 2 and h / 2 <= cy <= 1 - h / 2
            ):
                return False
        if boxes and len(set(boxes)) == len(boxes):
            self.boxes = boxes
        return bool(self.boxes)

    def add_pixels(
        self,
        class_id: int,
        xywh: Sequence[float],
        image: Header,
        detail: Any,
        line: int = 0,
        outline: Outline = (),
    ) -> bool:
        """Do the same for a top left corner and a size, in pixels."""
        x, y, w, h = xywh
        if 0 < w <= 1 and 0 < h <= 1 and max(x, y) <= 1 and min(w, h) < 1:
            self.note(Kind.FRACTION_VALUES, line, detail, (x + w / 2, y + h / 2, w, h))
            return False
        return self.add(class_id, self._in_fractions(xywh, image), line, detail, outline)

    def add_region(self, class_id: int, xywh: Sequence[float], image: Header) -> None:
        """Keep a crowd or an ignored region, in which a detection is not held to be false."""
        if min(xywh[2:]) > 0:
            self.regions.append((class_id, *self._in_fractions(xywh, image)))

    def call_last_difficult(self) -> None:
        self.difficult.add(len(self.boxes) - 1)

    def _in_fractions(
        self, xywh: Sequence[float], image: Header
    ) -> tuple[float, float, float, float]:
        x, y, w, h = upright_xywh(xywh, image) if self._is_stored_frame else xywh
        width, height = image.width, image.height
        return (x + w / 2) / width, (y + h / 2) / height, w / width, h / height

    def take_stated_size(self, stated: Sequence[Any], image: Header, what: str) -> None:
        """Call it before adding boxes, since the size tells which way up they were drawn."""
        self._image = image
        if any(side is not None for side in stated) and numbers(stated) != [*image[:2]]:
            is_stored = self._is_stored_frame = is_stored_size(stated, image)
            sizes = f"{stated[0]}x{stated[1]}, not {image.width}x{image.height}"
            self.note(
                Kind.STORED_FRAME if is_stored else Kind.STATED_SIZE, 0, f"{sizes}, for {what}"
            )

    def _is_new_shape(self, box: Box, outline: Outline) -> bool:
        """Two crossed ships have one enclosing box, and are still two objects."""
        first = self._first_outlines[box]
        if not (outline and first):
            return False
        if box not in self._shapes:
            self._shapes[box] = {_points(first)}
        points = _points(outline)
        is_new = points not in self._shapes[box]
        self._shapes[box].add(points)
        return is_new


def _clipped(centre: float, side: float) -> tuple[float, float]:
    near, far = max(centre - side / 2, 0.0), min(centre + side / 2, 1.0)
    return (near + far) / 2, far - near


def _points(outline: Outline) -> frozenset[tuple[float, float]]:
    return frozenset(zip(outline[::2], outline[1::2]))
