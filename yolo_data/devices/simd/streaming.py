"""Writing to memory past the caches.

An ordinary store first reads the cache line that it changes. For an output that is larger than the
caches, that doubles the traffic, and evicts the source images.
"""

# mypy: allow-untyped-defs, allow-untyped-calls
# The intrinsics take Numba's and LLVM's types, which have no annotations.

from __future__ import annotations

import numpy as np
from numba import types
from numba.extending import intrinsic

from yolo_data.devices import jit
from yolo_data.devices.aligned import LINE_BYTES
from yolo_data.devices.simd.memory import copy_bytes
from yolo_data.devices.simd.vectors import WORD, minimum, vector_of


@jit.inlined
def stream(source: np.ndarray, target: np.ndarray) -> None:
    """Copy between flat, contiguous arrays of one dtype and length. End with `finish_streaming`."""
    count = len(target) * target.itemsize
    stream_bytes(np.int64(target.ctypes.data), np.int64(source.ctypes.data), count)


@jit.inner_loop
def stream_bytes(target, source, count):
    """Do the same between addresses. Only whole lines of the caches can be streamed."""
    head = minimum(-target & (LINE_BYTES - 1), count)
    tail = count - ((count - head) & (LINE_BYTES - 1))
    for at in range(head, tail, LINE_BYTES):
        _stream_line(target + at, source + at)
    if tail - head < count:
        copy_bytes(target, source, head)
        copy_bytes(target + tail, source + tail, count - tail)


@intrinsic
def finish_streaming(typing):
    """Make sure that other threads see all that has been streamed."""

    def emit(context, builder, signature, args):
        builder.fence("seq_cst")

    return types.void(), emit


@intrinsic
def _stream_line(typing, target, source):
    def emit(context, builder, signature, args):
        line = vector_of(WORD, LINE_BYTES // 4)
        target, source = (builder.inttoptr(address, line.as_pointer()) for address in args)
        store = builder.store(builder.load(source, align=1), target, align=LINE_BYTES)
        store.set_metadata("nontemporal", builder.module.add_metadata([WORD(1)]))

    return types.void(types.int64, types.int64), emit
