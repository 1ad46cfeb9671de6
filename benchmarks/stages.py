"""Time parts of the pipeline alone: scaling with threads, the host's ceiling, a large start-up.

On a GPU it also times the kernel, and the loader on four cores.
"""

from __future__ import annotations

import argparse
import os
import statistics
import tempfile
import time
from pathlib import Path
from unittest import mock

import torch
from common import copied_dataset, hardware, linked, run_trial

from yolo_data import Loader, load_config
from yolo_data.engine import assembly
from yolo_data.lanes import HostLane
from yolo_data.render import TritonRenderer

TRIALS = 3
COCO_IMAGES = 118_000


def median_of(measure):
    return statistics.median(measure() for _ in range(TRIALS))


def scaling(trial, scratch):
    cores = len(os.sched_getaffinity(0))
    for threads in sorted({*(2**power for power in range(cores.bit_length())), cores}):
        runs = [run_trial({**trial, "workers": threads}, scratch) for _ in range(TRIALS)]
        rate = statistics.median(run["images_per_second"] for run in runs)
        print(f"{threads} threads: {rate:.0f} images/s")


def host_ceiling(trial, scratch):
    """Run all the host's work for a device cache, but skip the launch and every CUDA call."""

    def launching_nothing(device, image_format):
        renderer, images = TritonRenderer(image_format, HostLane()), torch.empty(0)
        renderer.launch, renderer.new_images = lambda *arguments: None, lambda: images
        return HostLane(), renderer

    cfg = load_config(None, ["dataset.train.cache_data", "device"])
    for batch_size in (16, 64, 256):
        with mock.patch.object(assembly, "_lane_and_renderer", launching_nothing):
            loader = Loader(trial["data"], cfg, device="cpu", batch_size=batch_size)

        def rate(loader=loader):
            start = time.perf_counter()
            count = sum(len(batch.indices) for _ in range(50) for batch in loader)
            return count / (time.perf_counter() - start)

        with loader:
            list(loader)
            print(f"The host alone, at batch {batch_size}: {median_of(rate):.0f} images/s")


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
        peak = run_trial({**trial, **changes}, scratch)["peak_mb"]
        print(f"Peak memory beyond the imports, {name}: {peak:.0f} MB")


def kernel_alone(trial, scratch):
    cfg, launch = load_config(None, ["dataset.train.cache_data", "device"]), TritonRenderer.launch
    with Loader(trial["data"], cfg, device=trial["device"], batch_size=256) as loader:
        with mock.patch.object(TritonRenderer, "launch", autospec=True, side_effect=launch) as spy:
            list(loader)
        time.sleep(1)  # Until the threads have drawn as far ahead as they may.
        torch.cuda.synchronize()

        def rate():
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            start.record()
            for call in spy.call_args_list:
                launch(*call.args)
            end.record()
            end.synchronize()
            return spy.call_count * 256 / start.elapsed_time(end) * 1000

        print(f"The kernel alone: {median_of(rate):.0f} images/s")


def four_cores(trial, scratch):
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(cores)[:4])
    rate = median_of(lambda: run_trial(trial, scratch)["images_per_second"])
    os.sched_setaffinity(0, cores)
    print(f"From JPEG on four cores: {rate:.0f} images/s")


def main():
    parts = {part.__name__: part for part in (scaling, host_ceiling, large_start, memory)}
    gpu_parts = {part.__name__: part for part in (kernel_alone, four_cores)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="a dataset of real photographs")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--only", nargs="+", choices=[*parts, *gpu_parts])
    arguments = parser.parse_args()
    is_gpu = arguments.device != "cpu"
    files = 12_800 if is_gpu else 1024
    print(hardware(arguments.device))
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        os.environ["YOLO_DATA_CACHE"] = str(scratch / "cache")
        trial = {"contender": "yolo_data", "mode": "train", "cache": "false", "batch_size": 16}
        trial.update(device=arguments.device, workers=None, epochs=1, files=files)
        trial.update(copied_dataset(arguments.data, scratch / "data", files))
        for name in arguments.only or [*parts, *(gpu_parts if is_gpu else ())]:
            {**parts, **gpu_parts}[name](trial, scratch)


if __name__ == "__main__":
    main()
