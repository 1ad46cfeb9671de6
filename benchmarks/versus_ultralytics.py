"""Run yolo_data, its last release and Ultralytics in turn, on the same files, recipe and cores."""

from __future__ import annotations

import argparse
import os
import sys
import tempfile
from pathlib import Path

from common import (
    RELEASE,
    add_task_options,
    copied_dataset,
    hardware,
    released_source,
    run_trial,
    spread,
)
from contender import task_keys

COLUMNS = {
    "images_per_second": ("images/s", ".0f"),
    "processor_ms": ("CPU ms per image", ".2f"),
    "startup_seconds": ("start-up s", ".2f"),
    "first_batch_seconds": ("first batch s", ".2f"),
    "peak_mb": ("peak MB beyond imports", ".0f"),
    "peak_resident_mb": ("peak MB of the main process", ".0f"),
    "peak_gpu_mb": ("peak GPU MB", ".0f"),
}


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("data", help="a dataset of real photographs, which is copied and left unchanged")
    add("--device", default="cpu")
    add("--mode", default="train", choices=("train", "test"))
    add("--cache", default="false", choices=("false", "ram", "disk", "device"))
    add("--mixup", type=float, default=0.0, help="the share of samples that both loaders mix")
    add_task_options(parser)
    add("--files", type=int, help="default: 1,024 on a CPU and 12,800 on a GPU")
    add("--photo-size", type=int, nargs=2, metavar=("W", "H"), help="resize the copies first")
    add("--batch-size", type=int, default=16)
    add("--epochs", type=int, default=2, help="timed in each trial, after one to warm up")
    add("--seconds", type=float, default=3.0, help="time more epochs until this long has passed")
    add("--peer-workers", type=int, help="default: the count that suits it best")
    add("--no-release", action="store_true", help=f"leave out release {RELEASE}")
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
        dataset = copied_dataset(
            arguments.data, scratch / "data", file_count, arguments.photo_size, arguments.task
        )
        ours = {**vars(arguments), **dataset, "contender": "yolo_data", "workers": None}
        peer = {**ours, "contender": "ultralytics"}
        # These first runs also fill the label caches, so that start-up is a second run's.
        peer["workers"] = arguments.peer_workers or best_worker_count(peer, scratch)
        contenders = {"yolo_data": ours, f"Ultralytics, {peer['workers']} workers": peer}
        has_release = not (arguments.no_release or task_keys(ours))
        if has_release and (source := released_source(scratch)):
            contenders[f"Release {RELEASE}"] = {**ours, "source": source}
        for trial in contenders.values():
            if trial is not peer:
                run_trial({**trial, "epochs": 0}, scratch)
        rounds = [
            [run_trial(trial, scratch) for trial in contenders.values()]
            for _ in range(arguments.trials)
        ]

    print(hardware(arguments.device, "ultralytics"))
    work = f"{arguments.task}, {arguments.mode} mode, cache {arguments.cache}"
    work += f", mixup {arguments.mixup}, copy-paste {arguments.copy_paste}"
    print(f"{file_count} files, {work}. Median (range):\n")
    print_table(dict(zip(contenders, zip(*rounds))))


def print_table(trials_by_name):
    """The first contender is compared with each of the others, within each turn."""
    ours, *_ = trials_by_name.values()
    columns = {key: column for key, column in COLUMNS.items() if ours[0][key]}
    print(
        "| | " + " | ".join(title for title, _ in columns.values()) + " | The first row's ratio |"
    )
    print("|---" * (2 + len(columns)) + "|")
    for name, trials in trials_by_name.items():
        cells = [spread([t[key] for t in trials], form) for key, (_, form) in columns.items()]
        ratios = [a["images_per_second"] / b["images_per_second"] for a, b in zip(ours, trials)]
        print(
            f"| {name} | {' | '.join(cells)} | {'' if trials is ours else spread(ratios, '.2f')} |"
        )


if __name__ == "__main__":
    main()
