"""What was untidy in a dataset, what was done about it, and what the user can do."""

from __future__ import annotations

from enum import Enum
from typing import Any, NamedTuple, Sequence

from yolo_data.support import limits

_QUOTED_LENGTH = 80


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
    MISSING_PACKAGE = (
        Loss.AN_IMAGE,
        "image whose format needs another package, left out",
        "HEIC needs pillow-heif: pip install 'yolo_data[heic]'. AVIF needs Pillow 11.3 or later.",
    )
    UNDECODABLE_IMAGE = (Loss.AN_IMAGE, "image cannot be decoded", "Replace or remove it.")
    MISSING_SHARD = (
        Loss.AN_IMAGE,
        "one of a numbered series of files, of which some are missing",
        "Download the others, unless you want only these.",
    )
    COMPRESSED_SHARD = (Loss.AN_IMAGE, "compressed shard, not read", "Run gunzip on it.")
    REPEATED_IMAGE = (Loss.NOTHING, "image listed again, used once", "List it once.")
    FURTHER_PAGES = (
        Loss.NOTHING,
        "image of several pages or frames, of which only the first is read",
        "Save each page as an image of its own. If the pages of a TIFF are bands, set "
        "model.input_channels to their number.",
    )
    FLATTENED = (
        Loss.NOTHING,
        "16-bit or float image that loses nearly all its contrast",
        "Set dataset.value_range to the [low, high] of its values. yolo-data check --deep suggests "
        "one.",
    )
    BAND_COUNT = (
        Loss.AN_IMAGE,
        "image whose bands do not fit model.input_channels",
        "Set that key to the number of its bands, or remove the image.",
    )
    SHARED_IMAGES = (
        Loss.NOTHING,
        "image that is in both train and val",
        "Remove each from one split, or set dataset.val_fraction to make a new val from train.",
    )
    UNKNOWN_IMAGE_FORMAT = (
        Loss.NOTHING,
        "image of a format that is not supported, not read",
        "Convert it to PNG or JPEG.",
    )
    UNUSED_IMAGE = (
        Loss.NOTHING,
        "image that is in no split, not read",
        "Add it to a split's folder, list or annotation file, or move it out of the dataset.",
    )
    UNUSED_LABELS = (
        Loss.NOTHING,
        "labels that no split uses, not read",
        "To read them, put them beside their images or in the one folder called labels. For "
        "another format or annotation file, set dataset.format or name that file as the dataset.",
    )
    UNUSED_MANIFEST = (
        Loss.NOTHING,
        "list of images or classes that no split uses, not read",
        "To read it, name it as the dataset, or in dataset.train.file or dataset.test.file.",
    )
    UNREAD_LABELS = (
        Loss.A_BOX,
        "labels that were found but not understood",
        "The formats that can be read are YOLO, COCO, LVIS, Pascal VOC, LabelMe, CVAT for images, "
        "DOTA, metadata.jsonl, tar shards and Parquet. Convert the labels to one, and put them "
        "beside their images or in a folder called labels. from_records() takes any other.",
    )
    UNREADABLE_FOLDER = (Loss.NOTHING, "folder that cannot be listed", "Make it readable.")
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
    STORED_FRAME = (
        Loss.NOTHING,
        "stated size is the one before EXIF turns the image, so the boxes were turned with it",
        "Look at the boxes. If they are off, swap the stated width and height.",
    )
    OTHER_NAMES = (
        Loss.NOTHING,
        "class names that differ from those in use, not read",
        "Make sure that the labels follow the names in use, and remove or correct this file.",
    )
    SIMILAR_NAMES = (
        Loss.NOTHING,
        "class names that differ only in case or punctuation, kept apart",
        "If they are one class, merge them with select(classes={old: new, ...}).",
    )
    UNNAMED_CLASS = (Loss.NOTHING, "class without a name, box kept", "Add it to the names.")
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
    NOT_A_ROW = (
        Loss.A_BOX,
        "row that is not eight numbers and a class name, dropped",
        "Write x1 y1 x2 y2 x3 y3 x4 y4 name, as DOTA does.",
    )
    BBOX_COUNT = (Loss.A_BOX, "bbox that is not four values, dropped", "Write x, y, w and h.")
    BBOX_MODE = (
        Loss.A_BOX,
        "unknown bbox_mode, box dropped",
        "Write x, y, w and h in pixels, and remove bbox_mode.",
    )
    SWAPPED_CORNERS = (
        Loss.A_BOX,
        "box with swapped corners or a negative size, dropped",
        "Write the top left corner first.",
    )
    NO_BOX = (
        Loss.NOTHING,
        "label that is not a region, such as a point or a line, not a box",
        "Draw a box or a polygon if it is an object to detect.",
    )
    IGNORED_REGION = (
        Loss.NOTHING,
        "region that is marked to be ignored, not a box",
        "Remove the mark if it is an object to detect.",
    )
    GUESSED_POSES = (
        Loss.NOTHING,
        "rows that look like poses, read as a box and keypoints",
        "Confirm it with kpt_shape in data.yaml. If they are polygons, add 'task: segment' there.",
    )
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
    EXTRA_COLUMNS = (Loss.NOTHING, "confidence or track id ignored", "Remove the extra values.")
    ROTATED = (Loss.NOTHING, "rotated box, read as its enclosing box", "None is needed.")
    NO_SHAPES = (
        Loss.A_BOX,
        "dataset without the labels that dataset.task needs",
        "Choose a task that it has labels for, or name another annotation file.",
    )
    NO_OUTLINE = (
        Loss.A_BOX,
        "object without a polygon or a mask, left out of segmentation",
        "Draw its outline, or remove it.",
    )
    NO_ORIENTATION = (
        Loss.NOTHING,
        "object without an oriented box, used upright",
        "Write its four corners.",
    )
    NO_KEYPOINTS = (Loss.NOTHING, "object without keypoints, only its box used", "Label them.")
    BAD_KEYPOINTS = (
        Loss.NOTHING,
        "wrong number of keypoints, or one that is not numbers, so only the box is used",
        "Write x, y and a visibility for every keypoint, with zeros for one that is not labelled.",
    )
    STRAY_KEYPOINTS = (
        Loss.NOTHING,
        "keypoint far outside the image, not used",
        "Write keypoints in the same unit as the box.",
    )
    STRAY_OUTLINE = (
        Loss.NOTHING,
        "outline that does not fit its box",
        "Write it in the same unit as the box. A mask must have the size of its image.",
    )
    CROWD_MASK = (
        Loss.A_BOX,
        "mask that is marked as a crowd, as CVAT marks every mask, left out",
        "Set its iscrowd to 0 if it is one object, or export as 'CVAT for images'.",
    )
    SHORT_POLYGON = (Loss.NOTHING, "polygon of under three points, ignored", "Redraw or remove it.")
    BAD_OUTLINE = (Loss.NOTHING, "polygon or mask that cannot be read, ignored", "Correct it.")
    LARGE_OUTLINE = (
        Loss.NOTHING,
        f"outline of over {limits.OUTLINE_POINTS} points or mask of over {limits.MASK_PIXELS} "
        "pixels, ignored",
        "Simplify it, or split its image into several files.",
    )
    CLIPPED = (Loss.NOTHING, "box past the image's edge, clipped", "Make sure that it is right.")


class Note(NamedTuple):
    """It prints as a sentence, and its `remedy` says what to do."""

    kind: Kind
    path: str
    line: int = 0  # From 1, or 0 where the file has no lines to speak of.
    detail: str = ""
    image: str = ""  # The indexed image that it is about, if any.
    box: Sequence[float] = ()  # The box that it is about: cx, cy, w, h, as fractions.

    @property
    def remedy(self) -> str:
        return self.kind.remedy

    @property
    def place(self) -> str:
        return f"{self.path}:{self.line}" if self.line else self.path

    def __str__(self) -> str:
        return f"{self.place}: {self.kind.reason}" + (f" ({self.detail})" if self.detail else "")


def excerpt(detail: Any) -> str:
    return str(detail).strip()[:_QUOTED_LENGTH]
