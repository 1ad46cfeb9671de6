"""What users store (exports, packed shards and states), and the datasets that it comes from."""

import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from yolo_data import Loader, load_config

from . import summaries
from .datasets import NAMES, SMALL, Picture, pixels, write_dataset

STORED = Path(__file__).parent / "0.3.0"
_PICTURES = [Picture(f"{n}.png", 40 + 3 * n, 34 - n, 0) for n in range(8)]
_SPLITS = {"train": _PICTURES[:6], "val": _PICTURES[6:]}
_ROD = "0 0.1 0.2 0.2 0.1 0.9 0.8 0.8 0.9\n"
_BOX = "0 0.3 0.5 0.4 0.6\n"
_GRID = "".join(
    f"0 {(x + 0.5) / 20} {(y + 0.5) / 20} 0.04 0.04\n" for x in range(20) for y in range(20)
)
_NAMES = f"names: [{', '.join(NAMES)}]\n"


class Export(NamedTuple):
    source: str
    format: str
    task: str = "detect"
    max_side: object = None


EXPORTS = {
    **{f"boxes-{name}": Export("boxes", name) for name in ("yolo", "coco", "shards")},
    "boxes-shrunk-shards": Export("boxes", "shards", max_side=32),
    **{
        f"segment-{name}": Export("outlines", name, "segment")
        for name in ("yolo", "coco", "shards")
    },
    **{f"pose-{name}": Export("poses", name, "pose") for name in ("yolo", "coco", "shards")},
    **{f"obb-{name}": Export("rods", name, "obb") for name in ("yolo", "shards")},
    "coco-shards": Export("coco", "shards"),
}


class Run(NamedTuple):
    source: str  # A dataset of `write_sources`, or else an export.
    keys: dict
    recipe: str = "training-640"
    mode: str = "train"

    def loader(self, sources, keys=None, batch_size=2):
        pairs = {"model.image_size": 64, **self.keys, **(keys or {})}
        cfg = load_config(self.recipe, [word for pair in pairs.items() for word in pair])
        data = sources.get(self.source, STORED / "exports" / self.source)
        return Loader(data, cfg, mode=self.mode, batch_size=batch_size, device="cpu", verbose=False)


RUNS = {
    "mosaic": Run("small", {}),
    "detr": Run("small", {}, "training-detr"),
    "tiles": Run("small", {"dataset.tile_size": 96}),
    "shard-order": Run("boxes-shards", {"dataset.train.shuffle": "shards"}),
    "val-fraction": Run("small", {"dataset.val_fraction": 0.3}),
    "outlines-as-boxes": Run("outlines", {}),
    "copy-paste": Run("outlines", {"dataset.task": "segment", "dataset.train.copy_paste": 0.5}),
    "turned-masks": Run("outlines", {"dataset.task": "segment", "dataset.train.degrees": 30}),
    "turned-boxes": Run("small", {"dataset.train.degrees": 30}),
    "pose": Run("poses", {"dataset.task": "pose"}),
    "obb": Run("rods", {"dataset.task": "obb"}),
    "given-range": Run("deep", {"dataset.value_range": [0, 4095]}),
    # Later defaults give other samples for these.
    "crowded": Run("crowded", {"model.image_size": 128}),
    "left-and-right": Run("sides", {}),
    "turned-outlines": Run("outlines", {"dataset.train.degrees": 30}),
    "tiled-outlines": Run("outlines", {"dataset.tile_size": 32}),
    "twelve-bits": Run("deep", {}),
    "one-channel": Run("grey", {}),
    "empty-tiles": Run("small", {"dataset.tile_size": 48, "dataset.tile_empty_share": 0.1}),
    "empty-tiles-in-shards": Run(
        "corners-shards", {"dataset.tile_size": 32, "dataset.tile_empty_share": 0.5}
    ),
}
EXPORTS["corners-shards"] = Export("corners", "shards")


def write_sources(folder):
    """Write the datasets, and return their folders by name."""
    poses = f"{_NAMES}kpt_shape: [2, 3]\nflip_idx: [1, 0]\n"
    return {
        "small": write_dataset(folder / "small", SMALL),
        "boxes": _yolo(folder / "boxes", _BOX + "2 0.7 0.4 0.3 0.5\n"),
        "corners": _yolo(folder / "corners", "1 0.07 0.5 0.12 0.4\n"),
        "outlines": _yolo(folder / "outlines", _ROD + "1 0.5 0.1 0.95 0.1 0.9 0.6\n"),
        "rods": _yolo(folder / "rods", _ROD),
        "poses": _yolo(folder / "poses", "1 0.5 0.5 0.6 0.6 0.3 0.4 2 0.7 0.6 1\n", poses),
        "crowded": _yolo(folder / "crowded", _GRID),
        "sides": _yolo(folder / "sides", _BOX, "names: [turn_left, turn_right]\n"),
        "grey": _yolo(folder / "grey", _BOX, f"{_NAMES}channels: 1\n"),
        "deep": _yolo(folder / "deep", _BOX, levels=lambda rgb: rgb[..., 0].astype(np.uint16) * 16),
        "coco": _coco(folder / "coco"),
    }


def _yolo(folder, rows, entries=_NAMES, levels=np.asarray):
    for split, pictures in _SPLITS.items():
        (folder / "images" / split).mkdir(parents=True)
        (folder / "labels" / split).mkdir(parents=True)
        for picture in pictures:
            file = folder / "images" / split / picture.name
            Image.fromarray(levels(pixels(picture))).save(file)
            (folder / "labels" / split / f"{file.stem}.txt").write_text(rows)
    (folder / "data.yaml").write_text(f"train: images/train\nval: images/val\n{entries}")
    return folder


def _coco(folder):
    """Its ids have gaps, and each image has a crowd."""
    (folder / "annotations").mkdir(parents=True)
    for split, pictures in _SPLITS.items():
        (folder / split).mkdir()
        images, annotations = [], []
        for number, picture in enumerate(pictures, 50):
            Image.fromarray(pixels(picture)).save(folder / split / picture.name)
            size = {"width": picture.width, "height": picture.height}
            images.append({"id": number, "file_name": picture.name, **size})
            for is_crowd, box in enumerate([[2, 3, 20, 15], [24, 5, 12, 18]]):
                ids = {"id": 2 * number + is_crowd, "image_id": number, "category_id": 7}
                annotations.append({**ids, "bbox": box, "area": 200, "iscrowd": is_crowd})
        categories = [{"id": 3, "name": "cat"}, {"id": 7, "name": "dog"}]
        document = {"images": images, "annotations": annotations, "categories": categories}
        (folder / f"annotations/instances_{split}.json").write_text(json.dumps(document))
    return folder


def summary_of(batches):
    """Summarise the four usual fields, and keep a task's field whole."""
    summary = summaries.summarise([batch[:4] for batch in batches])
    if len(batches[0]) > 4:
        summary["target"] = np.concatenate([np.asarray(batch[4]) for batch in batches])
    return summary


def read_back(name, mode):
    """Return the class names of an export, and the batches of a split without augmentation."""
    keys = {"dataset.task": EXPORTS[name].task, "dataset.max_bbox_per_scale": 4}
    run = Run(name, keys, "inference-yolov4p5", mode)
    with run.loader({}) as loader:
        return list(loader.index.names), list(loader)


def with_a_state(loader):
    """Return the state after two batches of the second epoch, and the batches that follow."""
    loader.set_epoch(1)
    batches = iter(loader)
    next(batches), next(batches)
    return loader.state_dict(), list(batches)
