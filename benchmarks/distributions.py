"""Compare what yolo_data and Ultralytics' loader hand out, with the 640 px mosaic recipe.

    python benchmarks/distributions.py path/to/coco128

The first table has each figure's mean over epochs, with its standard error. The second holds the
geometry still, and so shows what each loader's colour step does to the same pixels.
"""

from __future__ import annotations

import random
from pathlib import Path

import cv2
import numpy as np
import torch
from harness.contenders import config
from harness.inputs import Copy, copied_dataset
from harness.options import Parser
from harness.peer import LOADERS, ultralytics_dataset
from harness.tables import print_heading, print_row

from yolo_data import Batch, Loader, open_index

SIZE, BATCH_SIZE = 640, 16
PIXEL_STRIDE = 8  # Colour is measured on a grid, which is plenty and much quicker.
STILL = {"mosaic": 0.0, "scale": 0.0, "translate": 0.0, "fliplr": 0.0}
OUR_KEYS = {"mosaic": "mosaic_probability", **{f"hsv_{c}": f"hsv_{c}_gain" for c in "hsv"}}
HUE_BANDS = {"red to yellow": (0, 60), "green to cyan": (120, 180), "blue to red": (240, 360)}


def open_loader(name: str, dataset: Copy, **changes: float):
    """Return an iterable of Ultralytics' batches. `changes` to the recipe go by its names."""
    if name == "yolo_data":
        keys = {f"dataset.train.{OUR_KEYS.get(key, key)}": changes[key] for key in changes}
        return Loader(dataset.folder, config(keys), device="cpu", transform=Batch.to_ultralytics)

    from ultralytics.data import build_dataloader

    random.seed(0), np.random.seed(0), torch.manual_seed(0)
    samples = ultralytics_dataset(dataset, batch_size=BATCH_SIZE, **changes)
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


def print_distributions(dataset: Copy, epochs: int) -> None:
    loaders = {name: open_loader(name, dataset) for name in LOADERS}
    # The first epoch is left out, since the peer's buffer of mosaic partners starts empty.
    print_comparison(
        {
            name: [epoch_figures(loader) for _ in range(1 + epochs)][1:]
            for name, loader in loaders.items()
        }
    )


def print_comparison(epochs_by_loader: dict) -> None:
    means, errors = [], []
    for figures in epochs_by_loader.values():
        table = np.array([list(row.values()) for row in figures])
        means.append(table.mean(0))
        errors.append(table.std(0, ddof=1) / np.sqrt(len(table)))
    gaps = (means[1] - means[0]) / np.hypot(*errors).clip(min=1e-12)
    print_heading("Figure", *epochs_by_loader, "Gap in standard errors")
    for row, figure in enumerate(figures[0]):
        cells = (f"{mean[row]:.2f} ± {error[row]:.2f}" for mean, error in zip(means, errors))
        print_row(figure, *cells, f"{gaps[row]:+.1f}")


def still_pixels(name: str, dataset: Copy, hue: float = 0.0, others: float = 0.0) -> np.ndarray:
    """Return each image's pixels, letterboxed and recoloured with these gains, in file order."""
    loader = open_loader(name, dataset, **STILL, hsv_h=hue, hsv_s=others, hsv_v=others)
    by_number = {
        int(Path(file).stem): pixels
        for batch in loader
        for file, pixels in zip(batch["im_file"], pixels_of(batch))
    }
    return np.stack([by_number[number] for number in sorted(by_number)])


def colour_figures(name: str, dataset: Copy) -> dict:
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
    parser = Parser(__doc__)
    parser.option("epochs", 50, "how many to draw", tiny=2)
    with parser.running("ultralytics") as options:
        count = len(open_index(options.data))
        dataset = copied_dataset(options.data, options.scratch / "data", count)
        print_distributions(dataset, options.epochs)
        peer, ours = (colour_figures(name, dataset) for name in LOADERS)
    print(f"\nThese are {options.epochs} epochs of {count} images.\n")
    print_heading("Geometry held still", *LOADERS)
    for figure in peer:
        print_row(figure, f"{peer[figure]:.2f}", f"{ours[figure]:.2f}")


if __name__ == "__main__":
    main()
