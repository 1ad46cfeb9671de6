"""Run the pipeline over a dataset, report its speed, and draw one batch."""

from __future__ import annotations

import argparse
import time
from pathlib import Path

from tqdm import tqdm
from yacs.config import CfgNode

from yolo_data.cli import options, output
from yolo_data.drawing import draw_sheet
from yolo_data.index import locate
from yolo_data.synthetic import synthetic_dataset

_DATASET_ROOTS = ("/localdata/datasets", ".")  # Graphcore's default, then the working folder.
_SYNTHETIC_IMAGES = 256


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_loader_options(parser, "configs/inference-yolov4p5.yaml")


def execute(arguments: argparse.Namespace) -> None:
    cfg = options.config_from(arguments)
    data = _configured_data(cfg) if arguments.data is None else arguments.data
    with options.loader_from(arguments, cfg, data) as loader:
        root = Path(locate(data, options.SPLITS[cfg.model.mode], cfg.dataset).root)
        names = output.class_names(loader.index, root, cfg)
        print(f"Device: {options.device_name(loader.device)}")
        start = time.perf_counter()
        batches = iter(tqdm(loader, unit=" batches", leave=False, disable=None))
        first = next(batches)
        step_count = 1 + sum(1 for _ in batches)
        options.wait_for(loader.device)
        seconds = time.perf_counter() - start
    count = options.images_in_epoch(loader, cfg)
    shape = " x ".join(map(str, first.images.shape))
    print(f"Batches: {step_count} of {shape}, in {cfg.model.mode} mode")
    print(f"Speed: {count / seconds:.1f} images/s ({count} images in {seconds:.2f} s)")
    file = output.default_picture(cfg, "batch.png", [data, root])
    output.save_picture(draw_sheet([first], names), file)
    print(f"Picture: {file}")


def _configured_data(cfg: CfgNode) -> Path:
    name = cfg.dataset.name
    places = list(dict.fromkeys(Path(root, name).absolute() for root in _DATASET_ROOTS if name))
    found = next(filter(Path.exists, places), None)
    if found is None:
        print(
            f"No --data was given, and the dataset {name!r} is not at "
            f"{' or '.join(map(str, places))}. Using synthetic data."
        )
    return found or synthetic_dataset(_SYNTHETIC_IMAGES)
