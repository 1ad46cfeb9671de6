"""Train one small YOLO from scratch in Ultralytics' trainer, on its loader and on ours.

    python benchmarks/accuracy.py

Both get the same recipe, seeds, first weights and validator. The data is generated shapes.
"""

from __future__ import annotations

import argparse
import shutil
import statistics
import tempfile
import time
from pathlib import Path

import cv2
import numpy as np
from common import hardware
from peer import LOADERS, in_new_process, keep_offline, trainer_class

from yolo_data import open_index
from yolo_data.storage.synthetic import synthetic_dataset

METRICS = {"mAP50": "metrics/mAP50(B)", "mAP50-95": "metrics/mAP50-95(B)"}
RECIPE = {  # Augmentation is left at its defaults, which are those of training-640.yaml.
    "batch": 16,
    "nbs": 16,  # Step after every batch. A short run has too few steps to accumulate four.
    "optimizer": "AdamW",
    "lr0": 0.004,
    "momentum": 0.9,
    "warmup_epochs": 1,
    "warmup_bias_lr": 0.0,
    "amp": False,
    "val": False,  # Only the last epoch is validated, so no best epoch is picked.
    "save": False,
    "plots": False,
}


def write_shapes(folder: Path, train_count: int, val_count: int, image_size: int) -> Path:
    """Write the synthetic pictures at sizes that both loaders must enlarge or shrink a little."""
    index, rng = open_index(synthetic_dataset(train_count + val_count)), np.random.default_rng(0)
    for number in range(len(index)):
        split, source = folder / ("train" if number < train_count else "val"), index.path(number)
        for kind in ("images", "labels"):
            (split / kind).mkdir(parents=True, exist_ok=True)
        image = cv2.imread(source)
        zoom = image_size * rng.uniform(0.8, 1.6) / max(image.shape)
        size = [round(side * zoom) for side in image.shape[1::-1]]
        small = cv2.resize(image, size, interpolation=cv2.INTER_AREA)
        cv2.imwrite(str(split / "images" / Path(source).name), small)
        labels = Path(source).parent.with_name("labels") / f"{Path(source).stem}.txt"
        shutil.copy(labels, split / "labels")
    data = folder / "data.yaml"
    data.write_text(f"train: train/images\nval: val/images\nnames: {list(index.names)}\n")
    return data


def write_model(folder: Path) -> Path:
    """Write YOLOv8n at half its width, with half as many bins for a box's side."""
    from ultralytics.nn.tasks import yaml_model_load
    from ultralytics.utils import YAML

    layers = yaml_model_load("yolov8n.yaml")
    model = {key: layers[key] for key in ("nc", "backbone", "head")}
    model.update(depth_multiple=0.33, width_multiple=0.125, reg_max=8)
    YAML.save(folder / "narrow.yaml", model)
    return folder / "narrow.yaml"


def train(loader: str, overrides: dict) -> dict:
    trainer = trainer_class(loader)(overrides=overrides)
    trainer.train()
    scores = {name: float(trainer.metrics[key]) for name, key in METRICS.items()}
    return {**scores, "processor seconds": time.process_time()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--loaders", nargs="+", choices=LOADERS, default=LOADERS)
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--close-mosaic", type=int, default=0)
    parser.add_argument("--image-size", type=int, default=96)
    parser.add_argument("--images", type=int, nargs=2, default=[1024, 512], help="train and val")
    parser.add_argument("--device", default="cpu", help="as Ultralytics names it, such as 0")
    options = parser.parse_args()

    results = {loader: [] for loader in options.loaders}
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        keep_offline(scratch)
        overrides = {
            **RECIPE,
            "data": str(write_shapes(scratch / "shapes", *options.images, options.image_size)),
            "model": str(write_model(scratch)),
            "project": str(scratch / "runs"),
            "imgsz": options.image_size,
            "epochs": options.epochs,
            "close_mosaic": options.close_mosaic,
            "device": options.device,
        }
        for seed in options.seeds:
            for loader in options.loaders:
                result = in_new_process(train, loader, {**overrides, "seed": seed})
                results[loader].append(result)
                figures = ", ".join(f"{name} {value:.4f}" for name, value in result.items())
                print(f"{loader}, seed {seed}: {figures}", flush=True)

    print("\n| Loader | " + " | ".join(f"{name}: mean (range)" for name in METRICS) + " |")
    print("|---" * (1 + len(METRICS)) + "|")
    for loader, runs in results.items():
        columns = ([run[name] for run in runs] for name in METRICS)
        cells = (f"{statistics.mean(s):.3f} ({min(s):.3f} to {max(s):.3f})" for s in columns)
        print(f"| {loader} | {' | '.join(cells)} |")
    device = "cpu" if options.device == "cpu" else "cuda"
    print(f"\nSynthetic data. {hardware(device, 'ultralytics')}")


if __name__ == "__main__":
    main()
