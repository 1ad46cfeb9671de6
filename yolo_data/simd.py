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
Bytes = Any
_BYTE, _HALF_WORD, _WORD, _DOUBLE_WORD = map(ir.IntType, (8, 16, 32, 64))
_SIGN_BIT = -(2**31)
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


_FLOATS, _INTS, _BYTES, _MASK = map(Lanes, (types.float32, types.int32, types.uint8, types.boolean))


def _vector_of(element, count=LANES):
    return ir.VectorType(element, count)


def _picked(builder, vector, lanes):
    return _joined(builder, vector, vector, lanes)


def _joined(builder, first, second, lanes):
    numbers = list(lanes)
    order = ir.Constant(_vector_of(_WORD, len(numbers)), numbers)
    return builder.shuffle_vector(first, second, order)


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
_define(operator.or_, on_ints=_instruction("or_"))
_define(operator.lshift, on_ints=_instruction("shl"))
_define(operator.rshift, on_ints=_instruction("lshr"))
_define(operator.lt, _float_test("<"), result=_MASK)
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
def magnitude(typing, values):
    def emit(context, builder, signature, args):
        return _from_bits(builder, builder.and_(_bits(builder, args[0]), _all(~_SIGN_BIT)))

    return _FLOATS(_FLOATS), emit


@intrinsic
def negated_by(typing, values, signs):
    """Negate each value whose lane of `signs` is negative."""

    def emit(context, builder, signature, args):
        flips = builder.and_(_bits(builder, args[1]), _all(_SIGN_BIT))
        return _from_bits(builder, builder.xor(_bits(builder, args[0]), flips))

    return _FLOATS(_FLOATS, _FLOATS), emit


def _bits(builder, floats):
    return builder.bitcast(floats, _vector_of(_WORD))


def _from_bits(builder, words):
    return builder.bitcast(words, _vector_of(ir.FloatType()))


def _all(number):
    return ir.Constant(_vector_of(_WORD), [number] * LANES)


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
    """Read a vector from a flat array."""
    lanes = Lanes(array.dtype)

    def emit(context, builder, signature, args):
        pointer = _pointer(context, builder, array, *args, context.get_value_type(lanes))
        return builder.load(pointer, align=1)

    return lanes(array, types.intp), emit


@intrinsic
def store(typing, array, index, vector):
    def emit(context, builder, signature, args):
        builder.store(args[2], _pointer(context, builder, array, *args[:2], args[2].type), align=1)

    return types.void(array, types.intp, Lanes(array.dtype)), emit


@intrinsic
def to_bytes(typing, floats):
    """Round towards zero, and clip to the range from 0 to 255."""

    def emit(context, builder, signature, args):
        ints = builder.fptosi(args[0], _vector_of(_WORD))
        for symbol, limit in ((">", _all(0)), ("<", _all(255))):
            ints = builder.select(builder.icmp_signed(symbol, ints, limit), ints, limit)
        return builder.trunc(ints, _vector_of(_BYTE))

    return _BYTES(_FLOATS), emit


@intrinsic
def store_bytes(typing, array, index, vector, room):
    """Write to a flat uint8 array, but no more than `room` lanes."""

    def emit(context, builder, signature, args):
        narrow, room = args[2:]
        target = _pointer(context, builder, array, *args[:2], narrow.type)
        fits = builder.icmp_signed(">=", room, room.type(LANES))
        with builder.if_else(fits, likely=True) as (whole, part):
            with whole:
                builder.store(narrow, target, align=1)
            with part:
                cgutils.raw_memcpy(
                    builder, target, cgutils.alloca_once_value(builder, narrow), room, 1
                )

    return types.void(array, types.intp, _BYTES, types.intp), emit


@intrinsic
def gather(typing, address, offsets, index):
    """Read 8 bytes at `address + offsets[index + lane]`. Return the low and the high 4 of each.

    It uses plain loads, since gather instructions are slower on AMD and on patched Intel chips.
    """
    # In this order, no word has to cross from one half of an AVX register to the other.
    places = [first + lane for first in range(0, LANES, 8) for lane in (0, 1, 4, 5, 2, 3, 6, 7)]

    def emit(context, builder, signature, args):
        first = _pointer(context, builder, offsets, *args[1:], _WORD)
        base = builder.inttoptr(args[0], _BYTE.as_pointer())
        vector = ir.Constant(_vector_of(_DOUBLE_WORD), ir.Undefined)
        for lane, place in enumerate(places):
            offset = builder.zext(builder.load(builder.gep(first, [_WORD(lane)])), _DOUBLE_WORD)
            source = builder.bitcast(builder.gep(base, [offset]), _DOUBLE_WORD.as_pointer())
            vector = builder.insert_element(vector, builder.load(source, align=1), _WORD(place))
        words = builder.bitcast(vector, _vector_of(_WORD, 2 * LANES))
        halves = [_picked(builder, words, [2 * at + half for at in places]) for half in (0, 1)]
        return context.make_tuple(builder, signature.return_type, halves)

    return types.UniTuple(_INTS, 2)(types.int64, offsets, types.intp), emit


@intrinsic
def load_pixels(typing, address, channels):
    """Read a vector's worth of interleaved pixels. Return Bytes for each item of `channels`."""
    count = len(channels)

    def emit(context, builder, signature, args):
        pointer = builder.inttoptr(args[0], _vector_of(_BYTE, count * LANES).as_pointer())
        mixed = builder.load(pointer, align=1)
        planes = [_picked(builder, mixed, range(i, count * LANES, count)) for i in range(count)]
        return context.make_tuple(builder, signature.return_type, planes)

    return types.UniTuple(_BYTES, count)(types.int64, channels), emit


@intrinsic
def look_up_pairs(typing, low_table, low_places, high_table, high_places):
    """Fill the two 16-bit halves of each lane with bytes from a table, at places below 16.

    The lower eight lanes have one table, and the upper eight another.
    """

    def emit(context, builder, signature, args):
        triple, _, features = context.codegen().magic_tuple()
        low, high = (
            builder.zext(_looked_up(builder, *pair, triple, features), _vector_of(_HALF_WORD))
            for pair in (args[:2], args[2:])
        )
        return builder.bitcast(_joined(builder, low, high, range(2 * LANES)), _vector_of(_WORD))

    return _INTS(_BYTES, _BYTES, _BYTES, _BYTES), emit


def _looked_up(builder, table, places, triple, features):
    """Name the processor's byte shuffle, which LLVM does not reliably find in the plain form."""
    is_arm = triple.startswith(("aarch64", "arm64"))
    if is_arm or "+ssse3" in features:
        name = "llvm.aarch64.neon.tbl1.v16i8" if is_arm else "llvm.x86.ssse3.pshuf.b.128"
        declared = ir.FunctionType(table.type, [table.type, table.type])
        shuffle = cgutils.get_or_insert_function(builder.module, declared, name)
        return builder.call(shuffle, [table, places])
    found = ir.Constant(table.type, ir.Undefined)
    for lane in map(_WORD, range(LANES)):
        byte = builder.extract_element(table, builder.extract_element(places, lane))
        found = builder.insert_element(found, byte, lane)
    return found


@intrinsic
def dot_of_halves(typing, a, b):
    """Take each lane as two signed 16-bit numbers, multiply them in pairs, and add the products.

    On x86, LLVM makes one instruction of this.
    """

    def emit(context, builder, signature, args):
        halves = (builder.bitcast(lanes, _vector_of(_HALF_WORD, 2 * LANES)) for lanes in args)
        products = builder.mul(*(builder.sext(h, _vector_of(_WORD, 2 * LANES)) for h in halves))
        return builder.add(*(_picked(builder, products, range(i, 2 * LANES, 2)) for i in (0, 1)))

    return _INTS(_INTS, _INTS), emit


@intrinsic
def prefetch(typing, address):
    """Ask for the cache line at `address`, which need not be valid."""

    def emit(context, builder, signature, args):
        pointer = builder.inttoptr(args[0], _BYTE.as_pointer())
        declared = ir.FunctionType(ir.VoidType(), [pointer.type, _WORD, _WORD, _WORD])
        function = builder.module.declare_intrinsic("llvm.prefetch", [pointer.type], declared)
        builder.call(function, [pointer, _WORD(0), _WORD(2), _WORD(1)])  # Data, to read, into L2.

    return types.void(types.int64), emit
