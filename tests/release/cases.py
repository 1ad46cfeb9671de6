"""The runs whose batches are pinned."""

from typing import NamedTuple

import torch

from yolo_data import Dataset, Loader, load_config

from .datasets import MANY


class Case(NamedTuple):
    keys: dict  # Over the recipe.
    arguments: dict  # For the Loader.
    recipe: str = "training-640.yaml"
    dataset: str = "small"
    epoch: int = 0

    def config(self, keys=None):
        pairs = {"model.image_size": 64, **self.keys, **(keys or {})}
        return load_config(self.recipe, [word for pair in pairs.items() for word in pair])

    def loader(self, data, keys=None):
        arguments = {"batch_size": 4, "num_workers": 2, **self.arguments}
        return Loader(data, self.config(keys), device="cpu", **arguments)

    def batches(self, data, keys=None):
        with self.loader(data, keys) as loader:
            loader.set_epoch(self.epoch)
            return list(loader)


def _train(**keys):
    return {f"dataset.train.{name}": value for name, value in keys.items()}


_TEST = {"mode": "test"}
_OBLONG = {"model.image_width": 80, "model.image_height": 48}
_GREY = {"model.input_channels": 1}
_CLOSING = {"training.epochs": 5, **_train(close_mosaic=2, mixup=0.5)}
_TINY = {"model.image_size": 16}
_MANY_WEIGHTS = [number % 4 for number in range(len(MANY))]

CASES = {
    "mosaic": Case({}, {}),
    "graphcore": Case({}, {}, recipe="training-yolov4p5.yaml"),
    "projective": Case(_train(degrees=25.0, shear=8.0, perspective=0.002, flipud=0.5), {}),
    "mixup-cutout": Case(_train(mixup=0.6, cutout=0.6), {}),
    "some-mosaics": Case(_train(mosaic_probability=0.5), {}),
    "oblong": Case(_OBLONG, {}),
    "grey": Case(_GREY, {}),
    "float": Case({"model.uint_io": False}, {"seed": 1}),
    "test": Case({}, _TEST),
    "test-oblong-grey": Case({**_OBLONG, **_GREY}, _TEST),
    "test-second-rank": Case({}, {**_TEST, "batch_size": 2, "rank": 1, "world_size": 2}),
    "weights": Case({}, {"image_weights": [1, 0, 2, 0.5, 1, 4, 1, 0, 3, 1]}),
    "balanced": Case(_train(balance_classes=True), {}),
    "second-rank": Case({}, {"seed": 7, "rank": 1, "world_size": 2}),
    "later-epoch": Case({}, {}, epoch=3),
    "before-close-mosaic": Case(_CLOSING, {}, epoch=2),
    "close-mosaic": Case(_CLOSING, {}, epoch=3),
    "one-block": Case(_TINY, {"rank": 15, "world_size": 16}, dataset="one-block"),
    "two-blocks": Case(_TINY, {"batch_size": 32}, dataset="two-blocks"),
    "two-blocks-weights-mixup": Case(
        {**_TINY, **_train(mixup=0.5)},
        {"batch_size": 32, "rank": 1, "world_size": 3, "image_weights": _MANY_WEIGHTS},
        dataset="two-blocks",
        epoch=1,
    ),
}
METHODS = {  # An augmented batch has no way back to its originals.
    "train": ("mask", "classes", "corners"),
    "test": ("mask", "classes", "corners", "to_original"),
}
MODES = ("train", "test")


def map_style_dataset(data, mode):
    return Dataset(data, CASES["mosaic"].config(), mode)


def seeded_items(dataset):
    """Return some items, each as a batch of one. One comes twice, since each call draws afresh."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(5)
        return [[tensor[None] for tensor in dataset[place]] for place in (4, 2, 0, 2)]


def last_small_batch(data, mode):
    """In test mode, this batch has fillers."""
    keys = {"model.image_size": 16, "dataset.max_bbox_per_scale": 12}
    return Case(keys, {"mode": mode}).batches(data)[-1]
