"""Graphcore's transform classes, beside the same work on the pixels alone."""

from __future__ import annotations

from functools import partial, reduce

import cv2
import numpy as np
from PIL import Image

from cases.bench import Bench
from yolo_data import transforms

GREY = (114, 114, 114)
LABELS = np.tile([0, 0.5, 0.5, 0.2, 0.4], (8, 1))
SIZES = {"": (640, 480), "-1080p": (1920, 1080)}


def pasted(image: Image.Image, side: int, corners) -> Image.Image:
    canvas = Image.new("RGB", (side, side), GREY)
    for corner in corners:
        canvas.paste(image, corner)
    return canvas


def resize(image):
    plain = partial(image.resize, (416, 416 * image.height // image.width), Image.Resampling.BOX)
    return transforms.ResizeImage(416), "Pillow", plain


def pad(image):
    return transforms.Pad(image.width), "Pillow", partial(pasted, image, image.width, [(0, 80)])


def mosaic(image):
    side = image.width
    join = transforms.Mosaic(side, 3)
    corners = [(x, y) for x in (0, side) for y in (side - image.height, side)]
    return lambda pair: join([pair] * 4), "Pillow", partial(pasted, image, 2 * side, corners)


def warp(image):
    matrix, method = (0.95, 0.1, 5, -0.1, 0.95, 30), Image.Resampling.BILINEAR
    plain = partial(image.transform, image.size, Image.Transform.AFFINE, matrix, method)
    return transforms.RandomPerspective(), "Pillow", plain


def hsv(image):
    def plain():
        changed = cv2.LUT(cv2.cvtColor(np.asarray(image), cv2.COLOR_RGB2HSV), table)
        return Image.fromarray(cv2.cvtColor(changed, cv2.COLOR_HSV2RGB))

    table = (np.arange(256)[:, None, None] * [1, 0.8, 0.9]).astype(np.uint8)
    return transforms.HSV(0.015, 0.7, 0.4), "OpenCV, in 8 bits", plain


def flip(image):
    plain = partial(image.transpose, Image.Transpose.FLIP_LEFT_RIGHT)
    return transforms.HorizontalFlip(), "Pillow", plain


def cutout(image):
    ours = transforms.Cutout([0.5, 0.25, 0.25, *[0.125] * 4, *[0.0625] * 8], 0.6)
    return ours, "A copy into numpy", partial(np.array, image)


def to_tensor(image):
    from torchvision.transforms.functional import to_tensor

    return transforms.ToTensor(90, "float"), "torchvision", partial(to_tensor, image)


def chain(image):
    """These are the steps of Graphcore's test mode."""
    from torchvision.transforms.functional import pil_to_tensor

    def plain():
        resized = image.resize((896, 896 * image.height // image.width), Image.Resampling.BILINEAR)
        return pil_to_tensor(pasted(resized, 896, [(0, 80)])).contiguous()

    steps = transforms.ResizeImage(896), transforms.Pad(896), transforms.ToTensor(90, "uint")
    return partial(reduce, lambda pair, step: step(pair), steps), "Pillow", plain


def compare(title, sides_of, size, bench: Bench):
    image = Image.open(bench.dataset("photos").images[0]).convert("RGB").resize(size)
    ours, other_name, other = sides_of(image)
    work = f"{title}, {size[0]}x{size[1]}"
    return bench.per_call(work, partial(ours, (image, LABELS)), other_name, other)


_TRANSFORMS = {
    "resize": ("`ResizeImage`", resize),
    "pad": ("`Pad`", pad),
    "mosaic": ("`Mosaic`", mosaic),
    "warp": ("`RandomPerspective`", warp),
    "hsv": ("`HSV`", hsv),
    "flip": ("`HorizontalFlip`", flip),
    "cutout": ("`Cutout`", cutout),
    "to-tensor": ("`ToTensor`", to_tensor),
    "chain": ("`ResizeImage`, `Pad` and `ToTensor`", chain),
}
CASES = {
    f"transforms/{name}{suffix}": partial(compare, title, sides_of, size)
    for name, (title, sides_of) in _TRANSFORMS.items()
    for suffix, size in SIZES.items()
}
