"""Streams and events, as vector clocks.

Each piece of work on a stream gets the next tick. A clock maps streams to ticks, and stands for
all their work up to those ticks. Work counts as unfinished until the host has waited for it.
"""

import itertools
import threading
import time
import weakref
from collections import deque
from contextlib import contextmanager

import torch

from . import active
from .calls import Call

DEVICE_COUNT = 2
LOCK = threading.RLock()  # Reentrant, since the garbage collector may free memory anywhere.
_MOST_CHECKS = 64  # Each keeps a host buffer alive.

_handles = itertools.count(1)
_streams = weakref.WeakSet()


class Stream:
    def __init__(self, device=None, priority=0):
        self.device, self.priority = torch.device("cuda", device_number(device)), priority
        self.cuda_stream = next(_handles)
        self.clock = {self: 0}  # What its next work comes after.
        self.finished = 0  # The last tick that the host knows to have ended.
        self.polled = 0  # The last tick that the host has asked about.
        self.last_free = 0  # Its tick when it last got memory back.
        self._checks = deque()
        with LOCK:
            _streams.add(self)

    def __repr__(self):
        return f"stream {self.cuda_stream} of {self.device}"

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event):
        with LOCK:
            for stream, tick in event.clock.items():
                self.clock[stream] = max(self.clock.get(stream, 0), tick)

    def wait_stream(self, stream):
        self.wait_event(stream.record_event())

    def query(self):
        return self.record_event().query()

    def synchronize(self):
        wait_for(self, "Stream.synchronize")

    def is_capturing(self):
        return False

    # What follows belongs to the double, and not to torch's interface.

    @property
    def tick(self):
        return self.clock[self]

    def comes_after(self, stream, tick):
        """Say whether work that is queued here now is sure to follow that tick of `stream`."""
        return tick <= max(stream.finished, self.clock.get(stream, 0))

    def check_when_finished(self, check):
        """Call `check` no later than when the host learns that the work so far has ended."""
        with LOCK:
            self._checks.append((self.tick, check))
            if len(self._checks) > _MOST_CHECKS:
                self._checks.popleft()[1]()

    def finish(self, tick):
        self.finished = max(self.finished, tick)
        while self._checks and self._checks[0][0] <= tick:
            self._checks.popleft()[1]()


class Event:
    def __init__(self, enable_timing=False, blocking=False, interprocess=False):
        self.device, self.clock = None, {}
        self._has_timing, self._seconds = enable_timing, None

    def record(self, stream=None):
        stream = stream or current_stream()
        if self.device not in (None, stream.device):
            raise active.double().fatal(f"An event of {self.device} is recorded on {stream}")
        with LOCK:
            self.device, self.clock = stream.device, dict(stream.clock)
        self._seconds = time.perf_counter()

    def wait(self, stream=None):
        (stream or current_stream()).wait_event(self)

    def query(self):
        """Be busy when first asked and done when asked again, so that both branches run."""
        with LOCK:
            ticks = self.clock.items()
            is_done = all(tick <= max(stream.finished, stream.polled) for stream, tick in ticks)
            for stream, tick in ticks:
                stream.polled = max(stream.polled, tick)
            if is_done:
                _finish(self.clock)
            return is_done

    def synchronize(self):
        active.double().syncs.append(Call.here("Event.synchronize"))
        _finish(self.clock)

    def elapsed_time(self, end):
        """Return milliseconds of the host's clock."""
        for event in (self, end):
            if not event._has_timing or event._seconds is None:
                raise ValueError("Both events must be recorded, and have enable_timing=True.")
            if any(stream.finished < tick for stream, tick in event.clock.items()):
                raise RuntimeError("Both events must be completed before calculating elapsed time.")
        return (end._seconds - self._seconds) * 1000


def wait_for(stream, reason):
    active.double().syncs.append(Call.here(reason))
    _finish(stream.record_event().clock)


def synchronize(device=None):
    active.double().syncs.append(Call.here("torch.cuda.synchronize"))
    finish_device(device_number(device))


def finish_device(number):
    with LOCK:
        for stream in list(_streams):
            if stream.device.index == number:
                _finish(stream.clock)


def _finish(clock):
    with LOCK:
        for stream, tick in clock.items():
            stream.finish(tick)


def stream_with_handle(handle, device):
    """Find the stream that a library was given as a number."""
    with LOCK:
        by_handle = {stream.cuda_stream: stream for stream in _streams}
    return by_handle[handle] if handle else default_stream(device)


class Selection(threading.local):
    """A thread's current device, and its current stream on each. A new thread inherits neither."""

    def __init__(self):
        self.device, self.streams = 0, list(_DEFAULT_STREAMS)


def device_number(device=None):
    if device is not None and not isinstance(device, int):
        device = torch.device(device)
        if device.type != "cuda":
            raise ValueError(f"Expected a cuda device, but got: {device}")
        device = device.index
    if device is None:
        return current_device()
    if not 0 <= device < DEVICE_COUNT:
        raise RuntimeError("CUDA error: invalid device ordinal")
    return device


def current_device():
    return active.double().selection.device


def set_device(device):
    active.double().selection.device = device_number(device)


def default_stream(device=None):
    return _DEFAULT_STREAMS[device_number(device)]


def current_stream(device=None):
    return active.double().selection.streams[device_number(device)]


def set_stream(stream):
    """As in torch, it also makes the stream's device current."""
    set_device(stream.device)
    active.double().selection.streams[stream.device.index] = stream


@contextmanager
def using_device(device):
    before = current_device()
    set_device(device)
    try:
        yield
    finally:
        set_device(before)


@contextmanager
def using_stream(stream):
    stream = stream or current_stream()
    before_here, before_there = current_stream(), current_stream(stream.device)
    set_stream(stream)
    try:
        yield
    finally:
        set_stream(before_there)
        set_stream(before_here)


def _new_default_stream(number):
    stream = Stream(number)
    stream.cuda_stream = 0
    return stream


_DEFAULT_STREAMS = [_new_default_stream(number) for number in range(DEVICE_COUNT)]
