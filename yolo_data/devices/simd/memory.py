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
    operation,
    picked,
    vector_of,
)

Pointer = Any  # For annotations. Pointers exist only in compiled code.
QUAD = 4  # Lanes. A quad of floats or ints has 16 bytes.
LINE_BYTES = 64  # A line of the processor's caches.
ZERO_BYTE = 0x80  # The index that every shuffle answers with 0.
_WIDE_SHUFFLE = "+avx512vbmi"
_X86_SHUFFLES = {  # By the feature that they need, with their widths in bytes. Widest first.
    "+avx512bw": ("llvm.x86.avx512.pshuf.b.512", 64),
    "+avx2": ("llvm.x86.avx2.pshuf.b", 32),
    "+ssse3": ("llvm.x86.ssse3.pshuf.b.128", 16),
}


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


def _at_lane(builder, address, offsets, lane, pointee):
    """Return a pointer to `address` plus one of the int32 that the pointer `offsets` leads to."""
    start, words = _at(builder, address), builder.bitcast(offsets, WORD.as_pointer())
    offset = builder.zext(builder.load(builder.gep(words, [WORD(lane)])), DOUBLE_WORD)
    return builder.bitcast(builder.gep(start, [offset]), pointee.as_pointer())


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


@operation(types.int64(types.Any))
def address_of(builder, pointer):
    return builder.ptrtoint(pointer, DOUBLE_WORD)


@intrinsic
def after(typing, pointer, count):
    """Return a pointer that is `count` items further on."""

    def emit(context, builder, signature, args):
        return builder.gep(args[0], [args[1]])

    return pointer(pointer, types.int64), emit


@operation(types.void(types.int64, types.Any))
def store(builder, address, vector):
    """Write a vector at any address, aligned or not."""
    builder.store(vector, _at(builder, address, vector.type), align=1)


@operation(types.void(types.int64, types.uint8, types.int64))
def fill_bytes(builder, address, level, count):
    cgutils.memset(builder, _at(builder, address), count, level)


@operation(types.void(types.int64, types.int64, types.int64))
def copy_bytes(builder, target, source, count):
    cgutils.raw_memcpy(builder, _at(builder, target), _at(builder, source), count, 1)


@operation(types.UniTuple(INTS, 2)(types.int64, types.Any))
def gather(builder, address, offsets):
    """Read 8 bytes at `address` plus each lane of `offsets[0]`. Return the low and the high 4.

    It uses plain loads, since gather instructions are slower on AMD and on patched Intel chips.
    """
    # In this order, no word has to cross from one half of an AVX register to the other.
    order = [first + lane for first in range(0, LANES, 8) for lane in (0, 1, 4, 5, 2, 3, 6, 7)]
    vector = ir.Constant(vector_of(DOUBLE_WORD), ir.Undefined)
    for lane, position in enumerate(order):
        source = _at_lane(builder, address, offsets, lane, DOUBLE_WORD)
        vector = builder.insert_element(vector, builder.load(source, align=1), WORD(position))
    words = builder.bitcast(vector, vector_of(WORD, 2 * LANES))
    halves = [picked(builder, words, [2 * at + half for at in order]) for half in (0, 1)]
    return cgutils.pack_array(builder, halves)


@operation(FLOATS(types.int64, types.Any))
def load_quads(builder, address, offsets):
    """Read four quads of floats, each at `address` plus one of the first four int32 `offsets`."""
    quad = vector_of(ir.FloatType(), QUAD)
    sources = (_at_lane(builder, address, offsets, number, quad) for number in range(LANES // QUAD))
    return concatenated(builder, [builder.load(source, align=1) for source in sources])


@operation(types.void(types.int64, types.Any, FLOATS))
def store_quads(builder, address, offsets, vector):
    """Write each quad at `address` plus its offset. Where quads overlap, the later one stays."""
    for number in range(LANES // QUAD):
        quad = picked(builder, vector, range(number * QUAD, (number + 1) * QUAD))
        builder.store(quad, _at_lane(builder, address, offsets, number, quad.type), align=1)


@operation(FLOATS(types.CPointer(types.float32)))
def spread_to_quads(builder, floats):
    """Fill each quad with one of the first four float32 that a pointer leads to."""
    four = builder.bitcast(floats, vector_of(ir.FloatType(), LANES // QUAD).as_pointer())
    return picked(builder, builder.load(four, align=1), [i // QUAD for i in range(LANES)])


@intrinsic
def load_pixels(typing, address, channels):
    """Read a vector's worth of interleaved pixels. Return Bytes for each item of `channels`."""
    count = len(channels)

    def emit(context, builder, signature, args):
        mixed = builder.load(_at(builder, args[0], vector_of(BYTE, count * LANES)), align=1)
        planes = [picked(builder, mixed, range(i, count * LANES, count)) for i in range(count)]
        return context.make_tuple(builder, signature.return_type, planes)

    return types.UniTuple(BYTES, count)(types.int64, channels), emit


@operation(types.void(types.int64))
def prefetch(builder, address):
    """Ask for the cache line at `address`, which need not be valid."""
    _prefetch(builder, _at(builder, address))


@operation(types.void(types.int64, types.Any))
def prefetch_window(builder, address, offsets):
    """Prefetch the 128 bytes from `address` plus the first lane of `offsets[0]` on."""
    first = _at_lane(builder, address, offsets, 0, BYTE)
    for distance in (0, VECTOR_BYTES, 2 * VECTOR_BYTES - 1):
        _prefetch(builder, builder.gep(first, [WORD(distance)]))


@operation(types.void(types.int64, types.Any))
def prefetch_lanes(builder, address, offsets):
    """Prefetch at `address` plus the first and the middle lane of `offsets[0]`."""
    for lane in (0, LANES // 2):
        _prefetch(builder, _at_lane(builder, address, offsets, lane, BYTE))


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


@operation(types.void())
def finish_streaming(builder):
    """Make sure that other threads see all that has been streamed."""
    builder.fence("seq_cst")


@operation(types.void(types.int64, types.int64))
def _stream_line(builder, target, source):
    line = vector_of(WORD, LINE_BYTES // 4)
    target, source = _at(builder, target, line), _at(builder, source, line)
    store = builder.store(builder.load(source, align=1), target, align=LINE_BYTES)
    store.set_metadata("nontemporal", builder.module.add_metadata([WORD(1)]))


# Windows let the processor's byte shuffles pick the bytes of 16 pixels out of a row. Lanes are
# served in groups, and each group reads one window of the row. With AVX-512 VBMI, all 16 lanes
# share 128 bytes. Elsewhere, each quad has 32 bytes. So a lane can reach 8 bytes further than the
# lane before it on every processor.


def _features(context):
    return context.codegen().magic_tuple()[2].split(",")


def _group_size(context):
    return LANES if _WIDE_SHUFFLE in _features(context) else QUAD


@intrinsic
def window_starts(typing, offsets):
    """Give each lane the least of its group's `offsets`, which must rise or fall steadily."""

    def emit(context, builder, signature, args):
        size = _group_size(context)
        first, last = (
            picked(builder, args[0], [lane // size * size + end for lane in range(LANES)])
            for end in (0, size - 1)
        )
        return builder.select(builder.icmp_signed("<", first, last), first, last)

    return INTS(INTS), emit


@intrinsic
def load_windows(typing, address, starts):
    """Read the windows at `address` plus `starts[0]`. Return their first and second halves."""

    def emit(context, builder, signature, args):
        size = _group_size(context)
        sources = [
            _at_lane(builder, *args, lane, vector_of(WORD, size)) for lane in range(0, LANES, size)
        ]
        halves = [
            [builder.load(builder.gep(source, [WORD(half)]), align=1) for source in sources]
            for half in (0, 1)
        ]
        vectors = [concatenated(builder, parts) for parts in halves]
        return context.make_tuple(builder, signature.return_type, vectors)

    return types.UniTuple(INTS, 2)(types.int64, starts), emit


@intrinsic
def look_up_pairs(typing, windows, indices):
    """Fill the two 16-bit halves of each lane with bytes of its window.

    The low byte of each half of `indices` says which. Its high byte must be ZERO_BYTE.
    """

    def emit(context, builder, signature, args):
        operands = (*cgutils.unpack_tuple(builder, args[0]), args[1])
        as_bytes = [builder.bitcast(lanes, vector_of(BYTE, VECTOR_BYTES)) for lanes in operands]
        triple = context.codegen().magic_tuple()[0]
        return builder.bitcast(
            _looked_up(builder, *as_bytes, triple, _features(context)), args[1].type
        )

    return INTS(types.UniTuple(INTS, 2), INTS), emit


def _looked_up(builder, first, second, indices, triple, features):
    """Name the processor's byte shuffle, which LLVM does not reliably find in the plain form."""
    zeros = ir.Constant(indices.type, None)
    if triple.startswith(("aarch64", "arm64")):
        return _in_parts(builder, "llvm.aarch64.neon.tbl2.v16i8", 16, first, second, indices)
    if _WIDE_SHUFFLE in features:
        found = _in_parts(builder, "llvm.x86.avx512.vpermi2var.qi.512", 64, first, indices, second)
        is_low_byte = ir.Constant(vector_of(ir.IntType(1), VECTOR_BYTES), [1, 0] * 2 * LANES)
        return builder.select(is_low_byte, found, zeros)
    shuffles = [shuffle for feature, shuffle in _X86_SHUFFLES.items() if feature in features]
    if shuffles:
        found = [_in_parts(builder, *shuffles[0], half, indices) for half in (first, second)]
    else:
        found = [_lane_by_lane(builder, half, indices) for half in (first, second)]
    sixteens = builder.and_(indices, ir.Constant(indices.type, [16] * VECTOR_BYTES))
    return builder.select(builder.icmp_unsigned("==", sixteens, zeros), *found)


def _in_parts(builder, name, width, *operands):
    """Call an instruction that takes `width` bytes of each operand at a time."""
    part_type = vector_of(BYTE, width)
    declared = ir.FunctionType(part_type, [part_type] * len(operands))
    instruction = cgutils.get_or_insert_function(builder.module, declared, name)
    parts = []
    for start in range(0, VECTOR_BYTES, width):
        lanes = range(start, start + width)
        parts.append(builder.call(instruction, [picked(builder, each, lanes) for each in operands]))
    return concatenated(builder, parts)


def _lane_by_lane(builder, tables, indices):
    """Do what those x86 shuffles do, for the low byte of each pair."""
    found = ir.Constant(tables.type, None)
    for lane in range(0, VECTOR_BYTES, 2):
        index = builder.and_(builder.extract_element(indices, WORD(lane)), BYTE(15))
        byte = builder.extract_element(tables, builder.add(index, BYTE(lane // 16 * 16)))
        found = builder.insert_element(found, byte, WORD(lane))
    return found
