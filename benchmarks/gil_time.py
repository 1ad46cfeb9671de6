"""Measure for how long the GPU path's host side holds the GIL, per image.

A probe sleeps without the GIL for a random time, and then sees whether it has to wait for it. The
share of probes that wait is the share of the time for which the GIL is held. Linux counts each wait
as a context switch. A clock could not tell it from the slow return of a thread with cold caches.

Without a GPU, nvImageCodec's CPU backend takes the place of its GPU backends behind the same Python
calls, and the CUDA calls and launches are left out. The images are then small, which spares the
decoder and makes no difference to the work that holds the GIL.
"""

from __future__ import annotations

import resource
import threading
from contextlib import ExitStack
from unittest import mock

import numba
import numpy as np
import torch
from harness.contenders import UNCACHED
from harness.inputs import copied_dataset, resized_to
from harness.options import Parser
from harness.tables import spread
from harness.timing import exhaust, timed
from numba import types

from yolo_data import Loader
from yolo_data.engine import assembly
from yolo_data.pixels.gpu_decoder import GpuDecoder
from yolo_data.render import TritonRenderer

_THIS_THREAD = resource.RUSAGE_THREAD
_USAGE_LENGTH, _VOLUNTARY_SWITCHES = 18, 16  # `struct rusage` as int64s, and `ru_nvcsw` in it.
_usleep = types.ExternalFunction("usleep", types.intc(types.uintc))
_getrusage = types.ExternalFunction("getrusage", types.intc(types.intc, types.voidptr))


@numba.njit(nogil=True)
def sleep_and_note_usage(microseconds, usage):
    _usleep(microseconds)
    _getrusage(_THIS_THREAD, usage.ctypes)


def probe(is_done, waits):
    rng, usage = np.random.default_rng(0), np.zeros(_USAGE_LENGTH, np.int64)
    while not is_done.is_set():
        sleep_and_note_usage(500 + int(rng.exponential(1000)), usage)
        waits.append(resource.getrusage(_THIS_THREAD).ru_nvcsw > usage.item(_VOLUNTARY_SWITCHES))


def microseconds_per_image(loader, seconds):
    is_done, waits = threading.Event(), []
    thread = threading.Thread(target=probe, args=(is_done, waits))
    thread.start()
    timing = timed(lambda: exhaust(loader), seconds, items=len(loader) * loader.batch_size)
    is_done.set()
    thread.join()
    return 1e6 * np.mean(waits) / timing.rate


def without_cuda():
    """Return a context in which a CPU loader does all the host's work of the GPU path."""

    def renderer_for(backend, spec, recipe):
        renderer = TritonRenderer(spec, backend)
        renderer.launch, renderer.new_images = lambda *_: None, lambda: torch.empty(0)
        return assembly.RendererChoice(renderer)

    stack = ExitStack()
    stack.enter_context(mock.patch.object(assembly, "choose_renderer", renderer_for))
    stack.enter_context(mock.patch.object(assembly, "_is_on_gpu", lambda backend: True))
    stack.enter_context(mock.patch.object(assembly, "decoder_trial", lambda *_: []))
    stack.enter_context(mock.patch.object(GpuDecoder, "_place", lambda *_: None))
    return stack


def main():
    parser = Parser(__doc__, device="cpu", files=12_800, seconds=4.0, trials=5)
    parser.if_tiny(seconds=0.1)  # Time for the probe to wake.
    with parser.running() as options, ExitStack() as stack:
        is_gpu = options.device != "cpu"
        if not is_gpu:
            stack.enter_context(without_cuda())
        rewrite = None if is_gpu else resized_to(64, 48)
        copy = copied_dataset(
            options.data, options.scratch / "data", options.files, rewrite=rewrite
        )
        with Loader(copy.folder, UNCACHED, device=options.device) as loader:
            microseconds_per_image(loader, options.seconds / 2)
            trials = range(options.trials)
            figures = [microseconds_per_image(loader, options.seconds) for _ in trials]
    calls = "with" if is_gpu else "without"
    print(f"The GIL is held for {spread(figures, '.1f')} us per image, {calls} the CUDA calls.")


if __name__ == "__main__":
    main()
