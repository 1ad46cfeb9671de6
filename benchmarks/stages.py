"""Time parts of the pipeline alone: scaling with threads, the host's ceiling, and memory.

On a GPU it also times the kernel, the loader on four cores, and a cache in the GPU's memory.
"""

from __future__ import annotations

import os
from functools import partial
from unittest import mock

import torch
from gil_time import without_cuda
from harness import contenders
from harness.contenders import UNCACHED, Trial, run_trial, task_keys
from harness.inputs import copied_dataset, linked
from harness.options import Parser
from harness.tables import spread, usable_cores
from harness.timing import exhaust, timed

from yolo_data import Loader
from yolo_data.devices.backends import wait_for
from yolo_data.render import TritonRenderer

CACHED_FILES = 4096  # Of COCO's photographs, 3.4 GB: within a cache's share of a 16 GB card.


def rates(loader, options):
    """Describe timings of whole epochs, after one epoch to warm up."""

    def rate(seconds):
        images, finish = len(loader) * loader.batch_size, partial(wait_for, loader.device)
        return timed(partial(exhaust, loader), seconds, items=images, finish=finish).rate

    rate(0)
    figures = f"{spread([rate(options.seconds) for _ in range(options.trials)], '.0f')} images/s"
    if loader.device.type == "cuda":
        figures += f", in {torch.cuda.max_memory_allocated(loader.device) / 1e9:.2f} GB of the GPU"
        torch.cuda.reset_peak_memory_stats(loader.device)
    return figures


def cached_loader(copy, options, batch_size, device):
    folder = options.scratch / "cached"
    if not folder.exists():
        linked(copy, folder, min(copy.files, CACHED_FILES))
    keys = {"dataset.train.cache_data": "device", **task_keys(options)}
    return Loader(folder, keys, device=device, batch_size=batch_size)


def from_jpeg(copy, options):
    return Trial(contenders.ours, copy, {**UNCACHED, **task_keys(options)}, device=options.device)


def scaling(copy, options):
    cores = usable_cores()
    for threads in sorted({*(2**power for power in range(cores.bit_length())), cores}):
        trial = from_jpeg(copy, options)._replace(workers=threads, seconds=options.seconds)
        figures = [run_trial(trial).rate for _ in range(options.trials)]
        print(f"{threads} threads: {spread(figures, '.0f')} images/s")


def host_ceiling(copy, options):
    """Run all the host's work for a device cache, but skip the launch and every CUDA call."""
    for batch_size in (16, 64, 256):
        with without_cuda(), cached_loader(copy, options, batch_size, "cpu") as loader:
            print(f"The host alone, at batch {batch_size}: {rates(loader, options)}")


def memory(copy, options):
    trial = from_jpeg(copy, options)
    tenfold = linked(copy, options.scratch / "tenfold", 10 * copy.files)
    cases = {
        "2 epochs": trial,
        "11 epochs": trial._replace(epochs=10),
        "2 epochs of ten times the images": trial._replace(copy=tenfold),
    }
    for name, case in cases.items():
        print(f"Peak memory beyond the imports, {name}: {run_trial(case).peak_mb:.0f} MB")


def kernel_alone(copy, options):
    """Launch one job again and again. Its images are far more than the GPU's L2 cache holds."""

    def keep_largest(*arguments):
        if not largest or len(arguments[-1]) > len(largest[-1]):
            largest[:] = arguments
        launch(*arguments)

    largest, launch, repeats = [], TritonRenderer.launch, 10
    with cached_loader(copy, options, 16, options.device) as loader, torch.cuda.device(
        loader.device
    ):
        with mock.patch.object(TritonRenderer, "launch", keep_largest):
            exhaust(loader)  # This fills the cache.
            next(iter(loader))  # A pass that is broken off stops the loader's own launches.
        torch.cuda.synchronize()

        def rate():
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            start.record()
            for _ in range(repeats):
                launch(*largest)
            end.record()
            end.synchronize()
            return repeats * sum(map(len, largest[-1])) / start.elapsed_time(end) * 1000

        figures = [rate() for _ in range(options.trials)]
        print(f"The kernel alone: {spread(figures, '.0f')} images/s")
        torch.cuda.reset_peak_memory_stats()


def four_cores(copy, options):
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(cores)[:4])  # The threads that start from now on inherit it.
    with Loader(copy.folder, {**UNCACHED, **task_keys(options)}, device=options.device) as loader:
        figures, share = rates(loader, options), loader.diagnostics().gpu_decoded_share
    print(f"From JPEG on {min(len(cores), 4)} cores: {figures}. The GPU decoded {share:.1%}.")
    os.sched_setaffinity(0, cores)


def device_cache(copy, options):
    for batch_size in (16, 64):
        with cached_loader(copy, options, batch_size, options.device) as loader:
            print(f"cache_data: device, at batch {batch_size}: {rates(loader, options)}")


def main():
    host_parts = {part.__name__: part for part in (scaling, host_ceiling, memory)}
    gpu_parts = {part.__name__: part for part in (kernel_alone, four_cores, device_cache)}
    parts = {**host_parts, **gpu_parts}
    parser = Parser(__doc__, parts, device="cpu", files=1024, trials=5, seconds=2.0)
    parser.task_options()
    parser.set_defaults(only=list(host_parts))
    with parser.running() as options:
        copy = copied_dataset(options.data, options.scratch / "data", options.files, options.task)
        for name in options.only:
            parts[name](copy, options)


if __name__ == "__main__":
    main()
