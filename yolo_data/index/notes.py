"""What was untidy in a dataset, and what was done about it."""

from __future__ import annotations

from enum import Enum
from typing import NamedTuple


class Kind(Enum):
    """Members' names are stored in the label cache. Their values are for people."""

    MISSING_IMAGE = "listed image not found, left out"
    REPEATED_IMAGE = "image listed again, used once"
    UNREADABLE_IMAGE = "not a readable image, left out"
    IMAGE_SIZE = "image too small or too large, left out"
    NO_LABEL_FILE = "no label file, used as background"
    NO_IMAGE = "label file without an image"
    SHARED_LABEL_FILE = "label file shared by two images"
    NOT_NUMBERS = "row is not numbers, dropped"
    NAMED_CLASS = "class name in place of a class id, row dropped"
    BAD_CLASS = "invalid class, row dropped"
    VALUE_COUNT = "wrong number of values, row dropped"
    PIXEL_VALUES = "pixel values in place of fractions of the image, row dropped"
    NO_AREA = "box without area, dropped"
    REPEATED_ROW = "repeated row, dropped"
    EXTRA_COLUMNS = "confidence or track id ignored"
    CLIPPED = "box past the image's edge, clipped"


DROPPED_ROW_KINDS = frozenset(
    (
        Kind.NOT_NUMBERS,
        Kind.NAMED_CLASS,
        Kind.BAD_CLASS,
        Kind.VALUE_COUNT,
        Kind.PIXEL_VALUES,
        Kind.NO_AREA,
    )
)


class Note(NamedTuple):
    kind: Kind
    path: str
    line: int = 0  # From 1, or 0 for the whole file.
    detail: str = ""

    @property
    def place(self) -> str:
        return f"{self.path}:{self.line}" if self.line else self.path

    def __str__(self) -> str:
        return f"{self.place}: {self.kind.value}" + (f" ({self.detail})" if self.detail else "")
