"""A slow and obvious pipeline: resize, paste, warp, recolour and flip, one sample at a time.

It shares only the raw random numbers with the package, and composes no matrices.
"""

import math
from dataclasses import dataclass

import cv2
import numpy as np
from PIL import Image

from yolo_data.plan.draws import Draws, Stream


@dataclass
class Sample:
    index: object
    cfg: object
    image_ids: list
    centre: np.ndarray  # Each of these is in [-1, 1), before its strength is applied.
    warp: np.ndarray
    colour: np.ndarray
    flips: np.ndarray  # In [0, 1).

    def __post_init__(self):
        self.size, self.train = self.cfg.model.image_size, self.cfg.dataset.train
        self.canvas_size = self.size * (2 if self.cfg.dataset.mosaic else 1)
        self.zoom = 1 + self.warp[3] * self.train.scale
        self.flip_x = self.flips[0] < self.train.fliplr
        self.flip_y = self.flips[1] < self.train.flipud

    def tiles(self):
        """Yield each image's id, resized pixels, and left and top on the canvas."""
        for number, image_id in enumerate(self.image_ids):
            image = Image.open(self.index.path(image_id)).convert("RGB")
            width, height = (max(round(s * self.size / max(image.size)), 1) for s in image.size)
            pixels = cv2.resize(np.array(image), (width, height), interpolation=cv2.INTER_AREA)
            if self.cfg.dataset.mosaic:
                x, y = (round(self.size * (1 + u * self.train.mosaic_jitter)) for u in self.centre)
                yield image_id, pixels, x - width * (number in (0, 2)), y - height * (number < 2)
            else:
                yield image_id, pixels, (self.size - width) // 2, (self.size - height) // 2

    def warped(self, x, y):
        """Carry a canvas point to the output, short of the flips."""
        x, y = x - self.canvas_size / 2, y - self.canvas_size / 2
        depth = 1 + (self.warp[0] * x + self.warp[1] * y) * self.train.perspective
        x, y = self.zoom * x / depth, self.zoom * y / depth
        angle = math.radians(self.warp[2] * self.train.degrees)
        x, y = x * math.cos(angle) + y * math.sin(angle), y * math.cos(angle) - x * math.sin(angle)
        shear_x, shear_y = (math.tan(math.radians(u * self.train.shear)) for u in self.warp[4:6])
        x, y = x + shear_x * y, y + shear_y * x
        shift_x, shift_y = (0.5 + self.warp[6:8] * self.train.translate) * self.size
        return x + shift_x, y + shift_y

    def boxes(self):
        """Return rows of class from 0, x0, y0, x1, y1 in output pixels."""
        rows = []
        for image_id, pixels, left, top in self.tiles():
            height, width = pixels.shape[:2]
            for class_id, cx, cy, w, h in self.index.boxes(image_id).tolist():
                xs = np.clip(left + np.array([cx - w / 2, cx + w / 2]) * width, 0, self.canvas_size)
                ys = np.clip(top + np.array([cy - h / 2, cy + h / 2]) * height, 0, self.canvas_size)
                points = np.clip([self.warped(x, y) for x in xs for y in ys], 0, self.size)
                points = np.where([self.flip_x, self.flip_y], self.size - points, points)
                (x0, y0), (x1, y1) = points.min(axis=0), points.max(axis=0)
                short, long = sorted([x1 - x0, y1 - y0])
                whole_area = (xs[1] - xs[0]) * (ys[1] - ys[0]) * self.zoom**2
                if (
                    whole_area > 0
                    and short > self.train.min_box_side
                    and long / short < self.train.max_box_aspect
                    and short * long / whole_area > self.train.min_box_visible
                ):
                    rows.append([class_id, x0, y0, x1, y1])
        return np.array(rows).reshape(-1, 5)

    def pixels(self):
        """Return the (H, W, 3) float picture, and a mask of the pixels that mix no two tiles."""
        margin = self.size
        canvas = np.full((self.canvas_size + 2 * margin,) * 2 + (4,), 114.0)
        for number, (_, pixels, left, top) in enumerate(self.tiles()):
            region = canvas[margin + top :, margin + left :][: len(pixels), : pixels.shape[1]]
            region[..., :3], region[..., 3] = pixels, number
        canvas = np.pad(canvas[margin:-margin, margin:-margin], 2, constant_values=114)[..., 2:-2]

        square = np.float32([[0, 0], [1, 0], [1, 1], [0, 1]]) * self.canvas_size
        backwards = cv2.getPerspectiveTransform(
            np.float32([self.warped(*p) for p in square]), square
        )
        centres = np.dstack(np.meshgrid(np.arange(self.size), np.arange(self.size))) + 0.5
        places = (cv2.perspectiveTransform(centres, backwards) + 1.5).clip(0, len(canvas) - 1.5)
        (x, y), (across, down) = places.astype(int).transpose(2, 0, 1), np.split(places % 1, 2, 2)
        corners = [canvas[y + dy, x + dx] for dy in (0, 1) for dx in (0, 1)]
        upper = corners[0] * (1 - across) + corners[1] * across
        lower = corners[2] * (1 - across) + corners[3] * across
        picture = (upper * (1 - down) + lower * down)[..., :3]
        is_unmixed = np.ptp([corner[..., 3] for corner in corners], axis=0) == 0

        if self.cfg.dataset.color:
            reach = [self.train.hsv_h_gain, self.train.hsv_s_gain, self.train.hsv_v_gain]
            hsv = cv2.cvtColor(np.float32(picture / 255), cv2.COLOR_RGB2HSV) * (
                1 + self.colour * reach
            )
            hsv = np.dstack([hsv[..., 0] % 360, hsv[..., 1:].clip(0, 1)])
            picture = cv2.cvtColor(np.float32(hsv), cv2.COLOR_HSV2RGB) * 255
        axes = [axis for axis, flips in enumerate([self.flip_y, self.flip_x]) if flips]
        return np.flip(picture, axes), np.flip(is_unmixed, axes)


def first_epoch(index, cfg, seed):
    """Return the training samples of a dataset that has from 4 to 512 images."""
    draws, count = Draws(seed, 0, 0), len(index)
    order = draws.permutation(Stream.ORDER, count)
    shifts = (
        [0, *draws.permutation(Stream.PARTNERS, count - 1)[:3] + 1] if cfg.dataset.mosaic else [0]
    )
    numbers = zip(
        draws.symmetric(Stream.MOSAIC_CENTRE, count, 2),
        draws.symmetric(Stream.WARP, count, 8),
        draws.symmetric(Stream.COLOUR, count, 3),
        draws.uniform(Stream.FLIPS, count, 2),
    )
    return [
        Sample(index, cfg, [order[(place + shift) % count] for shift in shifts], *own)
        for place, own in enumerate(numbers)
    ]
