"""The rules of order: what may use a range of bytes, and when those may be freed."""

from __future__ import annotations

import ctypes
import zlib
from typing import NamedTuple

import numpy as np

from . import active
from .calls import calling_line
from .streams import LOCK


class Access(NamedTuple):
    allocation: Allocation
    start: int  # An address.
    stop: int
    is_write: bool

    @property
    def verb(self):
        return "writes" if self.is_write else "reads"

    def array(self):
        """Return the bytes themselves, which are valid only while the allocation lives."""
        buffer = (ctypes.c_uint8 * (self.stop - self.start)).from_address(self.start)
        return np.frombuffer(buffer, np.uint8)


class Allocation:
    """Memory on a device, or pinned on the host if `device` is None.

    Torch gives freed memory to later work on the stream that allocated it, without waiting.
    """

    def __init__(self, start, size, device=None, allocating_stream=None):
        self.start, self.stop, self.size = start, start + size, size
        self.device, self.allocating_stream = device, allocating_stream
        self.recorded_streams = set()
        self._line = calling_line()
        self._uses = {}  # {stream: {(start, stop, is_write): (tick, description)}}
        if allocating_stream:
            previous_owner = f"an earlier tensor may use it (allocated at {self._line})"
            self._uses[allocating_stream] = {
                (self.start, self.stop, True): (allocating_stream.last_free, previous_owner)
            }

    def whole(self, is_write):
        return Access(self, self.start, self.stop, is_write)

    def note(self, access, stream, description):
        self._uses.setdefault(stream, {})[access[1:]] = (stream.tick, description)

    def conflicts(self, access, stream=None):
        """Describe each use that could overlap `access`, on `stream` or else on the host."""
        for other, (start, stop, is_write), description in self._uses_not_before(stream):
            overlaps = max(start, access.start) < min(stop, access.stop)
            if overlaps and (is_write or access.is_write):
                yield f"{description} on {other}"

    def release(self):
        for stream, _, description in self._uses_not_before(self.allocating_stream):
            if stream not in self.recorded_streams:
                active.double().fault(
                    f"Early free: memory from {self._line} is freed at {calling_line()} "
                    f"with no record_stream, while {description} on {stream}"
                )
        self.allocating_stream.last_free = self.allocating_stream.tick

    def _uses_not_before(self, stream):
        for other, uses in self._uses.items():
            if other is stream:
                continue
            for span, (tick, description) in uses.items():
                if not (stream.comes_after(other, tick) if stream else tick <= other.finished):
                    yield other, span, description


def queue(stream, accesses, is_copy=False):
    """Put one piece of work on a stream. Only a copy may reach another device's memory."""
    line, fault = calling_line(), active.double().fault
    with LOCK:
        stream.clock[stream] += 1
        for access in accesses:
            allocation, description = access.allocation, f"{line} {access.verb}"
            if allocation.device != stream.device.index and not is_copy:
                fault(f"Wrong device: {description} memory of cuda:{allocation.device} on {stream}")
            for conflict in allocation.conflicts(access, stream):
                fault(f"Race: {description} memory on {stream}, while {conflict}")
            allocation.note(access, stream, f"{description} it")


def use_on_host(access):
    with LOCK:
        for conflict in access.allocation.conflicts(access):
            active.double().fault(
                f"No host wait: {calling_line()} {access.verb} pinned memory, while {conflict}"
            )


def watch_upload(stream, source, owner):
    """Require pinned bytes to stay as they are until the copy from them is known to have ended.

    Writes through numpy cannot be seen as they happen, so this compares checksums.
    """
    double, line, checksum = active.double(), calling_line(), zlib.crc32(source.array())

    def check(keep_alive=owner):  # Torch too keeps a pinned buffer until its copy has ended.
        if zlib.crc32(source.array()) != checksum:
            double.fault(f"No host wait: pinned memory is changed while {line} uploads it")

    stream.check_when_finished(check)
