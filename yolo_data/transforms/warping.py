"""The random warp, and the flips."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Sequence

import cv2
import numpy as np
from PIL import Image

from yolo_data.errors import DataError
from yolo_data.layout.letterbox import FILL
from yolo_data.plan.corners import pixel_corners
from yolo_data.plan.warp import warp_matrices
from yolo_data.support.arguments import whole_number
from yolo_data.support.wording import quoted
from yolo_data.transforms.boxes import carried_labels
from yolo_data.transforms.inputs import (
    Pair,
    PilPair,
    bytes_and_labels,
    check_strength,
    pil_and_labels,
    pil_image,
    wh_of,
)

# OpenCV puts the centre of pixel `i` at `i`, and we put it at `i + 0.5`.
_OURS_FROM_OPENCV = np.array([[1, 0, 0.5], [0, 1, 0.5], [0, 0, 1]])


class HorizontalFlip:
    """Always mirrors left and right. Returns PIL."""

    def __call__(self, pair: Pair) -> PilPair:
        image, labels = pil_and_labels(pair)
        labels[:, 1] = 1 - labels[:, 1]
        return _flipped(image, Image.Transpose.FLIP_LEFT_RIGHT), labels


class VerticalFlip:
    """Always mirrors top and bottom. Returns PIL."""

    def __call__(self, pair: Pair) -> PilPair:
        image, labels = pil_and_labels(pair)
        labels[:, 2] = 1 - labels[:, 2]
        return _flipped(image, Image.Transpose.FLIP_TOP_BOTTOM), labels


@dataclass(eq=False)
class RandomPerspective:
    """Tilts, rotates, zooms, shears and shifts at random, as the loader does. Returns PIL.

    The output is smaller than the input by `border_to_remove`, a (height, width) in pixels. A box
    becomes the hull of its corners, and stays if `box_candidates` passes it.
    """

    degrees: float = 10
    translate: float = 0.1
    scale: float = 0.1
    shear: float = 10
    perspective: float = 0.0
    border_to_remove: Sequence[int] = (0, 0)

    def __post_init__(self) -> None:
        for name in ("degrees", "translate", "perspective"):
            check_strength(name, getattr(self, name))
        # At these limits the picture can flatten to a point or a line.
        check_strength("scale", self.scale, below=1)
        check_strength("shear", self.shear, below=45)
        border = self.border_to_remove
        if np.shape(border) != (2,):
            raise DataError(f"border_to_remove must be a (height, width), not {quoted(border)}.")
        self.border_to_remove = tuple(whole_number("border_to_remove", side, 0) for side in border)

    def __call__(self, pair: Pair) -> PilPair:
        pixels, labels = bytes_and_labels(pair)
        width, height = image_wh = wh_of(pixels)
        output_wh = width - self.border_to_remove[1], height - self.border_to_remove[0]
        if min(output_wh) < 1:
            raise DataError(
                f"border_to_remove={self.border_to_remove} leaves nothing of an image {height} "
                f"high and {width} wide."
            )
        (matrix,), (zoom,) = warp_matrices(
            np.random.uniform(-1, 1, (1, 8)),
            image_wh,
            output_wh,
            degrees=self.degrees,
            translate=self.translate,
            scale=self.scale,
            shear=self.shear,
            perspective=self.perspective,
        )
        whole = np.array([0, 0, width, height])
        after, places = carried_labels(labels, whole, image_wh, matrix, output_wh)
        before = pixel_corners(labels[places, 1:], image_wh).clip(0, np.tile(image_wh, 2))
        stays = self.box_candidates(before.T * zoom, pixel_corners(after[:, 1:], output_wh).T)
        return pil_image(_warped(pixels, matrix, output_wh)), after[stays].astype(labels.dtype)

    def box_candidates(
        self,
        boxes1: np.ndarray,
        boxes2: np.ndarray,
        wh_threshold: float = 2.0,
        aspect_ratio_threshold: float = 20.0,
        area_threshold: float = 0.2,
    ) -> np.ndarray:
        """Say which boxes stay, from (4, n) corners before the warp (but zoomed) and after it."""
        old_sides, sides = boxes1[2:] - boxes1[:2], boxes2[2:] - boxes2[:2]
        short, long = sides.min(axis=0), sides.max(axis=0)
        return (
            (short > wh_threshold)
            & (long < aspect_ratio_threshold * short)
            & (short * long > area_threshold * old_sides.prod(axis=0))
        )


def _flipped(image: Image.Image, method: Image.Transpose) -> Image.Image:
    flipped = image.transpose(method)
    flipped.info.clear()  # The file's tags, such as its orientation, do not describe these pixels.
    return flipped


def _warped(pixels: np.ndarray, matrix: np.ndarray, output_wh: tuple[int, int]) -> np.ndarray:
    backwards = np.linalg.inv(matrix @ _OURS_FROM_OPENCV) @ _OURS_FROM_OPENCV
    flags, fill = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP, (FILL, FILL, FILL)
    if not matrix[2, :2].any():
        return cv2.warpAffine(pixels, backwards[:2], output_wh, flags=flags, borderValue=fill)
    warped = cv2.warpPerspective(pixels, backwards, output_wh, flags=flags, borderValue=fill)
    # Beyond the horizon, OpenCV draws a mirror image of what lies behind the viewer.
    y, x = np.ogrid[: output_wh[1], : output_wh[0]]
    warped[backwards[2, 0] * x <= -backwards[2, 1] * y - backwards[2, 2]] = FILL
    return warped
