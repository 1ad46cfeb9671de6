"""The functions of `torch.cuda` that the double replaces. The others still find no driver."""

import functools
from contextlib import contextmanager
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
    }
    functions = {name: _covering_thread(function) for name, function in functions.items()}
    module = mock.patch.multiple(
        torch.cuda, Stream=streams.Stream, Event=streams.Event, **functions
    )
    # Torch refuses a stream that is not its own before it asks the mode.
    with module, mock.patch.object(torch.Tensor, "record_stream", _record_stream):
        yield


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


def _empty_cache():
    for memory in active.double().memories:
        memory.empty_cache()
