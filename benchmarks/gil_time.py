"""Measure for how long the GPU path's host side holds the GIL, per image.

A probe sleeps without the GIL for a random time, and then sees whether it has to wait for it. The
share of probes that wait is the share of the time for which the GIL is held.

Without a GPU, nvImageCodec's CPU backend takes the place of its GPU backends behind the same Python
calls, and the CUDA calls and launches are left out. The images are then small, which spares the
decoder and makes no difference to the work that holds the GIL.
"""

from __future__ import annotations

import argparse
import os
import tempfile
import threading
import time
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import numba
import numpy as np
import torch
from common import copied_dataset, hardware, spread
from numba import types

from yolo_data import Loader
from yolo_data.engine import assembly, choices
from yolo_data.pixels import GpuDecoder
from yolo_data.render import TritonRenderer

_UNCONTENDED_SECONDS = 5e-6  # Coming back to Python takes about 1 us when the GIL is free.
_usleep = types.ExternalFunction("usleep", types.intc(types.uintc))
_clock_gettime = types.ExternalFunction("clock_gettime", types.intc(types.intc, types.voidptr))


@numba.njit(nogil=True)
def sleep_and_note_time(microseconds, clock, moment):
    _usleep(microseconds)
    _clock_gettime(clock, moment.ctypes)


def probe(is_done, waits):
    rng, moment = np.random.default_rng(0), np.zeros(2, np.int64)
    while not is_done.is_set():
        sleep_and_note_time(500 + int(rng.exponential(1000)), time.CLOCK_MONOTONIC, moment)
        now = time.monotonic()
        waits.append(now - (moment.item(0) + moment.item(1) / 1e9) > _UNCONTENDED_SECONDS)


def microseconds_per_image(loader, seconds):
    is_done, waits = threading.Event(), []
    thread = threading.Thread(target=probe, args=(is_done, waits))
    thread.start()
    start, count = time.perf_counter(), 0
    while time.perf_counter() - start < seconds:
        count += sum(loader.batch_size for _ in loader)
    elapsed = time.perf_counter() - start
    is_done.set()
    thread.join()
    return 1e6 * np.mean(waits) * elapsed / count


def without_cuda():
    """Return a context in which a CPU loader does all the host's work of the GPU path."""

    def renderer_for(lane, spec, recipe):
        renderer = TritonRenderer(spec, lane)
        renderer.launch, renderer.new_images = lambda *_: None, lambda: torch.empty(0)
        return renderer, None

    stack = ExitStack()
    stack.enter_context(mock.patch.object(assembly, "choose_renderer", renderer_for))
    stack.enter_context(mock.patch.object(choices, "_is_on_gpu", lambda lane: True))
    stack.enter_context(
        mock.patch.multiple(GpuDecoder, _place=lambda *_: None, _try_out=lambda *_: None)
    )
    return stack


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", help="a dataset of real photographs")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--files", type=int, default=12800)
    parser.add_argument("--seconds", type=float, default=4.0, help="for each trial")
    parser.add_argument("--trials", type=int, default=5)
    arguments = parser.parse_args()
    is_gpu = arguments.device != "cpu"
    print(hardware(arguments.device))
    with tempfile.TemporaryDirectory() as folder, ExitStack() if is_gpu else without_cuda():
        os.environ["YOLO_DATA_CACHE"] = f"{folder}/cache"
        photo_wh = None if is_gpu else (64, 48)
        data = copied_dataset(arguments.data, Path(folder, "data"), arguments.files, photo_wh)
        with Loader(data["data"], device=arguments.device) as loader:
            microseconds_per_image(loader, arguments.seconds / 2)
            trials = range(arguments.trials)
            figures = [microseconds_per_image(loader, arguments.seconds) for _ in trials]
    calls = "with" if is_gpu else "without"
    print(f"The GIL is held for {spread(figures, '.1f')} us per image, {calls} the CUDA calls.")


if __name__ == "__main__":
    main()
