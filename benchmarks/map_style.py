"""Time `Dataset`'s mosaic samples on one core, beside single JPEG decodes of the same files."""

from __future__ import annotations

import argparse
import os
import time
from pathlib import Path

import cv2
import numpy as np
from common import hardware, spread

from yolo_data import Dataset, load_config

CONFIGS = ("training-yolov4p5.yaml", "training-640.yaml")


def milliseconds_each(work, items):
    start = time.perf_counter()
    for item in items:
        work(item)
    return 1000 * (time.perf_counter() - start) / len(items)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="a dataset of real photographs")
    parser.add_argument("--trials", type=int, default=7)
    arguments = parser.parse_args()
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    print(hardware("cpu"))
    for name in CONFIGS:
        dataset = Dataset(arguments.data, load_config(name), "train")
        numbers = range(min(len(dataset), 128))
        files = [
            np.frombuffer(Path(dataset.images_path[i]).read_bytes(), np.uint8) for i in numbers
        ]
        milliseconds_each(dataset.__getitem__, numbers)
        samples, decodes = [], []
        for _ in range(arguments.trials):
            samples.append(milliseconds_each(dataset.__getitem__, numbers))
            decodes.append(milliseconds_each(lambda f: cv2.imdecode(f, cv2.IMREAD_COLOR), files))
        print(
            f"{name}: {spread(samples, '.1f')} ms a sample, {spread(decodes, '.1f')} ms a decode, "
            f"ratio {spread(np.divide(samples, decodes), '.1f')}"
        )


if __name__ == "__main__":
    main()
