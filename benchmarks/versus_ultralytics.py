"""Run yolo_data and Ultralytics' loader in turn, on the same files, recipe and cores."""

from __future__ import annotations

import argparse
import os
import sys
import tempfile
from pathlib import Path

from common import copied_dataset, hardware, run_trial, spread

COLUMNS = {
    "images_per_second": ("images/s", ".0f"),
    "processor_ms": ("CPU ms an image", ".2f"),
    "startup_seconds": ("start-up s", ".2f"),
    "first_batch_seconds": ("first batch s", ".2f"),
    "peak_mb": ("peak MB beyond imports", ".0f"),
}


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("data", help="a dataset of real photographs, which is copied and left unchanged")
    add("--device", default="cpu")
    add("--mode", default="train", choices=("train", "test"))
    add("--cache", default="false", choices=("false", "ram", "disk", "device"))
    add("--mixup", type=float, default=0.0, help="the share of samples that both loaders mix")
    add("--files", type=int, help="default: 1,024 on a CPU and 12,800 on a GPU")
    add("--photo-size", type=int, nargs=2, metavar=("W", "H"), help="resize the copies first")
    add("--batch-size", type=int, default=16)
    add("--epochs", type=int, default=2, help="timed in each trial, after one to warm up")
    add("--trials", type=int, default=5)
    return parser.parse_args()


def best_worker_count(trial, scratch):
    cores = len(os.sched_getaffinity(0))  # Ultralytics starts no more workers than this.
    rates = {}
    for workers in sorted({cores // 2, cores * 3 // 4, cores - 1, cores} - {0}):
        figures = run_trial({**trial, "workers": workers, "epochs": 1}, scratch)
        rates[workers] = figures["images_per_second"]
        print(f"Ultralytics on {workers} workers: {rates[workers]:.0f} images/s", file=sys.stderr)
    return max(rates, key=rates.get)


def main():
    arguments = parse_arguments()
    file_count = arguments.files or (1024 if arguments.device == "cpu" else 12800)
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        dataset = copied_dataset(arguments.data, scratch / "data", file_count, arguments.photo_size)
        ours = {**vars(arguments), **dataset, "contender": "yolo_data", "workers": None}
        peer = {**ours, "contender": "ultralytics"}
        # These first runs also fill both label caches, so that start-up is a second run's.
        peer["workers"] = best_worker_count(peer, scratch)
        run_trial({**ours, "epochs": 1}, scratch)
        rounds = [
            [run_trial(trial, scratch) for trial in (ours, peer)] for _ in range(arguments.trials)
        ]

    print(hardware(arguments.device, "ultralytics"))
    work = f"{arguments.mode} mode, cache {arguments.cache}, mixup {arguments.mixup}"
    print(f"{file_count} files, {work}. Median (range):\n")
    print("| | " + " | ".join(title for title, _ in COLUMNS.values()) + " |")
    print("|---" * (1 + len(COLUMNS)) + "|")
    for name, trials in zip(("yolo_data", f"Ultralytics, {peer['workers']} workers"), zip(*rounds)):
        cells = (spread([t[key] for t in trials], form) for key, (_, form) in COLUMNS.items())
        print(f"| {name} | {' | '.join(cells)} |")
    ratios = [a["images_per_second"] / b["images_per_second"] for a, b in rounds]
    print(f"\nRatio: {spread(ratios, '.2f')}")


if __name__ == "__main__":
    main()
