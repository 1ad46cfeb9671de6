"""Graphcore's transform classes, in OpenCV and numpy. The Loader does the same in one pass.

Each is called with one `(image, labels)` pair and returns one. An image is a PIL image, or an
(H, W) or (H, W, C) array of RGB or grey levels. Labels are (n, 5) rows of class, cx, cy, w, h, as
fractions of the image. Floats keep their dtype, and the caller's array is never changed. Random
choices come from numpy's global generator.
"""

from yolo_data.transforms.colour import HSV, Cutout
from yolo_data.transforms.conversion import ToNumpy, ToTensor
from yolo_data.transforms.geometry import (
    HorizontalFlip,
    Mosaic,
    Pad,
    PadNumpy,
    RandomPerspective,
    ResizeImage,
    VerticalFlip,
)

__all__ = [
    "HSV",
    "Cutout",
    "HorizontalFlip",
    "Mosaic",
    "Pad",
    "PadNumpy",
    "RandomPerspective",
    "ResizeImage",
    "ToNumpy",
    "ToTensor",
    "VerticalFlip",
]
