"""Aligned memory, pointers, and loading, storing and rearranging vectors.

A pointer is indexed like a flat array. Numba passes an array as seven values or more, and checks
each index for a sign. So code with pointers both compiles and runs much faster.
"""

# mypy: allow-untyped-defs, allow-untyped-calls
# These functions take Numba's and LLVM's types, which have no annotations.

from __future__ import annotations

import itertools
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from yolo_data.devices import jit
from yolo_data.devices.simd.vectors import (
    BYTE,
    BYTES,
    DOUBLE_WORD,
    FLOATS,
    INTS,
    LANES,
    VECTOR_BYTES,
    WORD,
    concatenated,
    minimum,
    picked,
    vector_of,
)

Pointer = Any  # For annotations. Pointers exist only in compiled code.
QUAD = 4  # Lanes. A quad of floats or ints has 16 bytes.
LINE_BYTES = 64  # A line of the processor's caches.


def aligned_parts(*byte_counts: int) -> tuple[np.ndarray, list[int]]:
    """Return new memory, and the addresses of its parts, each at the start of a cache line.

    No vector then straddles two lines. The addresses are valid while the memory lives.
    """
    lengths = [-(-count // LINE_BYTES) * LINE_BYTES for count in byte_counts]
    memory = np.empty(sum(lengths) + LINE_BYTES, np.uint8)
    first = -(-memory.ctypes.data // LINE_BYTES) * LINE_BYTES
    return memory, list(itertools.accumulate([first, *lengths[:-1]]))


def _at(builder, address, pointee=BYTE):
    return builder.inttoptr(address, pointee.as_pointer())


def _lane(builder, vector_pointer, lane):
    """Read one of the int32 that a pointer leads to, as an offset."""
    words = builder.bitcast(vector_pointer, WORD.as_pointer())
    return builder.zext(builder.load(builder.gep(words, [WORD(lane)])), DOUBLE_WORD)


def at_lane(builder, address, offsets, lane, pointee):
    """Return a pointer to `address` plus one lane of the `offsets` in memory."""
    target = builder.gep(_at(builder, address), [_lane(builder, offsets, lane)])
    return builder.bitcast(target, pointee.as_pointer())


@intrinsic
def pointer_to(typing, memory, item):
    """See an address, or a contiguous array, as items of a type. Vectors must be aligned."""
    is_array = isinstance(memory, types.Array)
    if is_array and memory.layout != "C":
        return None

    def emit(context, builder, signature, args):
        result = context.get_value_type(signature.return_type)
        if is_array:
            data = context.make_array(memory)(context, builder, args[0]).data
            return builder.bitcast(data, result)
        return builder.inttoptr(args[0], result)

    item_type = item.dtype if isinstance(item, types.DType) else item.instance_type
    return types.CPointer(item_type)(memory if is_array else types.int64, item), emit


@intrinsic
def address_of(typing, pointer):
    def emit(context, builder, signature, args):
        return builder.ptrtoint(args[0], DOUBLE_WORD)

    return types.int64(pointer), emit


@intrinsic
def after(typing, pointer, count):
    """Return a pointer that is `count` items further on."""

    def emit(context, builder, signature, args):
        return builder.gep(args[0], [args[1]])

    return pointer(pointer, types.int64), emit


@intrinsic
def store(typing, address, vector):
    """Write a vector at any address, aligned or not."""

    def emit(context, builder, signature, args):
        builder.store(args[1], _at(builder, args[0], args[1].type), align=1)

    return types.void(types.int64, vector), emit


@intrinsic
def fill_bytes(typing, address, level, count):
    def emit(context, builder, signature, args):
        cgutils.memset(builder, _at(builder, args[0]), args[2], args[1])

    return types.void(types.int64, types.uint8, types.int64), emit


@intrinsic
def copy_bytes(typing, target, source, count):
    def emit(context, builder, signature, args):
        cgutils.raw_memcpy(builder, _at(builder, args[0]), _at(builder, args[1]), args[2], 1)

    return types.void(types.int64, types.int64, types.int64), emit


@intrinsic
def gather(typing, address, offsets):
    """Read 8 bytes at `address` plus each lane of `offsets[0]`. Return the low and the high 4.

    It uses plain loads, since gather instructions are slower on AMD and on patched Intel chips.
    """
    # In this order, no word has to cross from one half of an AVX register to the other.
    order = [first + lane for first in range(0, LANES, 8) for lane in (0, 1, 4, 5, 2, 3, 6, 7)]

    def emit(context, builder, signature, args):
        vector = ir.Constant(vector_of(DOUBLE_WORD), ir.Undefined)
        for lane, position in enumerate(order):
            source = at_lane(builder, *args, lane, DOUBLE_WORD)
            vector = builder.insert_element(vector, builder.load(source, align=1), WORD(position))
        words = builder.bitcast(vector, vector_of(WORD, 2 * LANES))
        halves = [picked(builder, words, [2 * at + half for at in order]) for half in (0, 1)]
        return context.make_tuple(builder, signature.return_type, halves)

    return types.UniTuple(INTS, 2)(types.int64, offsets), emit


@intrinsic
def load_quads(typing, address, offsets):
    """Read four quads of floats, each at `address` plus one of the first four int32 `offsets`."""

    def emit(context, builder, signature, args):
        quad = vector_of(ir.FloatType(), QUAD)
        sources = (at_lane(builder, *args, number, quad) for number in range(LANES // QUAD))
        return concatenated(builder, [builder.load(source, align=1) for source in sources])

    return FLOATS(types.int64, offsets), emit


@intrinsic
def store_quads(typing, address, offsets, vector):
    """Write each quad at `address` plus its offset. Where quads overlap, the later one stays."""

    def emit(context, builder, signature, args):
        for number in range(LANES // QUAD):
            quad = picked(builder, args[2], range(number * QUAD, (number + 1) * QUAD))
            builder.store(quad, at_lane(builder, *args[:2], number, quad.type), align=1)

    return types.void(types.int64, offsets, vector), emit


@intrinsic
def spread_to_quads(typing, floats):
    """Fill each quad with one of the first four float32 that a pointer leads to."""

    def emit(context, builder, signature, args):
        four = builder.bitcast(args[0], vector_of(ir.FloatType(), LANES // QUAD).as_pointer())
        return picked(builder, builder.load(four, align=1), [i // QUAD for i in range(LANES)])

    return FLOATS(types.CPointer(types.float32)), emit


@intrinsic
def load_pixels(typing, address, channels):
    """Read a vector's worth of interleaved pixels. Return Bytes for each item of `channels`."""
    count = len(channels)

    def emit(context, builder, signature, args):
        mixed = builder.load(_at(builder, args[0], vector_of(BYTE, count * LANES)), align=1)
        planes = [picked(builder, mixed, range(i, count * LANES, count)) for i in range(count)]
        return context.make_tuple(builder, signature.return_type, planes)

    return types.UniTuple(BYTES, count)(types.int64, channels), emit


@intrinsic
def prefetch(typing, address):
    """Ask for the cache line at `address`, which need not be valid."""

    def emit(context, builder, signature, args):
        _prefetch(builder, _at(builder, args[0]))

    return types.void(types.int64), emit


@intrinsic
def prefetch_window(typing, address, offsets):
    """Prefetch the 128 bytes from `address` plus the first lane of `offsets[0]` on."""

    def emit(context, builder, signature, args):
        first = at_lane(builder, *args, 0, BYTE)
        for distance in (0, VECTOR_BYTES, 2 * VECTOR_BYTES - 1):
            _prefetch(builder, builder.gep(first, [WORD(distance)]))

    return types.void(types.int64, offsets), emit


@intrinsic
def prefetch_lanes(typing, address, offsets):
    """Prefetch at `address` plus the first and the middle lane of `offsets[0]`."""

    def emit(context, builder, signature, args):
        for lane in (0, LANES // 2):
            _prefetch(builder, at_lane(builder, *args, lane, BYTE))

    return types.void(types.int64, offsets), emit


def _prefetch(builder, pointer):
    declared = ir.FunctionType(ir.VoidType(), [pointer.type, WORD, WORD, WORD])
    function = builder.module.declare_intrinsic("llvm.prefetch", [pointer.type], declared)
    builder.call(function, [pointer, WORD(0), WORD(2), WORD(1)])  # Data, to read, into L2.


# Streaming stores write past the caches. An ordinary store first reads the cache line that it
# changes. For an output that is larger than the caches, that doubles the traffic, and evicts the
# source images.


@jit.inlined
def stream(source: np.ndarray, target: np.ndarray) -> None:
    """Copy between flat, contiguous arrays of one dtype and length. End with `finish_streaming`."""
    count = len(target) * target.itemsize
    stream_bytes(np.int64(target.ctypes.data), np.int64(source.ctypes.data), count)


@jit.inner_loop
def stream_bytes(target, source, count):
    """Copy between addresses, past the caches. Only whole cache lines can be streamed."""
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
