"""The random warp, and the flips."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Sequence

import cv2
import numpy as np

from yolo_data.batching.letterbox import FILL
from yolo_data.errors import DataError
from yolo_data.plan.box_kernel import carry_boxes
from yolo_data.plan.warp import warp_matrices
from yolo_data.support.arguments import whole_number
from yolo_data.transforms.inputs import (
    Pair,
    PilPair,
    bytes_and_labels,
    check_strength,
    corners_of,
    pil_image,
    wh_of,
)

# OpenCV puts the centre of pixel `i` at `i`, and we put it at `i + 0.5`.
_OURS_FROM_OPENCV = np.array([[1, 0, 0.5], [0, 1, 0.5], [0, 0, 1]])


class HorizontalFlip:
    """Always mirrors left and right. Returns PIL."""

    def __call__(self, pair: Pair) -> PilPair:
        pixels, labels = bytes_and_labels(pair)
        labels[:, 1] = 1 - labels[:, 1]
        return pil_image(cv2.flip(pixels, 1)), labels


class VerticalFlip:
    """Always mirrors top and bottom. Returns PIL."""

    def __call__(self, pair: Pair) -> PilPair:
        pixels, labels = bytes_and_labels(pair)
        labels[:, 2] = 1 - labels[:, 2]
        return pil_image(cv2.flip(pixels, 0)), labels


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
            raise DataError(f"border_to_remove must be a (height, width), not {border!r}.")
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
        before, after = _visible_boxes(labels, image_wh, matrix, output_wh)
        stays = self.box_candidates(
            corners_of(before, image_wh).T * zoom, corners_of(after, output_wh).T
        )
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


def _visible_boxes(
    labels: np.ndarray, image_wh: tuple[int, int], matrix: np.ndarray, output_wh: tuple[int, int]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the labels of which anything is left in the output, before the warp and after it."""
    # The planner's loop, on a sample of one tile. Each row's number rides in place of its class.
    numbered = np.column_stack([np.arange(len(labels), dtype=np.float64), labels[:, 1:]])
    whole = np.array([[[0, 0, *image_wh]]], np.float64)
    carried, counts = np.empty_like(numbered), np.empty(1, np.int64)
    carry_boxes(
        image_ids=np.zeros((1, 1), np.int64),
        placed=whole,
        windows=whole,
        output_from_canvas=matrix[None, None],
        zoom=np.ones((1, 1)),
        box_rows=numbered,
        box_offsets=np.array([0, len(labels)]),
        output_wh=output_wh,
        limits=(0.0, np.inf, 0.0),
        out=carried,
        counts=counts,
    )
    after = carried[: counts[0]]
    before = labels[after[:, 0].astype(np.int64)]
    after[:, 0] = before[:, 0]
    return before, after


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
