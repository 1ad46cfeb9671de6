"""Time the start of a very large dataset, and measure what each of eight ranks holds of it."""

from __future__ import annotations

import os
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import islice
from pathlib import Path

import cv2
import numpy as np
import psutil
from harness.contenders import UNCACHED
from harness.inputs import distinct_jpeg
from harness.options import Parser
from harness.tables import spread
from harness.timing import process_context, timed

from yolo_data import Loader, open_index
from yolo_data.export import export

# So that the pool and the batches take next to nothing.
SMALL = {**UNCACHED, "model.image_size": 32}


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


def keep_barrier(shared):
    """A barrier reaches a process only as that starts."""
    global barrier
    barrier = shared


def rank(data, number, world_size):
    """Return the seconds to an index and to a batch, and the private MB beyond the imports."""
    before = psutil.Process().memory_full_info().uss
    barrier.wait()
    start = time.perf_counter()
    index = open_index(data)
    opened = time.perf_counter() - start
    with Loader(index, SMALL, device="cpu", rank=number, world_size=world_size) as loader:
        batches = iter(loader)
        next(batches)
        first = time.perf_counter() - start
        loader.state_dict()
        list(islice(batches, 100))
        barrier.wait()
        private = (psutil.Process().memory_full_info().uss - before) / 1e6
        barrier.wait()
    return opened, first, private


def started(data, world_size):
    """Run ranks in step, since a page counts as shared only while several of them hold it."""
    context = process_context()
    barrier = context.Barrier(world_size)
    with ProcessPoolExecutor(world_size, context, keep_barrier, (barrier,)) as pool:
        ranks = [pool.submit(rank, data, n, world_size) for n in range(world_size)]
        return [figures.result() for figures in ranks]


def report(name, data, options):
    print(f"{name}: the first open takes {timed(lambda: open_index(data)).seconds:.1f} s.")
    opened, first, _ = zip(*(started(data, 1)[0] for _ in range(options.trials)))
    print(f"  Cached: an index in {spread(opened, '.1f')} s, a batch in {spread(first, '.1f')} s.")
    opened, _, private = zip(*started(data, options.ranks))
    figures = f"an index in {spread(opened, '.1f')} s, {spread(private, '.0f')} MB"
    print(f"  {options.ranks} ranks: {figures}.", flush=True)


def main():
    parser = Parser(__doc__, ["folder", "shards"], takes_data=False, files=1_500_000, trials=3)
    parser.option("ranks", 8, "how many start at once", tiny=2)
    parser.add_argument("--keep", type=Path, help="a folder that keeps the files for another run")
    parser.if_tiny(only=["shards"])
    with parser.running() as options:
        top = options.keep or options.scratch
        os.environ["YOLO_DATA_CACHE"] = str(top / "cache")
        if not (top / "data").exists():
            write_dataset(top / "data", options.files)
        if "folder" in options.only:
            report("A folder", top / "data", options)
        if "shards" in options.only:
            if not (top / "packed").exists():
                export({"train": open_index(top / "data")}, top / "packed", "shards")
            report("Shards", top / "packed", options)


if __name__ == "__main__":
    main()
