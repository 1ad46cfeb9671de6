"""A slow and obvious pipeline: resize, paste, warp, flip, mix, recolour, cut out.

It takes one sample at a time, shares only the raw random numbers with the package, and composes no
matrices.
"""

import math
from dataclasses import dataclass
from fractions import Fraction

import cv2
import numpy as np
from PIL import Image

from yolo_data.plan.random_streams import RandomStreams, Stream


@dataclass
class Layer:
    """One mosaic or letterboxed image, warped and flipped."""

    index: object
    cfg: object
    image_ids: list
    mosaic: float  # In [0, 1), as are the flips.
    flips: np.ndarray
    centre: np.ndarray  # In [-1, 1) before its strength is applied, as is the warp.
    warp: np.ndarray

    def __post_init__(self):
        self.size, self.train = output_wh(self.cfg), self.cfg.dataset.train
        self.is_mosaic = self.cfg.dataset.mosaic and self.mosaic < self.train.mosaic_probability
        self.canvas_size = self.size * (2 if self.is_mosaic else 1)
        self.zoom = 1 + self.warp[3] * self.train.scale
        self.flip_x = self.flips[0] < self.train.fliplr
        self.flip_y = self.flips[1] < self.train.flipud

    def cells(self):
        """Yield each image's id, resized pixels, and left and top on the canvas."""
        for number, image_id in enumerate(self.image_ids[: 4 if self.is_mosaic else 1]):
            image = Image.open(self.index.path(image_id)).convert("RGB")
            ratio = min(map(Fraction, self.size.tolist(), image.size))
            width, height = (max(round(side * ratio), 1) for side in image.size)
            pixels = cv2.resize(np.array(image), (width, height), interpolation=cv2.INTER_AREA)
            if self.is_mosaic:
                x, y = map(round, self.size * (1 + self.centre * self.train.mosaic_jitter))
                yield image_id, pixels, x - width * (number in (0, 2)), y - height * (number < 2)
            else:
                yield image_id, pixels, (self.size[0] - width) // 2, (self.size[1] - height) // 2

    def warped(self, x, y):
        """Carry a canvas point to the output, short of the flips."""
        x, y = x - self.canvas_size[0] / 2, y - self.canvas_size[1] / 2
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
        for image_id, pixels, left, top in self.cells():
            height, width = pixels.shape[:2]
            for class_id, cx, cy, w, h in self.index.boxes(image_id).tolist():
                near = (left + (cx - w / 2) * width, top + (cy - h / 2) * height)
                far = (left + (cx + w / 2) * width, top + (cy + h / 2) * height)
                xs, ys = np.clip([near, far], 0, self.canvas_size).T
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
        return rows

    def pixels(self):
        """Return the (H, W, 3) float picture, and a mask of the pixels that mix no two cells."""
        margin = max(self.size)
        canvas = np.full((*self.canvas_size[::-1] + 2 * margin, 4), 114.0)
        for number, (_, pixels, left, top) in enumerate(self.cells()):
            region = canvas[margin + top :, margin + left :][: len(pixels), : pixels.shape[1]]
            region[..., :3], region[..., 3] = pixels, number
        canvas = np.pad(canvas[margin:-margin, margin:-margin], 2, constant_values=114)[..., 2:-2]

        square = np.float32(np.array([[0, 0], [1, 0], [1, 1], [0, 1]]) * self.canvas_size)
        backwards = cv2.getPerspectiveTransform(
            np.float32([self.warped(*p) for p in square]), square
        )
        centres = np.dstack(np.meshgrid(*map(np.arange, self.size))) + 0.5
        points = (cv2.perspectiveTransform(centres, backwards) + 1.5).clip(
            0, self.canvas_size + 2.5
        )
        (x, y), (across, down) = points.astype(int).transpose(2, 0, 1), np.split(points % 1, 2, 2)
        corners = [canvas[y + dy, x + dx] for dy in (0, 1) for dx in (0, 1)]
        upper = corners[0] * (1 - across) + corners[1] * across
        lower = corners[2] * (1 - across) + corners[3] * across
        picture = (upper * (1 - down) + lower * down)[..., :3]
        is_unmixed = np.ptp([corner[..., 3] for corner in corners], axis=0) == 0
        axes = [axis for axis, flips in enumerate([self.flip_y, self.flip_x]) if flips]
        return np.flip(picture, axes), np.flip(is_unmixed, axes)


@dataclass
class Sample:
    cfg: object
    layers: list
    colour: np.ndarray  # In [-1, 1). The fields below are in [0, 1).
    mixup: np.ndarray
    cutout: float
    patch_numbers: np.ndarray

    def __post_init__(self):
        self.train = self.cfg.dataset.train
        if not self.mixup[0] < self.train.mixup:
            del self.layers[1:]

    def patches(self):
        """Yield each patch's scale, its corners and its colour."""
        size = output_wh(self.cfg)
        for scale, uniform in zip(self.train.cutout_scales, self.patch_numbers):
            choices = [range(1, int(side * scale)) for side in size]
            if self.cutout < self.train.cutout and all(choices):
                width, height = map(_pick, choices, uniform[:2])
                x, y = map(_pick, map(range, size), uniform[2:4])
                x0, y0 = max(x - width // 2, 0), max(y - height // 2, 0)
                corners = (x0, y0, min(x0 + width, size[0]), min(y0 + height, size[1]))
                yield (
                    scale,
                    corners,
                    [_pick(range(64, 191), uniform_number) for uniform_number in uniform[4:]],
                )

    def boxes(self):
        """Return rows of class from 0, x0, y0, x1, y1 in output pixels."""
        rows = [row for layer in self.layers for row in layer.boxes()]
        for scale, corners, _ in self.patches():
            if scale > self.train.cutout_scaled_treshold:
                limit = self.train.cutout_obscured_pct
                rows = [row for row in rows if _covered_share(row[1:], corners) < limit]
        return np.array(rows).reshape(-1, 5)

    def pixels(self):
        """Return the (H, W, 3) float picture, and a mask of the pixels on no cell's edge."""
        pictures, masks = zip(*(layer.pixels() for layer in self.layers))
        share = np.median(self.mixup[1:])
        picture = pictures[0] * (1 - share) + pictures[-1] * share
        if self.cfg.dataset.color:
            reach = [self.train.hsv_h_gain, self.train.hsv_s_gain, self.train.hsv_v_gain]
            hsv = cv2.cvtColor(np.float32(picture / 255), cv2.COLOR_RGB2HSV)
            hsv = hsv * (1 + self.colour * reach)
            hsv = np.dstack([hsv[..., 0] % 360, hsv[..., 1:].clip(0, 1)])
            picture = cv2.cvtColor(np.float32(hsv), cv2.COLOR_HSV2RGB) * 255
        for _, (x0, y0, x1, y1), colour in self.patches():
            picture[y0:y1, x0:x1] = colour
        return picture, masks[0] & masks[-1]


def output_wh(cfg):
    sides = (cfg.model.image_width, cfg.model.image_height)
    return np.array([side or cfg.model.image_size for side in sides])


def _pick(choices, uniform_number):
    return choices[int(uniform_number * len(choices))]


def _covered_share(box, patch):
    width = max(min(box[2], patch[2]) - max(box[0], patch[0]), 0)
    height = max(min(box[3], patch[3]) - max(box[1], patch[1]), 0)
    return width * height / ((box[2] - box[0]) * (box[3] - box[1]))


def first_epoch(index, cfg, seed):
    """Return the training samples of a dataset that has from 4 (8 for mixup) to 512 images."""
    streams, count, cells = RandomStreams(seed, 0, 0), len(index), 4 if cfg.dataset.mosaic else 1
    order = streams.permutation(Stream.ORDER, count)
    shifts = [0, *streams.permutation(Stream.PARTNERS, count - 1) + 1]

    def layers(layer_streams, layer_shifts):
        numbers = zip(
            layer_streams.uniform(Stream.MOSAIC, count),
            layer_streams.uniform(Stream.FLIPS, count, 2),
            layer_streams.symmetric(Stream.MOSAIC_CENTRE, count, 2),
            layer_streams.symmetric(Stream.WARP, count, 8),
        )
        return [
            Layer(
                index, cfg, [order[(position + shift) % count] for shift in layer_shifts], *values
            )
            for position, values in enumerate(numbers)
        ]

    pairs = zip(
        layers(streams, shifts[:cells]), layers(RandomStreams(seed, 0, 0, 1), shifts[cells:])
    )
    numbers = zip(
        streams.symmetric(Stream.COLOUR, count, 3),
        streams.uniform(Stream.MIXUP, count, 64),
        streams.uniform(Stream.CUTOUT, count),
        streams.uniform(Stream.PATCHES, count, len(cfg.dataset.train.cutout_scales), 7),
    )
    return [Sample(cfg, list(pair), *values) for pair, values in zip(pairs, numbers)]
