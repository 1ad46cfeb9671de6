"""What was untidy in a dataset, what was done about it, and what the user can do."""

from __future__ import annotations

from enum import Enum
from typing import NamedTuple


class Loss(Enum):
    NOTHING = 0
    A_BOX = 1
    AN_IMAGE = 2


class Kind(Enum):
    """Members' names are stored in the label cache, and printed by `check --json`."""

    def __init__(self, loss: Loss, reason: str, remedy: str) -> None:
        self.loss, self.reason, self.remedy = loss, reason, remedy

    MISSING_IMAGE = (Loss.AN_IMAGE, "listed image not found, left out", "Restore or unlist it.")
    UNREADABLE_IMAGE = (Loss.AN_IMAGE, "not a readable image, left out", "Replace or remove it.")
    TINY_IMAGE = (Loss.AN_IMAGE, "image of 10 px or less on a side, left out", "Remove it.")
    UNDECODABLE_IMAGE = (Loss.AN_IMAGE, "image cannot be decoded", "Replace or remove it.")
    REPEATED_IMAGE = (Loss.NOTHING, "image listed again, used once", "List it once.")
    UNUSED_FOLDER = (
        Loss.NOTHING,
        "folder of images that is in no split, not read",
        "Name the folders to read in a data.yaml.",
    )
    NO_LABEL_FILE = (
        Loss.NOTHING,
        "no label file, used as background",
        "Label the image, or give it an empty label file if it shows no object.",
    )
    NO_IMAGE = (Loss.NOTHING, "label file without an image", "Restore the image, or remove this.")
    SHARED_LABEL_FILE = (Loss.NOTHING, "label file shared by two images", "Rename one of them.")
    STATED_SIZE = (
        Loss.NOTHING,
        "stated size is not the image's, which is used",
        "Look at the boxes. They are off if the image was resized or turned after labelling.",
    )
    PARENT_CATEGORY = (Loss.NOTHING, "unused parent category, not a class", "None is needed.")
    NEW_CATEGORY = (
        Loss.A_BOX,
        "category that the train split lacks, its boxes dropped",
        "Add it to the train split's categories, under the same name.",
    )
    UNKNOWN_IMAGE = (Loss.A_BOX, "annotation of an unknown image, dropped", "List the image.")
    NOT_NUMBERS = (Loss.A_BOX, "box is not numbers, dropped", "Correct or remove it.")
    NAMED_CLASS = (
        Loss.A_BOX,
        "class name in place of a class id, row dropped",
        "Write the name's place in the list of names, from 0.",
    )
    BAD_CLASS = (Loss.A_BOX, "invalid class, box dropped", "Correct it, or add it to the names.")
    VALUE_COUNT = (Loss.A_BOX, "wrong number of values, row dropped", "Write class cx cy w h.")
    PIXEL_VALUES = (
        Loss.A_BOX,
        "pixel values in place of fractions of the image, row dropped",
        "Write the centre and size, divided by the image's width and height.",
    )
    FRACTION_VALUES = (
        Loss.A_BOX,
        "fractions of the image in place of pixels, box dropped",
        "Multiply them by the image's width and height.",
    )
    NO_AREA = (Loss.A_BOX, "box without area in the image, dropped", "Correct or remove it.")
    REPEATED_BOX = (Loss.NOTHING, "repeated box, used once", "Remove the repeat.")
    EXTRA_COLUMNS = (Loss.NOTHING, "confidence or track id ignored", "Keep only five values.")
    ROTATED = (Loss.NOTHING, "rotation of a box ignored", "Export oriented boxes as YOLO polygons.")
    CLIPPED = (Loss.NOTHING, "box past the image's edge, clipped", "Make sure that it is right.")


class Note(NamedTuple):
    kind: Kind
    path: str
    line: int = 0  # From 1, or 0 where the file has no lines to speak of.
    detail: str = ""
    image: str = ""  # The indexed image that it is about, if any.

    @property
    def place(self) -> str:
        return f"{self.path}:{self.line}" if self.line else self.path

    def __str__(self) -> str:
        return f"{self.place}: {self.kind.reason}" + (f" ({self.detail})" if self.detail else "")
