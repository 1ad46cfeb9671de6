"""Run the pipeline over a dataset, report its speed, and draw one batch."""

from __future__ import annotations

import argparse
import os
import time
from pathlib import Path
from typing import Sequence

from tqdm import tqdm
from yacs.config import CfgNode

from yolo_data.batch import Batch
from yolo_data.cache_folder import cache_folder
from yolo_data.cli import options
from yolo_data.config import find_config_file
from yolo_data.config_schema import DEFAULTS
from yolo_data.drawing import draw_sheet
from yolo_data.errors import DataError
from yolo_data.index import Index, locate
from yolo_data.synthetic import synthetic_dataset
from yolo_data.textfiles import read_yaml

_DATASET_ROOTS = ("/localdata/datasets", ".")  # Graphcore's default, then the working folder.
_SYNTHETIC_IMAGES = 256


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_loader_options(parser, "configs/inference-yolov4p5.yaml")


def execute(arguments: argparse.Namespace) -> None:
    cfg = options.config_from(arguments)
    data = _configured_data(cfg) if arguments.data is None else arguments.data
    with options.loader_from(arguments, cfg, data) as loader:
        root = Path(locate(data, "train" if cfg.model.mode == "train" else "val", cfg.dataset).root)
        names = _class_names(loader.index, root, cfg)
        print(f"Device: {options.device_name(loader.device)}")
        start = time.perf_counter()
        batches = iter(tqdm(loader, unit=" batches", leave=False, disable=None))
        first = next(batches)
        step_count = 1 + sum(1 for _ in batches)
        options.wait_for(loader.device)
        seconds = time.perf_counter() - start
    count = step_count * loader.batch_size if cfg.model.mode == "train" else len(loader.index)
    shape = " x ".join(map(str, first.images.shape))
    print(f"Batches: {step_count} of {shape}, in {cfg.model.mode} mode")
    print(f"Speed: {count / seconds:.1f} images/s ({count} images in {seconds:.2f} s)")
    print(f"Picture: {_save_picture(first, names, cfg, root)}")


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


def _class_names(index: Index, root: Path, cfg: CfgNode) -> Sequence[str]:
    """Prefer the dataset's names. COCO's, the default, would mislabel any other dataset."""
    is_chosen = Path(cfg.model.class_name_path) != Path(DEFAULTS["model"]["class_name_path"])
    if index.has_names or not (is_chosen or root.name == cfg.dataset.name):
        return index.names
    file = find_config_file(cfg.model.class_name_path)
    names = read_yaml(file).get("class_names")
    if not isinstance(names, list):
        raise DataError(f"{file} should hold a list under the key 'class_names'.")
    return [*map(str, names), *index.names[len(names) :]]


def _save_picture(batch: Batch, names: Sequence[str], cfg: CfgNode, dataset_root: Path) -> Path:
    folder = Path(os.path.realpath(os.path.expanduser(cfg.inference.plot_dir)))
    if dataset_root.resolve() in (folder, *folder.parents):  # Never write into a dataset.
        folder = cache_folder() / "plots"
    file = folder / "batch.png"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        draw_sheet(batch, names).save(file, compress_level=1)
    except OSError as error:
        raise DataError(f"Cannot write {file}: {error.strerror}. Set inference.plot_dir.") from None
    return file
