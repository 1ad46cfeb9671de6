"""`yolo-data preview`: a picture of samples as a model gets them."""

from __future__ import annotations

import argparse
import itertools
import math
from typing import Iterator

import numpy as np

from yolo_data.batch.drawing import ShownImage, draw_sheet
from yolo_data.cli import loaders, options
from yolo_data.config import Settings, loader_settings
from yolo_data.errors import DataError
from yolo_data.graphcore.class_names import class_names
from yolo_data.loader import Loader
from yolo_data.order.share import EpochShare
from yolo_data.plan import Planner, Recipe
from yolo_data.plan.labels.boxes import carry_boxes
from yolo_data.plan.samples import NO_IMAGE
from yolo_data.reading import paths_in, roots_of
from yolo_data.reading.finding import found_sources
from yolo_data.support.defaults import SPLIT_OF_MODE
from yolo_data.support.wording import printable

_MAX_COUNT = 256
_GRID = 24  # Boxes along each side of an image, which show where its parts land in a sample.


def preview_command(arguments: argparse.Namespace) -> None:
    settings, data = options.settings_from(arguments), options.required_data(arguments)
    count = arguments.count
    if not 1 <= count <= _MAX_COUNT:
        raise DataError(f"--count must be from 1 to {_MAX_COUNT}, not {count}.")
    if not arguments.mode and _has_only_val(data, settings):
        settings = settings.changed({"model.mode": "val"})
    roots = roots_of(data, SPLIT_OF_MODE[settings.model.mode], settings.dataset)
    if arguments.out is None:
        file = options.default_output(settings, "preview.png", roots)
    else:
        file = options.chosen_file(arguments.out, roots)
    with loaders.loader_from(arguments, settings, data) as loader:
        batches = list(itertools.islice(loader, math.ceil(count / loader.batch_size)))
    settings = loader_settings(loader.cfg)
    samples = list(itertools.islice(_cells(loader, settings, arguments.seed, len(batches)), count))
    names = class_names(loader.index, settings)
    options.save_picture(draw_sheet(batches, names, count, samples), file)
    for number, cells in enumerate(samples, 1):
        print(f"Sample {number}:")
        for cell_number, cell in enumerate(cells, 1):
            print(printable(f"  {cell_number}. {cell.path}"))
    print(f"Picture: {file}")


def _has_only_val(data: list[str], settings: Settings) -> bool:
    splits: set[str] = set()
    for path in paths_in(data):
        splits.update(found_sources(path, "train", settings.dataset))
    return "val" in splits and "train" not in splits


def _cells(loader: Loader, settings: Settings, seed: int, steps: int) -> Iterator[list[ShownImage]]:
    """Plan the first batches again, and find the middle of what shows of each image.

    The box around a whole image would not do, since under rotation it covers its neighbours too.
    """
    index, recipe = loader.index, Recipe.from_settings(settings, settings.model.mode == "train")
    planner, grid = Planner.of(index, recipe, seed), _grid_of_boxes()
    for plan in planner.batches(EpochShare(len(index), loader.batch_size), 0, 0, steps, steps):
        image_ids = plan.samples.image_ids
        is_used = np.isin(np.arange(len(index)), image_ids)
        offsets = np.append(0, np.cumsum(np.where(is_used, len(grid), 0)))
        rows = np.tile(grid, (is_used.sum(), 1))
        shown = carry_boxes(plan.samples.placement, rows, offsets, recipe.size)
        for sample in np.flatnonzero(image_ids[:, 0] != NO_IMAGE):
            in_sample = shown.only(shown.owners == sample)
            yield [
                ShownImage(
                    index.path(image_ids[sample, cell]),
                    *_middle(in_sample.boxes[in_sample.cells == cell]),
                )
                for cell in np.unique(in_sample.cells)
            ]


def _grid_of_boxes() -> np.ndarray:
    """Return labels that cover a whole image."""
    centres = (np.arange(_GRID) + 0.5) / _GRID
    return np.array([[0, x, y, 1 / _GRID, 1 / _GRID] for x in centres for y in centres], np.float32)


def _middle(boxes: np.ndarray) -> list[float]:
    return list(np.average(boxes[:, :2], axis=0, weights=boxes[:, 2] * boxes[:, 3]))
