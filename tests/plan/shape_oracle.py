"""Slow and obvious masks, keypoints and pastes. Each output pixel asks where it comes from."""

import copy
from dataclasses import dataclass

import cv2
import numpy as np

from tests import oracle
from tests.plan.painted import centres, inside
from yolo_data.plan.random_streams import RandomStreams, Stream


@dataclass
class Shown:
    """One object of a layer, in pixels of the output."""

    class_id: int
    number: int  # Within its image.
    mask: np.ndarray
    edge: np.ndarray  # Dense points of its outline that are in view.
    whole: np.ndarray  # All its corners.
    keypoints: np.ndarray


class View:
    def __init__(self, layer, records):
        self.layer, self.records = layer, records
        square = np.array([[0, 0], [1, 0], [1, 1], [0, 1]]) * layer.canvas_size
        backwards = cv2.getPerspectiveTransform(
            np.float32(self.carried(square)), np.float32(square)
        )
        self.canvas = cv2.perspectiveTransform(np.dstack(centres(*layer.size)), backwards)

    def carried(self, points):
        warped = np.column_stack(self.layer.warped(*points.T))
        return np.where([self.layer.flip_x, self.layer.flip_y], self.layer.size - warped, warped)

    def is_in_view(self, points):
        on_canvas = ((points >= 0) & (points <= self.layer.canvas_size)).all(axis=1)
        carried = self.carried(points)
        return on_canvas & ((carried >= 0) & (carried <= self.layer.size)).all(axis=1)

    def mask(self, polygons):
        on_canvas = ((self.canvas >= 0) & (self.canvas <= self.layer.canvas_size)).all(axis=-1)
        return inside(polygons, *self.canvas.transpose(2, 0, 1)) & on_canvas

    def objects(self):
        for image_id, pixels, *corner in self.layer.cells():
            record = self.records[image_id]
            scale = np.divide(pixels.shape[1::-1], record["image"].shape[1::-1])
            for number, class_id in enumerate(record["classes"]):
                polygons = [each * scale + corner for each in record["polygons"][number]]
                edge = np.vstack(list(map(_dense, polygons)))
                keypoints = record["keypoints"][number].copy()
                on_canvas = keypoints[:, :2] * scale + corner
                keypoints[:, :2] = self.carried(on_canvas)
                keypoints *= self.is_in_view(on_canvas)[:, None]
                if self.layer.flip_x != self.layer.flip_y:
                    keypoints = keypoints[[1, 0, 2]]
                in_view = self.carried(edge)[self.is_in_view(edge)]
                whole = self.carried(np.vstack(polygons))
                yield Shown(class_id, number, self.mask(polygons), in_view, whole, keypoints)


def _dense(polygon):
    edges = [(tuple(a), tuple(b)) for a, b in zip(polygon, np.roll(polygon, -1, axis=0))]
    real = [(a, b) for a, b in edges if (b, a) not in edges]
    return np.vstack(
        [np.linspace(a, b, int(3 * np.hypot(*np.subtract(a, b))) + 2) for a, b in real]
    )


def first_epoch(index, records, cfg, seed):
    """Yield each sample's objects, its picture, and a mask of the pixels on no cell's edge."""
    count, train = len(index), cfg.dataset.train
    order = RandomStreams(seed, 0, 0).permutation(Stream.ORDER, count)
    shifts = [0, *RandomStreams(seed, 0, 0).permutation(Stream.PARTNERS, count - 1) + 1]
    shifts = shifts[(4 if cfg.dataset.mosaic else 1) * (2 if train.mixup else 1) :]
    lone = copy.deepcopy(cfg)
    lone.dataset.mosaic = False
    pastes = [pair for pair in ((2, train.cutmix), (3, train.copy_paste)) if pair[1]]

    for position, sample in enumerate(oracle.first_epoch(index, cfg, seed)):
        objects = [each for layer in sample.layers for each in View(layer, records).objects()]
        picture, is_unmixed = sample.pixels()
        for (number, chance), shift in zip(pastes, shifts):
            streams = RandomStreams(seed, 0, 0, number)
            toss, *uniform = streams.uniform(Stream.PASTE, count, 5)[position]
            if toss >= chance:
                continue
            flips = streams.uniform(Stream.FLIPS, count, 2)[position]
            warp = streams.symmetric(Stream.WARP, count, 8)[position]
            layer = oracle.Layer(
                index, lone, [order[(position + shift) % count]], 1, flips, None, warp
            )
            view = View(layer, records)
            pasted = list(view.objects())
            stencil = _rectangle(view, uniform) if number == 2 else _chosen(pasted, uniform[3])
            for each in objects:
                _keep(each, ~stencil)
            objects += [_keep(each, stencil) for each in pasted]
            pixels, is_plain = layer.pixels()
            picture[stencil], is_unmixed = pixels[stencil], np.where(stencil, is_plain, is_unmixed)
        yield objects, picture, is_unmixed


def _rectangle(view, uniform):
    ((_, pixels, *corner),) = view.layer.cells()
    signs = np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]])
    corners = (uniform[:2] + signs * np.sqrt(uniform[2]) / 2).clip(0, 1)
    return view.mask([corners * pixels.shape[1::-1] + corner])


def _chosen(objects, uniform):
    offered = [each for each in objects if len(each.edge) or each.mask.any()]
    chosen = [each for each in offered if int(uniform * 2**53) >> each.number & 1] or offered
    return np.any([each.mask for each in chosen] + [objects[0].mask & False], axis=0)


def _keep(shown, is_left):
    x, y = centres(*is_left.shape[::-1])
    shown.mask = shown.mask & is_left
    for point in shown.keypoints:
        point *= is_left[(abs(x - point[0]) < 1) & (abs(y - point[1]) < 1)].any()
    return shown
