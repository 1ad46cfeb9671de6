"""What the double replaces in `torch.cuda` and `torch.accelerator`. All else finds no driver."""

import functools
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from unittest import mock

import torch

from . import active, streams, threads
from .placement import allocation_of, device_of

NAME = "CUDA test double, not a GPU"


@contextmanager
def patched():
    functions = {
        "is_available": lambda: True,
        "device_count": lambda: streams.DEVICE_COUNT,
        "is_current_stream_capturing": lambda: False,
        "get_device_name": lambda device=None: _properties(device).name,
        "get_device_capability": lambda device=None: tuple(active.double().capability),
        "get_device_properties": _properties,
        "current_device": streams.current_device,
        "set_device": streams.set_device,
        "device": streams.using_device,
        "default_stream": streams.default_stream,
        "current_stream": streams.current_stream,
        "set_stream": streams.set_stream,
        "stream": streams.using_stream,
        "synchronize": streams.synchronize,
        "mem_get_info": lambda device=None: (_memory(device).free, _memory(device).total),
        "memory_allocated": lambda device=None: _memory(device).allocated,
        "memory_reserved": lambda device=None: _memory(device).reserved,
        "max_memory_allocated": lambda device=None: _memory(device).peak_allocated,
        "max_memory_reserved": lambda device=None: _memory(device).peak_reserved,
        "reset_peak_memory_stats": lambda device=None: _memory(device).reset_peaks(),
        "empty_cache": _empty_cache,
        "is_bf16_supported": _is_bf16_supported,
    }
    functions = {name: _covering_thread(function) for name, function in functions.items()}
    module = mock.patch.multiple(
        torch.cuda, Stream=streams.Stream, Event=streams.Event, **functions
    )
    # Torch refuses a stream that is not its own before it asks the mode.
    method = mock.patch.object(torch.Tensor, "record_stream", _record_stream)
    with module, method, _patched_accelerator():
        yield


def _patched_accelerator():
    """Torch's DataLoader and optimisers ask here, since version 2.6."""
    if not hasattr(torch, "accelerator"):
        return nullcontext()
    return mock.patch.multiple(
        torch.accelerator,
        create=True,  # The names differ between versions.
        current_accelerator=lambda check_available=False: torch.device("cuda"),
        current_device_index=streams.current_device,
        set_device_index=streams.set_device,
        current_stream=streams.current_stream,
    )


def _covering_thread(function):
    @functools.wraps(function)
    def call(*args, **kwargs):
        if active.installed:  # A module may have kept the function.
            threads.cover_foreign_thread()
        return function(*args, **kwargs)

    return call


def _record_stream(tensor, stream):
    if device_of(tensor) is None:
        raise active.double().fatal("record_stream is called on a tensor of the host")
    allocation_of(tensor).recorded_streams.add(stream)


def _memory(device):
    return active.double().memories[streams.device_number(device)]


def _properties(device=None):
    major, minor = active.double().capability
    total = _memory(device).total
    return SimpleNamespace(
        name=NAME, major=major, minor=minor, total_memory=total, multi_processor_count=1
    )


def _is_bf16_supported(including_emulation=True):
    return including_emulation or active.double().capability[0] >= 8


def _empty_cache():
    for memory in active.double().memories:
        memory.empty_cache()
