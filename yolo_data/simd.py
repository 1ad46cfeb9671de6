"""Vectors of 16 lanes for Numba, which LLVM maps onto AVX-512, AVX2 or NEON.

Left to itself, LLVM vectorises only parts of a pixel loop, and which parts depends on its version.
A `Lanes` value takes the usual operators, with another of its kind or with a number, and lives in
registers. Everything here works only inside compiled code, and checks no bounds.
"""

# mypy: allow-untyped-defs, allow-untyped-calls
# These functions take Numba's and LLVM's types, which have no annotations.

from __future__ import annotations

import operator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from yolo_data import jit

LANES = 16
# For annotations. Vectors exist only in compiled code.
Floats = Any
Ints = Any
Mask = Any
_BYTE, _WORD, _DOUBLE_WORD = ir.IntType(8), ir.IntType(32), ir.IntType(64)
_FUSED = ("contract",)  # Allows a fused multiply-add, and no other change to the arithmetic.


class Lanes(types.Type):
    def __init__(self, dtype):
        self.dtype = dtype
        super().__init__(f"Lanes({dtype})")


@register_model(Lanes)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager, lanes):
        element = manager.lookup(lanes.dtype).get_value_type()
        super().__init__(manager, lanes, _vector_of(element))


_FLOATS, _INTS, _MASK = Lanes(types.float32), Lanes(types.int32), Lanes(types.boolean)


def _vector_of(element, count=LANES):
    return ir.VectorType(element, count)


def _picked(builder, vector, lanes):
    return builder.shuffle_vector(vector, vector, ir.Constant(_vector_of(_WORD), list(lanes)))


def _spread(context, builder, value, value_type, lanes):
    """Return a vector as it is, and repeat a number in every lane."""
    if isinstance(value_type, Lanes):
        return value
    number = context.cast(builder, value, value_type, lanes.dtype)
    empty = ir.Constant(_vector_of(number.type), ir.Undefined)
    return _picked(builder, builder.insert_element(empty, number, _WORD(0)), [0] * LANES)


def _define(function, on_floats=None, on_ints=None, result=None):
    """Teach Numba a function of two operands, of which the first is a vector."""
    emitters = {_FLOATS: on_floats, _INTS: on_ints, _MASK: on_ints}

    @type_callable(function)
    def _typer(context):
        def typer(a, b):
            if emitters.get(a) and (a == b or isinstance(b, types.Number)):
                return result or a
            return None

        return typer

    @lower_builtin(function, Lanes, Lanes)
    @lower_builtin(function, Lanes, types.Number)
    def _lower(context, builder, signature, args):
        lanes, other = signature.args
        return emitters[lanes](builder, args[0], _spread(context, builder, args[1], other, lanes))


def _instruction(name, **options):
    return lambda builder, a, b: getattr(builder, name)(a, b, **options)


def _float_test(symbol):
    return lambda builder, a, b: builder.fcmp_ordered(symbol, a, b)


def _first_if(symbol):
    # A NaN in the first operand gives the second, so that clamping always ends in range.
    return lambda builder, a, b: builder.select(builder.fcmp_ordered(symbol, a, b), a, b)


_define(operator.add, _instruction("fadd", flags=_FUSED), _instruction("add"))
_define(operator.sub, _instruction("fsub", flags=_FUSED), _instruction("sub"))
_define(operator.mul, _instruction("fmul", flags=_FUSED), _instruction("mul"))
_define(operator.truediv, _instruction("fdiv"))
_define(operator.and_, on_ints=_instruction("and_"))
_define(operator.rshift, on_ints=_instruction("lshr"))
_define(operator.lt, _float_test("<"), result=_MASK)
_define(operator.eq, _float_test("=="), result=_MASK)
_define(min, _first_if("<"))
_define(max, _first_if(">"))


@jit.inlined
def clamped(values, highest):
    return min(max(values, 0), highest)


@intrinsic
def full(typing, number):
    def emit(context, builder, signature, args):
        return _spread(context, builder, args[0], number, _FLOATS)

    return _FLOATS(number), emit


@intrinsic
def lane_numbers(typing):
    def emit(context, builder, signature, args):
        return ir.Constant(_vector_of(ir.FloatType()), list(map(float, range(LANES))))

    return _FLOATS(), emit


@intrinsic
def where(typing, mask, if_true, if_false):
    def emit(context, builder, signature, args):
        choices = (_spread(context, builder, args[i], signature.args[i], _FLOATS) for i in (1, 2))
        return builder.select(args[0], *choices)

    return _FLOATS(_MASK, if_true, if_false), emit


@intrinsic
def to_floats(typing, ints):
    def emit(context, builder, signature, args):
        return builder.sitofp(args[0], _vector_of(ir.FloatType()))

    return _FLOATS(_INTS), emit


@intrinsic
def to_ints(typing, floats):
    """Round towards zero."""

    def emit(context, builder, signature, args):
        return builder.fptosi(args[0], _vector_of(_WORD))

    return _INTS(_FLOATS), emit


def _pointer(context, builder, array_type, array, index, pointee):
    data = context.make_array(array_type)(context, builder, array).data
    return builder.bitcast(builder.gep(data, [index]), pointee.as_pointer())


@intrinsic
def load(typing, array, index):
    """Read a vector from a flat float32 or int32 array."""
    lanes = Lanes(array.dtype)

    def emit(context, builder, signature, args):
        pointer = _pointer(context, builder, array, *args, context.get_value_type(lanes))
        return builder.load(pointer, align=4)

    return lanes(array, types.intp), emit


@intrinsic
def store(typing, array, index, vector):
    def emit(context, builder, signature, args):
        builder.store(args[2], _pointer(context, builder, array, *args[:2], args[2].type), align=4)

    return types.void(array, types.intp, Lanes(array.dtype)), emit


@intrinsic
def store_bytes(typing, array, index, ints, room):
    """Write the low byte of each lane to a flat uint8 array, but no more than `room` of them."""

    def emit(context, builder, signature, args):
        narrow, room = builder.trunc(args[2], _vector_of(_BYTE)), args[3]
        target = _pointer(context, builder, array, *args[:2], narrow.type)
        fits = builder.icmp_signed(">=", room, room.type(LANES))
        with builder.if_else(fits, likely=True) as (whole, part):
            with whole:
                builder.store(narrow, target, align=1)
            with part:
                cgutils.raw_memcpy(
                    builder, target, cgutils.alloca_once_value(builder, narrow), room, 1
                )

    return types.void(array, types.intp, _INTS, types.intp), emit


@intrinsic
def gather(typing, address, offsets, index):
    """Read 8 bytes at `address + offsets[index + lane]`. Return the low and the high 4 of each.

    It uses plain loads, since gather instructions are slower on AMD and on patched Intel chips.
    """

    def emit(context, builder, signature, args):
        first = _pointer(context, builder, offsets, *args[1:], _WORD)
        base = builder.inttoptr(args[0], _BYTE.as_pointer())
        vector = ir.Constant(_vector_of(_DOUBLE_WORD), ir.Undefined)
        for lane in map(_WORD, range(LANES)):
            offset = builder.zext(builder.load(builder.gep(first, [lane])), _DOUBLE_WORD)
            source = builder.bitcast(builder.gep(base, [offset]), _DOUBLE_WORD.as_pointer())
            vector = builder.insert_element(vector, builder.load(source, align=1), lane)
        words = builder.bitcast(vector, _vector_of(_WORD, 2 * LANES))
        halves = [_picked(builder, words, range(half, 2 * LANES, 2)) for half in (0, 1)]
        return context.make_tuple(builder, signature.return_type, halves)

    return types.UniTuple(_INTS, 2)(types.int64, offsets, types.intp), emit


@intrinsic
def prefetch(typing, address):
    """Ask for the cache line at `address`, which need not be valid."""

    def emit(context, builder, signature, args):
        pointer = builder.inttoptr(args[0], _BYTE.as_pointer())
        declared = ir.FunctionType(ir.VoidType(), [pointer.type, _WORD, _WORD, _WORD])
        function = builder.module.declare_intrinsic("llvm.prefetch", [pointer.type], declared)
        builder.call(function, [pointer, _WORD(0), _WORD(2), _WORD(1)])  # Data, to read, into L2.

    return types.void(types.int64), emit
