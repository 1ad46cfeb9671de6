"""Time select, split and mix on a million images, and loading from what they return."""

from __future__ import annotations

import argparse
import os
import tempfile
import time
from pathlib import Path

import cv2
import numpy as np
from common import copied_dataset, distinct_jpeg, hardware, spread

from yolo_data import Loader, mix, open_index

TRIALS = 5
LOADED_IMAGES = 1024


def many_images(source, folder, count):
    """Write small files that all differ, with the label files of a real dataset."""
    jpeg = cv2.imencode(".jpg", np.zeros((16, 16), np.uint8))[1].tobytes()
    labels = sorted((source / "labels").iterdir())
    for kind in ("images", "labels"):
        (folder / kind).mkdir(parents=True)
    for number in range(count):
        (folder / f"images/{number:012}.jpg").write_bytes(distinct_jpeg(jpeg, number))
        os.link(labels[number % len(labels)], folder / f"labels/{number:012}.txt")
    return open_index(folder)


def operations(index):
    shuffled = np.random.default_rng(0).permutation(len(index))
    first, second = index.split(0.5)
    second = second.select(classes=second.names[::-1])
    calls = {
        "select(classes=half of them)": lambda: index.select(classes=index.names[::2]),
        "select(fraction=0.5)": lambda: index.select(fraction=0.5),
        "select(images=all, shuffled)": lambda: index.select(images=shuffled),
        "split(0.2)": lambda: index.split(0.2),
        "mix of two halves, classes reordered": lambda: mix([first, second], [3, 1]),
    }
    print(f"{len(index)} images, {len(index.box_rows)} boxes")
    for name, call in calls.items():
        seconds = []
        for _ in range(TRIALS):
            start = time.perf_counter()
            call()
            seconds.append(time.perf_counter() - start)
        print(f"{name}: {spread(seconds, '.2f')} s")


def images_per_second(index):
    with Loader(index, batch_size=16, device="cpu", verbose=False) as loader:
        sum(1 for _ in loader)  # The first epoch also pays for touching new memory.
        start = time.perf_counter()
        return sum(len(batch.indices) for batch in loader) / (time.perf_counter() - start)


def loading(plain):
    """The chain keeps every image and box, so both loaders have the same work to do."""
    sides = plain.select(classes=plain.names[::-1]).split(0.5)
    chosen = mix(sides, [len(side) for side in sides])
    rounds = [(images_per_second(plain), images_per_second(chosen)) for _ in range(TRIALS)]
    for name, rates in zip(("plain", "selected, split and mixed"), zip(*rounds)):
        print(f"Loading, {name}: {spread(rates, '.0f')} images/s")
    print(f"Ratio: {spread([b / a for a, b in rounds], '.2f')}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="a dataset of real photographs")
    parser.add_argument("--images", type=int, default=1_000_000)
    arguments = parser.parse_args()
    print(hardware("cpu"))
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        os.environ["YOLO_DATA_CACHE"] = str(scratch / "cache")
        copied_dataset(arguments.data, scratch / "data", LOADED_IMAGES)
        loading(open_index(scratch / "data"))
        operations(many_images(scratch / "data", scratch / "many", arguments.images))


if __name__ == "__main__":
    main()
