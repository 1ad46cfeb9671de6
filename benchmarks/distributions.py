"""Compare what yolo_data and Ultralytics' loader hand out, with the 640 px mosaic recipe.

    python benchmarks/distributions.py path/to/coco128

The first table has each figure's mean over epochs, with its standard error. The second holds the
geometry still, and so shows what each loader's colour step does to the same pixels.
"""

from __future__ import annotations

import argparse
import os
import random
import tempfile
from pathlib import Path

import cv2
import numpy as np
import torch
from common import copied_dataset, hardware
from peer import LOADERS, hide_albumentations, keep_offline

from yolo_data import Batch, Loader, load_config, open_index

SIZE, BATCH_SIZE = 640, 16
PIXEL_STRIDE = 8  # Colour is measured on a grid, which is plenty and much quicker.
STILL = {"mosaic": 0.0, "scale": 0.0, "translate": 0.0, "fliplr": 0.0}
OUR_KEYS = {"mosaic": "mosaic_probability", **{f"hsv_{c}": f"hsv_{c}_gain" for c in "hsv"}}
HUE_BANDS = {"red to yellow": (0, 60), "green to cyan": (120, 180), "blue to red": (240, 360)}


def open_loader(name: str, dataset: dict, **changes: float):
    """Return an iterable of Ultralytics' batches. `changes` to the recipe go by its names."""
    if name == "yolo_data":
        pairs = [(f"dataset.train.{OUR_KEYS.get(key, key)}", changes[key]) for key in changes]
        cfg = load_config(None, [item for pair in pairs for item in pair])
        return Loader(dataset["data"], cfg, device="cpu", transform=Batch.to_ultralytics)

    from ultralytics.cfg import get_cfg
    from ultralytics.data import build_dataloader, build_yolo_dataset

    hide_albumentations()
    random.seed(0), np.random.seed(0), torch.manual_seed(0)
    cfg = get_cfg(overrides={"imgsz": SIZE, **changes})
    names = {"names": dict(enumerate(map(str, range(dataset["classes"])))), "channels": 3}
    samples = build_yolo_dataset(cfg, str(Path(dataset["data"], "images")), BATCH_SIZE, names)
    return build_dataloader(samples, BATCH_SIZE, 0, device=torch.device("cpu"))


def pixels_of(batch: dict) -> np.ndarray:
    """Return (B, pixels, 3) float32 RGB levels."""
    grid = batch["img"][..., ::PIXEL_STRIDE, ::PIXEL_STRIDE]
    return grid.flatten(2).transpose(1, 2).float().contiguous().numpy()


def hsv_of(pixels: np.ndarray) -> np.ndarray:
    """Return hue in degrees, saturation from 0 to 1 and value, as three arrays."""
    return np.moveaxis(cv2.cvtColor(pixels / 255, cv2.COLOR_RGB2HSV), -1, 0)


def epoch_figures(loader) -> dict:
    counts, boxes, pixels = [], [], []
    for batch in loader:
        counts.append(np.bincount(batch["batch_idx"].long().numpy(), minlength=len(batch["img"])))
        boxes.append(batch["bboxes"].numpy() * SIZE)
        pixels.append(pixels_of(batch))
    return sample_figures(*map(np.concatenate, (counts, boxes, pixels)))


def sample_figures(counts: np.ndarray, boxes: np.ndarray, pixels: np.ndarray) -> dict:
    """Take each sample's number of boxes, all boxes as cx, cy, w, h in pixels, and `pixels_of`."""
    sides = np.sqrt(boxes[:, 2] * boxes[:, 3])
    edges = np.hstack([boxes[:, :2] - boxes[:, 2:] / 2, SIZE - boxes[:, :2] - boxes[:, 2:] / 2])
    return {
        "Boxes per sample": counts.mean(),
        "Boxes per sample, standard deviation": counts.std(),
        "Samples without a box, %": 100 * np.mean(counts == 0),
        **{f"Box side in px, {q}th percentile": np.percentile(sides, q) for q in (10, 50, 90)},
        "Box width over height, median": np.median(boxes[:, 2] / boxes[:, 3]),
        "Boxes at the output's edge, %": 100 * np.mean(edges.min(1) < 0.01),
        **dict(zip(("Red", "Green", "Blue"), pixels.mean((0, 1), np.float64))),
        "Saturation, %": 100 * hsv_of(pixels)[1].mean(),
        "Contrast within a sample": pixels.std((1, 2)).mean(),
        "Brightness between samples, standard deviation": pixels.mean((1, 2)).std(),
    }


def print_distributions(dataset: dict, epochs: int) -> None:
    loaders = {name: open_loader(name, dataset) for name in LOADERS}
    # The first epoch is left out, since the peer's buffer of mosaic partners starts empty.
    print_comparison(
        {name: [epoch_figures(own) for _ in range(1 + epochs)][1:] for name, own in loaders.items()}
    )


def print_comparison(epochs_by_loader: dict) -> None:
    means, errors = [], []
    for figures in epochs_by_loader.values():
        table = np.array([list(row.values()) for row in figures])
        means.append(table.mean(0))
        errors.append(table.std(0, ddof=1) / np.sqrt(len(table)))
    gaps = (means[1] - means[0]) / np.hypot(*errors).clip(min=1e-12)
    print(
        f"| Figure | {' | '.join(epochs_by_loader)} | Gap in standard errors |\n|---|---|---|---|"
    )
    for row, figure in enumerate(figures[0]):
        cells = (f"{mean[row]:.2f} ± {error[row]:.2f}" for mean, error in zip(means, errors))
        print(f"| {figure} | {' | '.join(cells)} | {gaps[row]:+.1f} |")


def still_pixels(name: str, dataset: dict, hue: float = 0.0, others: float = 0.0) -> np.ndarray:
    """Return each image's pixels, letterboxed and recoloured with these gains, in file order."""
    loader = open_loader(name, dataset, **STILL, hsv_h=hue, hsv_s=others, hsv_v=others)
    by_number = {
        int(Path(file).stem): pixels
        for batch in loader
        for file, pixels in zip(batch["im_file"], pixels_of(batch))
    }
    return np.stack([by_number[number] for number in sorted(by_number)])


def colour_figures(name: str, dataset: dict) -> dict:
    plain = still_pixels(name, dataset)
    rounded = still_pixels(name, dataset, hue=1e-6, others=1e-6)
    hue, saturation, value = hsv_of(plain)
    turn = (hsv_of(still_pixels(name, dataset, hue=0.015))[0] - hue + 180) % 360 - 180
    is_vivid = saturation * value > 0.2  # The hue of a dull pixel is mostly rounding.
    figures = {"Change of level with gains of 0.000001": (rounded - plain).mean(dtype=np.float64)}
    for band, (low, high) in HUE_BANDS.items():
        size = np.abs(turn[is_vivid & (hue >= low) & (hue < high)]).mean()
        figures[f"Degrees that hue turns, {band}"] = size
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", help="a dataset, which is copied and left unchanged")
    parser.add_argument("--epochs", type=int, default=50)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        count = len(open_index(options.data))
        dataset = copied_dataset(options.data, Path(folder, "data"), count)
        keep_offline(Path(folder))
        os.environ["YOLO_DATA_CACHE"] = str(Path(folder, "cache"))
        print_distributions(dataset, options.epochs)
        peer, ours = (colour_figures(name, dataset) for name in LOADERS)
    print(f"\n| Geometry held still | {' | '.join(LOADERS)} |\n|---|---|---|")
    for figure in peer:
        print(f"| {figure} | {peer[figure]:.2f} | {ours[figure]:.2f} |")
    print(f"\n{options.epochs} epochs of {count} images. {hardware('cpu', 'ultralytics')}")


if __name__ == "__main__":
    main()
