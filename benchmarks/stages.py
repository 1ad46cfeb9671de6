"""Time parts of the pipeline alone: scaling with threads, the host's ceiling, a large start-up.

On a GPU it also times the kernel, the loader on four cores, and a cache in the GPU's memory.
"""

from __future__ import annotations

import argparse
import os
import shutil
import statistics
import tempfile
import time
from pathlib import Path
from unittest import mock

import torch
from common import add_task_options, copied_dataset, hardware, linked, run_trial, spread
from contender import task_keys
from gil_time import without_cuda

from yolo_data import Loader, load_config
from yolo_data.devices.lanes import wait_for
from yolo_data.render import TritonRenderer

TRIALS = 3
COCO_IMAGES = 118_000
CACHED_FILES = 4096  # Of COCO's photographs, 3.4 GB: within a cache's share of a 16 GB card.
ON_DEVICE = ["dataset.train.cache_data", "device"]


def median_of(measure):
    return statistics.median(measure() for _ in range(TRIALS))


def rates(loader, seconds):
    """Describe five timings of whole epochs, after one epoch to warm up."""

    def rate(least_seconds):
        start, count = time.perf_counter(), 0
        while not count or time.perf_counter() - start < least_seconds:
            count += sum(loader.batch_size for _ in loader)
        wait_for(loader.device)
        return count / (time.perf_counter() - start)

    rate(0)
    figures = f"{spread([rate(seconds) for _ in range(5)], '.0f')} images/s"
    if loader.device.type == "cuda":
        figures += f", in {torch.cuda.max_memory_allocated(loader.device) / 1e9:.2f} GB of the GPU"
        torch.cuda.reset_peak_memory_stats(loader.device)
    return figures


def cached_loader(trial, scratch, batch_size):
    folder = scratch / "cached"
    if not folder.exists():
        linked(Path(trial["data"]), folder, min(trial["files"], CACHED_FILES))
        for manifest in Path(trial["data"]).glob("data.yaml"):
            shutil.copy(manifest, folder)
    cfg = load_config(None, [*ON_DEVICE, *task_keys(trial)])
    return Loader(folder, cfg, device=trial["device"], batch_size=batch_size)


def scaling(trial, scratch):
    cores = len(os.sched_getaffinity(0))
    for threads in sorted({*(2**power for power in range(cores.bit_length())), cores}):
        runs = [run_trial({**trial, "workers": threads}, scratch) for _ in range(TRIALS)]
        rate = statistics.median(run["images_per_second"] for run in runs)
        print(f"{threads} threads: {rate:.0f} images/s")


def host_ceiling(trial, scratch):
    """Run all the host's work for a device cache, but skip the launch and every CUDA call."""
    for batch_size in (16, 64, 256):
        with without_cuda(), cached_loader(
            {**trial, "device": "cpu"}, scratch, batch_size
        ) as loader:
            print(f"The host alone, at batch {batch_size}: {rates(loader, trial['seconds'])}")


def large_start(trial, scratch):
    large = linked(Path(trial["data"]), scratch / "large", COCO_IMAGES)

    def first_batch():
        return run_trial({**trial, "data": str(large), "epochs": 0}, scratch)["first_batch_seconds"]

    print(f"First batch of {COCO_IMAGES} images, with a scan: {first_batch():.1f} s")
    print(f"First batch of {COCO_IMAGES} images, index cached: {median_of(first_batch):.1f} s")


def memory(trial, scratch):
    tenfold = copied_dataset(trial["data"], scratch / "tenfold", 10 * trial["files"])
    cases = {"2 epochs": {"epochs": 1}, "11 epochs": {"epochs": 10}}
    cases["2 epochs of ten times the images"] = {"epochs": 1, **tenfold}
    for name, changes in cases.items():
        peak = run_trial({**trial, "seconds": 0, **changes}, scratch)["peak_mb"]
        print(f"Peak memory beyond the imports, {name}: {peak:.0f} MB")


def kernel_alone(trial, scratch):
    """Launch one job again and again. Its images are far more than the GPU's L2 cache holds."""

    def keep_latest(*arguments):
        latest[:] = arguments
        launch(*arguments)

    latest, launch, repeats = [], TritonRenderer.launch, 10
    with cached_loader(trial, scratch, 16) as loader, torch.cuda.device(loader.device):
        with mock.patch.object(TritonRenderer, "launch", keep_latest):
            for _ in loader:  # This fills the cache.
                pass
            loader.set_epoch(0)
            next(iter(loader))  # The last job of an epoch may be small, and the first is not.
        torch.cuda.synchronize()

        def rate():
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            start.record()
            for _ in range(repeats):
                launch(*latest)
            end.record()
            end.synchronize()
            return repeats * sum(map(len, latest[-1])) / start.elapsed_time(end) * 1000

        print(f"The kernel alone: {spread([rate() for _ in range(5)], '.0f')} images/s")
        torch.cuda.reset_peak_memory_stats()


def four_cores(trial, scratch):
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(cores)[:4])  # The threads that start from now on inherit it.
    with Loader(
        trial["data"], load_config(None, task_keys(trial)), device=trial["device"]
    ) as loader:
        figures, share = rates(loader, trial["seconds"]), loader.diagnostics().gpu_decoded_share
    print(f"From JPEG on {min(len(cores), 4)} cores: {figures}. The GPU decoded {share:.1%}.")
    os.sched_setaffinity(0, cores)


def device_cache(trial, scratch):
    for batch_size in (16, 64):
        with cached_loader(trial, scratch, batch_size) as loader:
            print(f"cache_data: device, at batch {batch_size}: {rates(loader, trial['seconds'])}")


def main():
    parts = {part.__name__: part for part in (scaling, host_ceiling, large_start, memory)}
    gpu_parts = {part.__name__: part for part in (kernel_alone, four_cores, device_cache)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="a dataset of real photographs")
    parser.add_argument("--device", default="cpu")
    add_task_options(parser)
    parser.add_argument("--only", nargs="+", choices=[*parts, *gpu_parts])
    parser.add_argument("--files", type=int, help="default: 1,024 on a CPU and 12,800 on a GPU")
    parser.add_argument("--seconds", type=float, default=2.0, help="the least for one timing")
    arguments = parser.parse_args()
    is_gpu = arguments.device != "cpu"
    files = arguments.files or (12_800 if is_gpu else 1024)
    print(hardware(arguments.device))
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        os.environ["YOLO_DATA_CACHE"] = str(scratch / "cache")
        trial = {"contender": "yolo_data", "mode": "train", "cache": "false", "batch_size": 16}
        trial.update(device=arguments.device, workers=None, epochs=1, files=files)
        trial.update(
            seconds=arguments.seconds, task=arguments.task, copy_paste=arguments.copy_paste
        )
        trial.update(copied_dataset(arguments.data, scratch / "data", files, task=arguments.task))
        for name in arguments.only or [*parts, *(gpu_parts if is_gpu else ())]:
            {**parts, **gpu_parts}[name](trial, scratch)


if __name__ == "__main__":
    main()
