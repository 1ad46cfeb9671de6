"""Picking the bytes of 16 pixels out of a row, with the processor's byte shuffles.

Lanes are served in groups, and each group reads one window of the row. With AVX-512 VBMI, all 16
lanes share 128 bytes. Elsewhere, each quad has 32 bytes. So a lane can reach 8 bytes further than
the lane before it on every processor.
"""

# mypy: allow-untyped-defs, allow-untyped-calls
# These functions take Numba's and LLVM's types, which have no annotations.

from __future__ import annotations

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from yolo_data.devices.simd.memory import QUAD, at_lane
from yolo_data.devices.simd.vectors import (
    BYTE,
    INTS,
    LANES,
    VECTOR_BYTES,
    WORD,
    concatenated,
    picked,
    vector_of,
)

ZERO_BYTE = 0x80  # The index that every shuffle answers with 0.
_WIDE_SHUFFLE = "+avx512vbmi"
_X86_SHUFFLES = {  # By the feature that they need, with their widths in bytes. Widest first.
    "+avx512bw": ("llvm.x86.avx512.pshuf.b.512", 64),
    "+avx2": ("llvm.x86.avx2.pshuf.b", 32),
    "+ssse3": ("llvm.x86.ssse3.pshuf.b.128", 16),
}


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
            at_lane(builder, *args, lane, vector_of(WORD, size)) for lane in range(0, LANES, size)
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
