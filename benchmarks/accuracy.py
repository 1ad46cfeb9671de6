"""Train one small YOLO from scratch in Ultralytics' trainer, on its loader and on ours.

    python benchmarks/accuracy.py --data path/to/bccd --image-size 160 --epochs 40
    python benchmarks/accuracy.py --task segment --seeds 0

Both get the same recipe, seeds, first weights and validator. The default data is generated shapes.
"""

from __future__ import annotations

import statistics
import time
from pathlib import Path

import cv2
import numpy as np
from harness.options import Parser
from harness.peer import LOADERS, trainer_class
from harness.tables import print_heading, print_row
from harness.timing import in_new_process

from yolo_data import open_index
from yolo_data.export import export
from yolo_data.synthetic import synthetic_dataset

METRICS = ("mAP50", "mAP50-95")
TASKS = {  # The end of its model's name, and the letter of its own metric.
    "detect": ("", "B"),
    "segment": ("-seg", "M"),
    "pose": ("-pose", "P"),
    "obb": ("-obb", "B"),
}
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


def write_shapes(folder: Path, task: str, train_count: int, val_count: int, size: int) -> Path:
    """Write the synthetic pictures at sizes that both loaders must enlarge or shrink a little."""
    source = synthetic_dataset(train_count + val_count, task if task in ("segment", "pose") else "")
    index, rng = open_index(source), np.random.default_rng(0)
    for number, path in enumerate(map(Path, index.paths())):
        split = folder / ("train" if number < train_count else "val")
        for kind in ("images", "labels"):
            (split / kind).mkdir(parents=True, exist_ok=True)
        image, labels = cv2.imread(str(path)), (source / "labels" / f"{path.stem}.txt").read_text()
        if task == "obb":
            image, labels = turned(image, index.boxes(number), rng.uniform(-30, 30))
        zoom = size * rng.uniform(0.8, 1.6) / max(image.shape)
        wh = [round(side * zoom) for side in image.shape[1::-1]]
        small = cv2.resize(image, wh, interpolation=cv2.INTER_AREA)
        cv2.imwrite(str(split / "images" / path.name), small)
        (split / "labels" / f"{path.stem}.txt").write_text(labels)
    manifest = (source / "data.yaml").read_text().replace(": images", ": train/images", 1)
    (folder / "data.yaml").write_text(manifest.replace(": images", ": val/images"))
    return folder / "data.yaml"


def turned(image: np.ndarray, boxes: np.ndarray, degrees: float) -> tuple[np.ndarray, str]:
    """Return a turned picture, and a row of four corners for each box that stays inside it."""
    wh = np.array(image.shape[1::-1])
    turn, rows = cv2.getRotationMatrix2D(((wh - 1) / 2).tolist(), degrees, 0.8), []
    for name, *box in boxes:
        corners = (box[:2] + np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]]) * box[2:] / 2) * wh
        corners = ((corners - 0.5) @ turn[:, :2].T + turn[:, 2] + 0.5) / wh
        if (np.abs(corners - 0.5) <= 0.5).all():
            rows.append(f"{name:.0f} {' '.join(map('{:.6f}'.format, corners.ravel()))}\n")
    return cv2.warpAffine(image, turn, wh.tolist(), borderValue=(114,) * 3), "".join(rows)


def write_photographs(folder: Path, data: str) -> Path:
    """Copy a dataset into the one format that Ultralytics reads."""
    export({split: open_index(data, split) for split in ("train", "val")}, folder, "yolo")
    return folder / "data.yaml"


def write_model(folder: Path, task: str) -> Path:
    """Write YOLOv8n at half its width, with half as many bins for a box's side."""
    from ultralytics.nn.tasks import yaml_model_load
    from ultralytics.utils import YAML

    layers = yaml_model_load(f"yolov8n{TASKS[task][0]}.yaml")
    model = {key: layers[key] for key in ("nc", "kpt_shape", "backbone", "head") if key in layers}
    model.update(depth_multiple=0.33, width_multiple=0.125, reg_max=8)
    YAML.save(folder / "narrow.yaml", model)
    return folder / "narrow.yaml"


def train(loader: str, overrides: dict) -> dict:
    task = overrides["task"]
    trainer = trainer_class(loader, task)(overrides=overrides)
    trainer.train()
    scores = {name: float(trainer.metrics[f"metrics/{name}({TASKS[task][1]})"]) for name in METRICS}
    return {**scores, "processor seconds": time.process_time()}


def main() -> None:
    parser = Parser(__doc__, LOADERS, takes_data=False, device="cpu", epochs=20, image_size=96)
    parser.add_argument("--data", dest="photographs", help="a dataset with boxes")
    parser.option("task", "detect", "of the model", choices=TASKS)
    parser.option("seeds", [0, 1, 2], "one run for each", tiny=[0], type=int, nargs="+")
    parser.option("close_mosaic", 0, "the last epochs, which have no mosaic")
    parser.option(
        "images", [1024, 512], "to generate for train and val", [16, 8], type=int, nargs=2
    )
    parser.if_tiny(only=["yolo_data"])
    with parser.running("ultralytics") as options:
        folder = options.scratch / "data"
        if options.photographs:
            data = write_photographs(folder, options.photographs)
        else:
            data = write_shapes(folder, options.task, *options.images, options.image_size)
        overrides = {
            **RECIPE,
            "task": options.task,
            "data": str(data),
            "model": str(write_model(options.scratch, options.task)),
            "project": str(options.scratch / "runs"),
            "imgsz": options.image_size,
            "epochs": options.epochs,
            "close_mosaic": options.close_mosaic,
            "device": options.device,
        }
        results = {loader: [] for loader in options.only}
        for seed in options.seeds:
            for loader in options.only:
                result = in_new_process(train, loader, {**overrides, "seed": seed})
                results[loader].append(result)
                figures = ", ".join(f"{name} {value:.4f}" for name, value in result.items())
                print(f"{loader}, seed {seed}: {figures}", flush=True)

    print(f"\n{options.photographs or 'Synthetic data'}, {options.task}:\n")
    print_heading("Loader", *(f"{name}: mean (range)" for name in METRICS))
    for loader, runs in results.items():
        columns = ([run[name] for run in runs] for name in METRICS)
        cells = (f"{statistics.mean(s):.3f} ({min(s):.3f} to {max(s):.3f})" for s in columns)
        print_row(loader, *cells)


if __name__ == "__main__":
    main()
