"""Loading, storing and rearranging vectors."""

# mypy: allow-untyped-defs, allow-untyped-calls
# These functions take Numba's and LLVM's types, which have no annotations.

from __future__ import annotations

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from yolo_data.devices.simd.vectors import (
    BYTE,
    BYTES,
    DOUBLE_WORD,
    FLOATS,
    HALF_WORD,
    INTS,
    LANES,
    WORD,
    Vector,
    joined,
    picked,
    vector_of,
)


def _pointer(context, builder, array_type, array, index, pointee):
    data = context.make_array(array_type)(context, builder, array).data
    return builder.bitcast(builder.gep(data, [index]), pointee.as_pointer())


@intrinsic
def load(typing, array, index):
    """Read a vector from a flat array."""
    lanes = Vector(array.dtype)

    def emit(context, builder, signature, args):
        pointer = _pointer(context, builder, array, *args, context.get_value_type(lanes))
        return builder.load(pointer, align=1)

    return lanes(array, types.intp), emit


@intrinsic
def store(typing, array, index, vector):
    def emit(context, builder, signature, args):
        builder.store(args[2], _pointer(context, builder, array, *args[:2], args[2].type), align=1)

    return types.void(array, types.intp, Vector(array.dtype)), emit


def _store_within(context, builder, array_type, args, size):
    """Write no more than `room` lanes of `size` bytes each into a flat uint8 array."""
    array, index, vector, room = args
    start = builder.mul(index, index.type(size))
    target = _pointer(context, builder, array_type, array, start, vector.type)
    fits = builder.icmp_signed(">=", room, room.type(LANES))
    with builder.if_else(fits, likely=True) as (whole, part):
        with whole:
            builder.store(vector, target, align=1)
        with part:
            spilt = cgutils.alloca_once_value(builder, vector)
            cgutils.raw_memcpy(builder, target, spilt, room, size)


@intrinsic
def store_bytes(typing, array, index, vector, room):
    """Write to a flat uint8 array, but no more than `room` lanes."""

    def emit(context, builder, signature, args):
        _store_within(context, builder, array, args, 1)

    return types.void(array, types.intp, BYTES, types.intp), emit


@intrinsic
def store_floats(typing, array, index, vector, room):
    """Do the same with the bytes of floats. `index` counts floats too."""

    def emit(context, builder, signature, args):
        _store_within(context, builder, array, args, 4)

    return types.void(array, types.intp, FLOATS, types.intp), emit


@intrinsic
def gather(typing, address, offsets, index):
    """Read 8 bytes at `address + offsets[index + lane]`. Return the low and the high 4 of each.

    It uses plain loads, since gather instructions are slower on AMD and on patched Intel chips.
    """
    # In this order, no word has to cross from one half of an AVX register to the other.
    places = [first + lane for first in range(0, LANES, 8) for lane in (0, 1, 4, 5, 2, 3, 6, 7)]

    def emit(context, builder, signature, args):
        first = _pointer(context, builder, offsets, *args[1:], WORD)
        base = builder.inttoptr(args[0], BYTE.as_pointer())
        vector = ir.Constant(vector_of(DOUBLE_WORD), ir.Undefined)
        for lane, place in enumerate(places):
            offset = builder.zext(builder.load(builder.gep(first, [WORD(lane)])), DOUBLE_WORD)
            source = builder.bitcast(builder.gep(base, [offset]), DOUBLE_WORD.as_pointer())
            vector = builder.insert_element(vector, builder.load(source, align=1), WORD(place))
        words = builder.bitcast(vector, vector_of(WORD, 2 * LANES))
        halves = [picked(builder, words, [2 * at + half for at in places]) for half in (0, 1)]
        return context.make_tuple(builder, signature.return_type, halves)

    return types.UniTuple(INTS, 2)(types.int64, offsets, types.intp), emit


@intrinsic
def load_pixels(typing, address, channels):
    """Read a vector's worth of interleaved pixels. Return Bytes for each item of `channels`."""
    count = len(channels)

    def emit(context, builder, signature, args):
        pointer = builder.inttoptr(args[0], vector_of(BYTE, count * LANES).as_pointer())
        mixed = builder.load(pointer, align=1)
        planes = [picked(builder, mixed, range(i, count * LANES, count)) for i in range(count)]
        return context.make_tuple(builder, signature.return_type, planes)

    return types.UniTuple(BYTES, count)(types.int64, channels), emit


@intrinsic
def look_up_pairs(typing, low_table, low_places, high_table, high_places):
    """Fill the two 16-bit halves of each lane with bytes from a table, at places below 16.

    The lower eight lanes have one table, and the upper eight another.
    """

    def emit(context, builder, signature, args):
        triple, _, features = context.codegen().magic_tuple()
        low, high = (
            builder.zext(_looked_up(builder, *pair, triple, features), vector_of(HALF_WORD))
            for pair in (args[:2], args[2:])
        )
        return builder.bitcast(joined(builder, low, high, range(2 * LANES)), vector_of(WORD))

    return INTS(BYTES, BYTES, BYTES, BYTES), emit


def _looked_up(builder, table, places, triple, features):
    """Name the processor's byte shuffle, which LLVM does not reliably find in the plain form."""
    is_arm = triple.startswith(("aarch64", "arm64"))
    if is_arm or "+ssse3" in features:
        name = "llvm.aarch64.neon.tbl1.v16i8" if is_arm else "llvm.x86.ssse3.pshuf.b.128"
        declared = ir.FunctionType(table.type, [table.type, table.type])
        shuffle = cgutils.get_or_insert_function(builder.module, declared, name)
        return builder.call(shuffle, [table, places])
    found = ir.Constant(table.type, ir.Undefined)
    for lane in map(WORD, range(LANES)):
        byte = builder.extract_element(table, builder.extract_element(places, lane))
        found = builder.insert_element(found, byte, lane)
    return found


@intrinsic
def prefetch(typing, address):
    """Ask for the cache line at `address`, which need not be valid."""

    def emit(context, builder, signature, args):
        pointer = builder.inttoptr(args[0], BYTE.as_pointer())
        declared = ir.FunctionType(ir.VoidType(), [pointer.type, WORD, WORD, WORD])
        function = builder.module.declare_intrinsic("llvm.prefetch", [pointer.type], declared)
        builder.call(function, [pointer, WORD(0), WORD(2), WORD(1)])  # Data, to read, into L2.

    return types.void(types.int64), emit
