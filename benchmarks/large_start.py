"""Time the start of a very large dataset, and measure what each of eight ranks holds of it."""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import cv2
import numpy as np
import psutil
from common import distinct_jpeg, hardware, spread

from yolo_data import Loader, open_index
from yolo_data.export import export

RANKS = 8
SMALL = {"model.image_size": 32}  # So that the pool and the batches take next to nothing.


def write_dataset(folder, count):
    """Write small distinct images, with 7.3 boxes on average as in COCO."""
    rng = np.random.default_rng(0)
    jpeg = cv2.imencode(".jpg", rng.integers(256, size=(16, 16, 3), dtype=np.uint8))[1].tobytes()
    boxes = rng.uniform([0.3, 0.3, 0.1, 0.1], [0.7, 0.7, 0.5, 0.5], (1000, 4)).round(4).tolist()
    rows = [f"{number % 80} {' '.join(map(str, box))}\n" for number, box in enumerate(boxes)]
    for kind in ("images", "labels"):
        (folder / kind / "train").mkdir(parents=True)
    for number, box_count in enumerate(rng.poisson(7.3, count).tolist()):
        with open(f"{folder}/images/train/{number:012}.jpg", "wb") as file:
            file.write(distinct_jpeg(jpeg, number))
        with open(f"{folder}/labels/train/{number:012}.txt", "w") as file:
            file.write("".join(rows[number % 970 :][:box_count]))
    (folder / "data.yaml").write_text(f"train: images/train\nnames: {list(map(str, range(80)))}")


def rank(data, number, world_size):
    """Print the seconds to an index and to a first batch, and the private MB beyond the imports."""
    before = psutil.Process().memory_full_info().uss
    print(flush=True), input()
    start = time.perf_counter()
    index = open_index(data)
    opened = time.perf_counter() - start
    with Loader(index, SMALL, device="cpu", rank=number, world_size=world_size) as loader:
        batches = iter(loader)
        next(batches)
        first = time.perf_counter() - start
        loader.state_dict(), [next(batches) for _ in range(100)]
        print(flush=True), input()
        private = (psutil.Process().memory_full_info().uss - before) / 1e6
        print(json.dumps([opened, first, private]), flush=True), input()


def started(data, world_size):
    """Run ranks in step, since a page counts as shared only while several of them hold it."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    command = [sys.executable, __file__, "--rank", str(data)]
    ranks = [
        subprocess.Popen([*command, str(n), str(world_size)], **pipes) for n in range(world_size)
    ]
    for _ in range(3):
        lines = [process.stdout.readline() for process in ranks]
        for process in ranks:
            process.stdin.write("\n")
    for process in ranks:
        process.wait()
    return list(map(json.loads, lines))


def report(name, data, trials):
    print(f"{name}: the first open takes {started(data, 1)[0][0]:.1f} s.")
    opened, first, _ = zip(*(started(data, 1)[0] for _ in range(trials)))
    print(f"  Cached: an index in {spread(opened, '.1f')} s, a batch in {spread(first, '.1f')} s.")
    opened, _, private = zip(*started(data, RANKS))
    print(
        f"  {RANKS} ranks: an index in {spread(opened, '.1f')} s, {spread(private, '.0f')} MB.",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=1_500_000)
    parser.add_argument("--trials", type=int, default=3)
    parser.add_argument("--keep", type=Path, help="a folder that keeps the files for another run")
    parser.add_argument("--rank", nargs=3, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.rank:
        return rank(arguments.rank[0], *map(int, arguments.rank[1:]))
    with tempfile.TemporaryDirectory() as scratch:
        top = arguments.keep or Path(scratch)
        os.environ["YOLO_DATA_CACHE"] = str(top / "cache")
        if not (top / "data").exists():
            write_dataset(top / "data", arguments.images)
        report("A folder", top / "data", arguments.trials)
        if not (top / "packed").exists():
            export({"train": open_index(top / "data")}, top / "packed", "shards")
        report("Shards", top / "packed", arguments.trials)
    return print(hardware("cpu"))


if __name__ == "__main__":
    main()
