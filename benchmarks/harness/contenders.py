"""Timing whole epochs of one loader, ours or a peer's, in a process of its own."""

from __future__ import annotations

import time
from functools import partial
from pathlib import Path
from typing import Callable, NamedTuple

import psutil
import torch

from harness.floor import Decoder
from harness.inputs import Copy
from harness.peer import ultralytics_dataset
from harness.tables import print_heading, print_row, spread
from harness.timing import exhaust, in_new_process, in_turns, ratios, timed
from yolo_data import Loader, load_config

# Every figure "from JPEG" needs this, since a loader may otherwise keep the decoded images.
UNCACHED = {"dataset.train.cache_data": False, "dataset.test.cache_data": False}


class Trial(NamedTuple):
    contender: Callable  # One of the four functions below.
    copy: Copy
    settings: dict  # In the contender's own terms.
    mode: str = "train"
    device: str = "cpu"
    batch_size: int = 16
    workers: int | None = None
    epochs: int = 1  # Timed, after one to warm up.
    seconds: float = 0.0  # More epochs are timed until this long has passed.


class Figures(NamedTuple):
    rate: float  # Images per second.
    processor_ms: float  # Per image, with the workers'.
    first_batch_seconds: float
    peak_gpu_mb: float
    peak_resident_mb: float  # Of the main process, with the imports.
    peak_mb: float  # With the workers', beyond the imports: the more of before and after timing.


def config(keys: dict, recipe: str | None = None):
    return load_config(recipe, [item for pair in keys.items() for item in pair])


def task_keys(options) -> dict:
    return {"dataset.task": options.task, "dataset.train.copy_paste": options.copy_paste}


# A contender does its imports, and returns a function that makes its loader. That one returns a
# function that starts an epoch, which yields the images of each batch.


def ours(trial: Trial, recipe: str | None = None):
    def build():
        loader = Loader(
            trial.copy.folder,
            config(trial.settings, recipe),
            mode=trial.mode,
            batch_size=trial.batch_size,
            device=trial.device,
            num_workers=trial.workers,
            verbose=False,
        )
        return lambda: (batch.images for batch in loader)

    return build


def ultralytics(trial: Trial):
    from ultralytics.data import build_dataloader

    def build():
        is_training, device = trial.mode == "train", torch.device(trial.device)
        if device.type == "cuda":  # As its trainer does, or its loader pins memory through GPU 0.
            torch.cuda.set_device(device.index or 0)
        dataset = ultralytics_dataset(trial.copy, trial.mode, trial.batch_size, **trial.settings)
        loader = build_dataloader(
            dataset, trial.batch_size, trial.workers, shuffle=is_training, device=device
        )
        return lambda: (batch["img"].to(device, non_blocking=True) for batch in loader)

    return build


def torchvision(trial: Trial):
    from harness.torchvision_detr import data_loader

    def build():
        device = torch.device(trial.device)
        loader = data_loader(
            trial.copy.folder,
            trial.settings["uses_pil"],
            trial.batch_size,
            trial.workers,
            pin_memory=device.type == "cuda",
        )
        return lambda: (images.to(device, non_blocking=True) for images, _ in loader)

    return build


def decoder(trial: Trial):
    def build():
        paths = trial.copy.images
        decode_all = Decoder(paths)

        def epoch():
            decode_all()
            yield paths

        return epoch

    return build


def peak_resident_mb() -> float:
    """Unlike getrusage, this does not count the process that started this one."""
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1.024e-3


def _family_mb() -> float:
    """Reading a memory map slows its process, so this is never called during a timing."""
    process = psutil.Process()
    family = [process, *process.children(recursive=True)]
    # The proportional size counts a page that workers share only once.
    return sum(member.memory_full_info().pss for member in family) / 1e6


def _measure(trial: Trial) -> Figures:
    device = torch.device(trial.device)
    is_gpu = device.type == "cuda"

    def synchronise():
        if is_gpu:
            torch.cuda.synchronize(device)

    build = trial.contender(trial)
    synchronise()
    imports_mb = _family_mb()
    start = time.perf_counter()
    epoch = build()
    warm_up = epoch()
    samples = len(next(warm_up))
    synchronise()
    first_batch_seconds = time.perf_counter() - start
    samples += sum(map(len, warm_up))
    synchronise()
    warm_mb = _family_mb()
    timing = timed(lambda: exhaust(epoch()), trial.seconds, trial.epochs, samples, synchronise)
    return Figures(
        rate=timing.rate,
        processor_ms=timing.processor_ms + timing.children_ms,
        first_batch_seconds=first_batch_seconds,
        peak_gpu_mb=torch.cuda.max_memory_allocated(device) / 1e6 if is_gpu else 0.0,
        peak_resident_mb=peak_resident_mb(),
        peak_mb=max(warm_mb, _family_mb()) - imports_mb,
    )


def run_trial(trial: Trial) -> Figures:
    return in_new_process(_measure, trial)


def _start(trial: Trial) -> None:
    next(trial.contender(trial)()())


def run_in_turns(trials_by_name: dict[str, Trial], rounds: int) -> dict[str, list[Figures]]:
    """With several rounds, each contender first starts once, to cache its labels and its code."""
    if rounds > 1:
        for trial in trials_by_name.values():
            in_new_process(_start, trial)
    runs = {name: partial(run_trial, trial) for name, trial in trials_by_name.items()}
    return in_turns(runs, rounds)


def fastest(candidates: list[Trial]) -> Trial:
    """Find the settings that suit a peer best."""
    if len(candidates) == 1:
        return candidates[0]
    return max(candidates, key=lambda trial: run_trial(trial).rate)


def rates(runs: list[Figures]) -> list[float]:
    return [run.rate for run in runs]


def print_costs(runs_by_name: dict[str, list[Figures]]) -> None:
    """Print the rate of each contender, and the time and memory that it takes."""
    columns = {
        "rate": ("images/s", ",.0f"),
        "processor_ms": ("Processor ms per image", ".2f"),
        "first_batch_seconds": ("First batch, s", ".2f"),
        "peak_mb": ("Peak MB beyond the imports", ",.0f"),
    }
    if any(run.peak_gpu_mb for runs in runs_by_name.values() for run in runs):
        columns["peak_gpu_mb"] = ("Peak MB of the GPU", ",.0f")
    print_heading("", *(title for title, _ in columns.values()))
    for name, runs in runs_by_name.items():
        cells = [
            spread((getattr(run, field) for run in runs), number_format)
            for field, (_, number_format) in columns.items()
        ]
        print_row(name, *cells)


def print_pair(runs_by_name: dict[str, list[Figures]]) -> None:
    print_costs(runs_by_name)
    first, second = map(rates, runs_by_name.values())
    print(f"\nThe ratio is {spread(ratios(first, second), '.2f')}.")
