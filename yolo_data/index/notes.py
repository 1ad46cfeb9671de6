"""What was untidy in a dataset, what was done about it, and what the user can do."""

from __future__ import annotations

from enum import Enum
from typing import Any, NamedTuple, Sequence

from yolo_data.redaction import redacted
from yolo_data.support import limits

_QUOTED_LENGTH = 80


class Loss(Enum):
    """What a flaw costs the dataset."""

    NOTHING = 0
    A_BOX = 1
    AN_IMAGE = 2


class Kind(Enum):
    """A kind of flaw. Its name is stored in the label cache, and printed by `check --json`."""

    def __init__(self, reason: str, remedy: str, loss: Loss = Loss.NOTHING) -> None:
        self.reason, self.remedy, self.loss = reason, remedy, loss

    def happened(self, count: int) -> str:
        """Return the reason, and how often it applies."""
        return f"{self.reason} ({count} times)" if count > 1 else self.reason

    MISSING_IMAGE = (
        "a listed image was not found, so it is left out",
        "Restore the file, or remove it from the list.",
        Loss.AN_IMAGE,
    )
    UNREADABLE_IMAGE = (
        "a file is not a readable image, so it is left out",
        "Replace or remove it.",
        Loss.AN_IMAGE,
    )
    TINY_IMAGE = (
        "an image has a side of 10 px or less, so it is left out",
        "Remove it.",
        Loss.AN_IMAGE,
    )
    MISSING_PACKAGE = (
        "an image's format needs another package, so the image is left out",
        "HEIC needs pillow-heif: pip install 'yolo_data[heic]'. AVIF needs Pillow 11.3 or later.",
        Loss.AN_IMAGE,
    )
    UNDECODABLE_IMAGE = ("an image cannot be decoded", "Replace or remove it.", Loss.AN_IMAGE)
    MISSING_SHARD = (
        "some files of a numbered series are missing",
        "Download the others, unless you want only these.",
        Loss.AN_IMAGE,
    )
    COMPRESSED_SHARD = (
        "a shard is compressed, so it is not read",
        "Run gunzip on it.",
        Loss.AN_IMAGE,
    )
    REPEATED_IMAGE = ("an image is listed again, and is used once", "List it once.")
    FURTHER_PAGES = (
        "an image has several pages or frames, and only the first is read",
        "Save each page as an image of its own. If the pages of a TIFF are bands, set "
        "model.input_channels to their number.",
    )
    FLATTENED = (
        "most values of a 16-bit or float image lie outside dataset.value_range",
        "Set dataset.value_range to a [low, high] that holds them, or to image, which stretches "
        "each image by its own values.",
    )
    BAND_COUNT = (
        "an image's bands do not fit model.input_channels",
        "Set that key to the number of its bands, or remove the image.",
        Loss.AN_IMAGE,
    )
    SHARED_IMAGES = (
        "train and val share an image",
        "Remove each shared image from one split, or set dataset.val_fraction to make a new val "
        "from train.",
    )
    LACKING_CLASS = (
        "one side of the split has no box of some classes",
        "Call split() with stratify=True, which puts a class on both sides if two groups have it.",
    )
    UNEVEN_SPLIT = (
        "one side of the split has under half of its share, since related images stay together",
        "Call split() with stratify=True, which weighs the groups, or with another seed.",
    )
    UNKNOWN_IMAGE_FORMAT = (
        "an image has a format that is not supported, so it is not read",
        "Convert it to PNG or JPEG.",
    )
    UNUSED_IMAGE = (
        "an image is in no split, so it is not read",
        "Add it to a split's folder, list or annotation file, or move it out of the dataset.",
    )
    UNUSED_LABELS = (
        "some labels belong to no split, so they are not read",
        "To read them, put them beside their images or in the one folder called labels. For "
        "another format or annotation file, set dataset.format or name that file as the dataset.",
    )
    UNUSED_MANIFEST = (
        "a list of images or classes belongs to no split, so it is not read",
        "To read it, name it as the dataset, or in dataset.train.file or dataset.test.file.",
    )
    UNREAD_LABELS = (
        "labels were found but not understood",
        "The formats that can be read are YOLO, COCO, LVIS, Pascal VOC, LabelMe, CVAT for images, "
        "DOTA, metadata.jsonl, tar shards and Parquet. Convert the labels to one, and put them "
        "beside their images or in a folder called labels. from_records() takes any other.",
        Loss.A_BOX,
    )
    UNREADABLE_FOLDER = ("a folder cannot be listed", "Make it readable.")
    UNUSED_FOLDER = (
        "a folder of images is in no split, so it is not read",
        "Name the folders to read in a data.yaml.",
    )
    NO_LABEL_FILE = (
        "an image has no label file, so it is used as a background image",
        "Label the image, or give it an empty label file if it shows no object.",
    )
    NO_IMAGE = (
        "a label file has no image",
        "Restore the image, or rename or remove the label file.",
    )
    SHARED_LABEL_FILE = ("two images share one label file", "Rename one of them.")
    STATED_SIZE = (
        "the labels state another size than the image has, so its real size is used",
        "Look at the boxes. They are off if the image was resized or turned after labelling.",
    )
    STORED_FRAME = (
        "the labels state the size before EXIF rotation, so the boxes are rotated with the image",
        "Look at the boxes. If they are off, swap the stated width and height.",
    )
    OTHER_NAMES = (
        "a file has class names that differ from those in use, so it is not read",
        "Make sure that the labels follow the names in use, and remove or correct this file.",
    )
    SIMILAR_NAMES = (
        "two class names differ only in case or punctuation, and stay separate classes",
        "If they are one class, merge them with select(classes={old: new, ...}).",
    )
    UNNAMED_CLASS = ("a box has a class without a name, and is kept", "Add the class to the names.")
    PARENT_CATEGORY = (
        "an unused parent category is not counted as a class",
        "You need not do anything.",
    )
    NEW_CATEGORY = (
        "the train split lacks a category, so it becomes a class after those of train",
        "If it is one of train's under another name, give it the same name.",
    )
    UNKNOWN_IMAGE = (
        "an annotation belongs to an unknown image, so it is dropped",
        "Add the image to the file's list of images.",
        Loss.A_BOX,
    )
    NOT_NUMBERS = (
        "a box has values that are not numbers, so it is dropped",
        "Correct or remove it.",
        Loss.A_BOX,
    )
    NAMED_CLASS = (
        "a row has a class name in place of a class id, so it is dropped",
        "Write the name's position in the list of names, counting from 0.",
        Loss.A_BOX,
    )
    BAD_CLASS = (
        "a box has an invalid class, so it is dropped",
        "Correct the class, or add it to the names.",
        Loss.A_BOX,
    )
    VALUE_COUNT = (
        "a row has the wrong number of values, so it is dropped",
        "Write it as: class cx cy w h.",
        Loss.A_BOX,
    )
    NOT_A_ROW = (
        "a row is not eight numbers and a class name, so it is dropped",
        "Write x1 y1 x2 y2 x3 y3 x4 y4 name, as DOTA does.",
        Loss.A_BOX,
    )
    BBOX_COUNT = (
        "a bbox does not have four values, so it is dropped",
        "Write x, y, w and h.",
        Loss.A_BOX,
    )
    BBOX_MODE = (
        "a box has an unknown bbox_mode, so it is dropped",
        "Write x, y, w and h in pixels, and remove bbox_mode.",
        Loss.A_BOX,
    )
    SWAPPED_CORNERS = (
        "a box has swapped corners or a negative size, so it is dropped",
        "Write the top left corner first.",
        Loss.A_BOX,
    )
    NO_BOX = (
        "a label is not a region but, for example, a point or a line, so it gives no box",
        "Draw a box or a polygon if it is an object to detect.",
    )
    UNREAD_KEY = (
        "a record has a key that looks like labels, and it is not read",
        "Give labels as 'boxes', 'classes', 'polygons', 'masks' and 'keypoints'.",
    )
    IGNORED_REGION = (
        "a region is marked to be ignored, so it gives no box",
        "Remove the mark if it is an object to detect.",
    )
    GUESSED_POSES = (
        "the rows look like poses, so each is read as a box and keypoints",
        "Confirm it with kpt_shape in data.yaml. If they are polygons, add 'task: segment' there.",
    )
    PIXEL_VALUES = (
        "a row has pixel values in place of fractions of the image, so it is dropped",
        "Write the centre and size, divided by the image's width and height.",
        Loss.A_BOX,
    )
    FRACTION_VALUES = (
        "a box has fractions of the image in place of pixels, so it is dropped",
        "Multiply them by the image's width and height.",
        Loss.A_BOX,
    )
    NO_AREA = (
        "a box has no area in the image, so it is dropped",
        "Correct or remove it.",
        Loss.A_BOX,
    )
    REPEATED_BOX = ("a box is repeated, and is used once", "Remove the repeat.")
    COINCIDING_BOXES = (
        "two boxes of one class nearly coincide, and both are used",
        "Remove one if they show the same object.",
    )
    EXTRA_COLUMNS = (
        "a row has a confidence or track id, which is ignored",
        "Remove the extra values.",
    )
    ROTATED = (
        "a rotated box is read as its enclosing box",
        "To keep its angle, set dataset.task to obb.",
    )
    NO_SHAPES = (
        "the dataset lacks the labels that dataset.task needs",
        "Choose a task that it has labels for, or name another annotation file.",
        Loss.A_BOX,
    )
    NO_OUTLINE = (
        "an object has no polygon or mask, so it is left out of segmentation",
        "Draw its outline, or remove it.",
        Loss.A_BOX,
    )
    NO_ORIENTATION = (
        "an object has no oriented box, so its upright box is used",
        "Write its four corners.",
    )
    NO_KEYPOINTS = ("an object has no keypoints, so only its box is used", "Label them.")
    BAD_KEYPOINTS = (
        "an object has the wrong number of keypoints, or one that is not numbers, so only its box "
        "is used",
        "Write x, y and a visibility for every keypoint, with zeros for one that is not labelled.",
    )
    STRAY_KEYPOINTS = (
        "a keypoint is far outside the image, so it is not used",
        "Write keypoints in the same unit as the box.",
    )
    STRAY_OUTLINE = (
        "an outline does not fit its box",
        "Write it in the same unit as the box. A mask must have the size of its image.",
    )
    CROWD_MASK = (
        "a mask is marked as a crowd, as CVAT marks every mask, so it is left out",
        "Set its iscrowd to 0 if it is one object, or export as 'CVAT for images'.",
        Loss.A_BOX,
    )
    SHORT_POLYGON = ("a polygon has under three points, so it is ignored", "Redraw or remove it.")
    BAD_OUTLINE = ("a polygon or mask cannot be read, so it is ignored", "Correct it.")
    LARGE_OUTLINE = (
        f"an outline has over {limits.OUTLINE_POINTS} points, or a mask is too large or too "
        "speckled, so it is ignored",
        "Simplify it, or split its image into several files.",
    )
    CLIPPED = ("a box goes past the image's edge, so it is clipped", "Make sure that it is right.")


OF_A_SPLIT = (Kind.LACKING_CLASS, Kind.UNEVEN_SPLIT)  # No file is at fault, so strict allows them.


class _NoteFields(NamedTuple):
    kind: Kind
    path: str
    line: int = 0  # From 1, or 0 where the file has no lines to speak of.
    detail: str = ""
    image: str = ""  # The indexed image that the note is about, if any.
    box: Sequence[float] = ()  # The box that the note is about: cx, cy, w, h, as fractions.


class Note(_NoteFields):
    """One flaw in a dataset. It prints as a sentence, and its `remedy` says what to do."""

    __slots__ = ()

    # A NamedTuple cannot define this itself, which is why the fields have a class of their own.
    def __new__(
        cls,
        kind: Kind,
        path: str,
        line: int = 0,
        detail: str = "",
        image: str = "",
        box: Sequence[float] = (),
    ) -> Note:
        return super().__new__(cls, kind, path, line, redacted(detail), image, box)

    @property
    def remedy(self) -> str:
        return self.kind.remedy

    @property
    def location(self) -> str:
        path = redacted(self.path)
        return f"{path}:{self.line}" if self.line else path

    def __str__(self) -> str:
        sentence = f"{self.location}: {self.kind.reason}"
        return f"{sentence} ({self.detail})" if self.detail else sentence

    def __repr__(self) -> str:
        return f"<Note {self}>"


def excerpt(detail: Any) -> str:
    """Shorten what a label file holds, for the detail of a note."""
    return redacted(str(detail)).strip()[:_QUOTED_LENGTH]
