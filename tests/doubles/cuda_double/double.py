"""The double itself: its knobs, its records, and putting it in place."""

import json
import os
import sys
from contextlib import ExitStack
from dataclasses import dataclass
from importlib import metadata

from . import active, launches, streams, threads, torch_cuda
from .calls import calling_line
from .memory import DeviceMemory

_OLDEST_PYTHON, _OLDEST_TRITON = (3, 10), (3, 3)


def is_installed():
    return bool(active.installed)


def is_supported():
    try:
        triton = tuple(map(int, metadata.version("triton").split(".")[:2]))
    except metadata.PackageNotFoundError:
        return False
    return sys.version_info >= _OLDEST_PYTHON and triton >= _OLDEST_TRITON


@dataclass(eq=False)
class CudaDouble:
    """A context, inside which torch finds two GPUs. The knobs may be turned at any time.

    TRITON_INTERPRET must have been set before Triton was first imported.
    """

    capability: tuple = (9, 0)
    total_memory: int = 16 * 2**30  # Bytes, on each device.
    triton_starts: bool = True  # False is a machine with no C compiler.
    triton_compiles: bool = True  # False makes the first launch of any kernel raise.
    codec_decodes: bool = True  # False gives None for every image, as without nvJPEG or memory.
    interprets: bool = False  # True runs the real kernels, and checks each load and store.

    def __post_init__(self):
        self.faults = []  # Sentences, each once.
        # These four hold a `Call` each time, whose name says what or which kernel.
        self.syncs = []  # The host waited for a device.
        self.copies = []  # "upload", "pageable upload" or "download".
        self.launches = []
        self.compilations = []  # Triton would have compiled a kernel, or loaded it from disk.
        self.decoder_threads = []  # What each of nvImageCodec's decoders was allowed.
        self.past_the_engine = 0  # Images beyond the size of their decoder's first group.

        self.compiled = set()
        self.selection = streams.Selection()
        self.memories = [DeviceMemory(self, number) for number in range(streams.DEVICE_COUNT)]
        self._patches = ExitStack()

    @classmethod
    def from_environment(cls):
        """Take the knobs from a variable, as in CUDA_DOUBLE='{"interprets": true}'."""
        return cls(**json.loads(os.environ.get("CUDA_DOUBLE") or "{}"))

    def __enter__(self):
        from . import codec  # It loads nvImageCodec, which only a test of the GPU should pay for.

        with ExitStack() as patches:
            active.installed.append(self)
            patches.callback(active.installed.remove, self)
            patches.enter_context(launches.patched())
            patches.enter_context(codec.patched())
            patches.enter_context(torch_cuda.patched())
            patches.enter_context(threads.mode_on_python_threads())
            self._patches = patches.pop_all()
        return self

    def __exit__(self, *exception):
        with self._patches:
            self.finish()

    def finish(self):
        """End all queued work. That runs the last checks, and leaves nothing to a later double."""
        for number in range(streams.DEVICE_COUNT):
            streams.finish_device(number)

    def fault(self, text):
        """Record a mistake that a GPU would let pass, with wrong results now and then."""
        if text not in self.faults:
            self.faults.append(text)

    def fatal(self, text):
        """Return the error that a GPU would raise. It is a fault even if the program catches it."""
        self.fault(f"{text}, at {calling_line()}")
        return RuntimeError(text)

    def take_faults(self):
        """Return the faults so far and forget them, for a test that expects some."""
        faults, self.faults = self.faults, []
        return faults
