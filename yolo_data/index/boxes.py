"""The rules that a box must meet, whichever format it comes from."""

from __future__ import annotations

import math
from typing import Any, Sequence, Tuple

from yolo_data.index.headers import Header
from yolo_data.index.notes import Kind, Note

_ROUNDING = 1e-3  # Three decimals in a centre and a size can put a corner this far outside.
_SMALLEST_SIDE = 1e-9  # A side must still be above 0 as a float32.
_QUOTED_LENGTH = 80

Box = Tuple[float, float, float, float, float]  # Class, then cx, cy, w, h as fractions.


class ImageLabels:
    """Collects one image's boxes, and the notes on them."""

    def __init__(self, path: str) -> None:
        self.path = path  # Of the file that notes refer to.
        self.boxes: dict[Box, None] = {}  # An ordered set.
        self.notes: list[Note] = []
        self.polygon_count = 0

    def note(self, kind: Kind, line: int = 0, detail: Any = "") -> None:
        self.notes.append(Note(kind, self.path, line, str(detail).strip()[:_QUOTED_LENGTH]))

    def add(self, class_id: float, cxcywh: Sequence[float], line: int, detail: Any) -> bool:
        """Clip a box and keep it, or note why not."""
        cx, cy, w, h = cxcywh
        overhang = 0.0
        if not (w / 2 <= cx <= 1 - w / 2 and h / 2 <= cy <= 1 - h / 2):
            overhang = max(abs(cx - 0.5) + w / 2, abs(cy - 0.5) + h / 2) - 0.5
            (cx, w), (cy, h) = _clipped(cx, w), _clipped(cy, h)
        box = (class_id, cx, cy, w, h)
        has_area = w > _SMALLEST_SIDE and h > _SMALLEST_SIDE
        if not has_area or box in self.boxes:
            self.note(Kind.REPEATED_BOX if has_area else Kind.NO_AREA, line, detail)
            return False
        if overhang > _ROUNDING:
            self.note(Kind.CLIPPED, line, detail)
        self.boxes[box] = None
        return True

    def add_pixels(self, class_id: int, xywh: Sequence[float], image: Header, detail: Any) -> None:
        """Do the same for a top left corner and a size, in pixels."""
        x, y, w, h = xywh
        if 0 < w <= 1 and 0 < h <= 1 and max(x, y) <= 1 and min(w, h) < 1:
            self.note(Kind.FRACTION_VALUES, 0, detail)
            return
        width, height = image.width, image.height
        self.add(
            class_id, ((x + w / 2) / width, (y + h / 2) / height, w / width, h / height), 0, detail
        )

    def check_size(self, stated: Sequence[Any], image: Header, what: str) -> None:
        if any(side is not None for side in stated) and numbers(stated) != [*image[:2]]:
            sizes = f"{stated[0]}x{stated[1]}, not {image.width}x{image.height}"
            self.note(Kind.STATED_SIZE, 0, f"{sizes}, for {what}")


def numbers(fields: Sequence[Any]) -> list[float] | None:
    """Return the fields as finite numbers, or None if any is not one."""
    try:
        values = list(map(float, fields))
    except (ValueError, TypeError, OverflowError):
        return None
    return values if math.isfinite(sum(values)) else None


def _clipped(centre: float, side: float) -> tuple[float, float]:
    near, far = max(centre - side / 2, 0.0), min(centre + side / 2, 1.0)
    return (near + far) / 2, far - near
