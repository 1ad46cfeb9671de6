"""Datasets of one 64x48 image in each format, and what a loader makes of their shapes."""

import json

import numpy as np

from tests.helpers import one_epoch, texture, write
from tests.plan.painted import centres, inside, task_config
from yolo_data import open_index
from yolo_data.index.notes import Kind

TRIANGLE, SQUARE = [[8, 8], [40, 12], [16, 44]], [[44, 20], [60, 20], [60, 36], [44, 36]]
PLANES = {"dataset.mask_layout": "planes"}


def opened(data, task):
    return open_index(data, "train", {"dataset.task": task})


def batch_of(data, task):
    return one_epoch(data, task_config(task, 64, PLANES), mode="test", batch_size=1)


def masks_of(data):
    """The image is 64x48, so it lies 8 pixels down."""
    batch = batch_of(data, "segment")
    return batch.masks[0, batch.mask()[0], 8:56].numpy() > 0


def keypoints_of(data):
    batch = batch_of(data, "pose")
    return batch.keypoints_to_original()[0, batch.mask()[0]].numpy().round(3).tolist()


def filled(*polygons):
    return inside(map(np.array, polygons), *centres(64, 48))


def notes_of(data, task, but=Kind.STRAY_OUTLINE):
    """Most boxes here take no account of their outlines."""
    return [(note.kind, note.line) for note in opened(data, task).notes if note.kind is not but]


def yolo(folder, rows, manifest=""):
    write(folder / "images/a.png", texture(64, 48))
    write(folder / "labels/a.txt", rows)
    write(folder / "data.yaml", f"names: [thing]\n{manifest}")
    return folder


def fractions(points):
    return " ".join(map(str, np.divide(points, (64, 48)).ravel()))


def coco(folder, *objects, keypoints=(), image=None):
    write(folder / "a.png", texture(64, 48))
    plain = {"image_id": 1, "category_id": 1}
    content = {
        "images": [{"id": 1, "file_name": "a.png", **(image or {})}],
        "categories": [{"id": 1, "name": "thing", "keypoints": list(keypoints)}],
        "annotations": [
            {"id": n, **plain, "bbox": [4, 4, 50 - n, 40], **keys} for n, keys in enumerate(objects)
        ],
    }
    return write(folder / "instances.json", json.dumps(content))


def labelme(folder, *shapes):
    write(folder / "a.png", texture(64, 48))
    write(folder / "a.json", json.dumps({"shapes": [{"label": "thing", **s} for s in shapes]}))
    return folder


def cvat(folder, elements):
    write(folder / "images/a.png", texture(64, 48))
    labels = "<meta><task><labels><label><name>thing</name></label></labels></task></meta>"
    image = f'<image name="a.png" width="64" height="48">{elements}</image>'
    write(
        folder / "annotations.xml",
        f"<annotations><version>1.1</version>{labels}{image}</annotations>",
    )
    return folder


def flat(points):
    return np.ravel(points).tolist()


def runs_of(pixels):
    edges = np.flatnonzero(np.diff(pixels.astype(int), prepend=0))
    return np.diff([0, *edges, pixels.size]).tolist()


def speckles(seed):
    """Return a mask with holes, islands in them, and pixels that touch only at a corner."""
    return np.random.default_rng(seed).random((48, 64)) < 0.3 + 0.15 * seed


def beside(folder, name, text):
    write(folder / "a.png", texture(64, 48))
    write(folder / name, text)
    return folder
