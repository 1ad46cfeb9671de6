"""The vector type, and arithmetic on it."""

# mypy: allow-untyped-defs, allow-untyped-calls
# These functions take Numba's and LLVM's types, which have no annotations.

from __future__ import annotations

import functools
import operator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core.typing import Signature
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from yolo_data.devices import jit

LANES = 16
VECTOR_BYTES = 4 * LANES  # Of floats or ints. It is also the length of a line of the caches.
# For annotations. Vectors exist only in compiled code.
Floats = Any
Ints = Any
BYTE, HALF_WORD, WORD, DOUBLE_WORD = map(ir.IntType, (8, 16, 32, 64))
_SIGN_BIT = -(2**31)
_FUSED = ("contract",)  # Allows a fused multiply-add, and no other change to the arithmetic.


class Vector(types.Type):
    def __init__(self, dtype):
        self.dtype = dtype
        super().__init__(f"Vector({dtype})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager, lanes):
        element = manager.lookup(lanes.dtype).get_value_type()
        super().__init__(manager, lanes, vector_of(element))


FLOATS, INTS, BYTES, _MASK = map(Vector, (types.float32, types.int32, types.uint8, types.boolean))


def operation(signature):
    """Make an intrinsic of a function that takes LLVM's builder, and an LLVM value per argument.

    Compiled code calls it without the builder. `types.Any` leaves an argument's type as it is.
    """

    def define(emit):
        @functools.wraps(emit)  # Numba reads the names of the arguments.
        def typed(typing, *given):
            pairs = zip(signature.args, given)
            arguments = [actual if stated is types.Any else stated for stated, actual in pairs]
            return Signature(signature.return_type, arguments, None), generate

        def generate(context, builder, _, values):
            return emit(builder, *values)

        return intrinsic(typed)

    return define


def vector_of(element, count=LANES):
    return ir.VectorType(element, count)


def picked(builder, vector, lanes):
    """Return a vector of some lanes of another, in any order."""
    return _joined(builder, vector, vector, lanes)


def concatenated(builder, parts):
    """Join one, two or four vectors of one length."""
    while len(parts) > 1:
        lanes = range(2 * parts[0].type.count)
        parts = [_joined(builder, *pair, lanes) for pair in zip(parts[::2], parts[1::2])]
    return parts[0]


def _joined(builder, first, second, lanes):
    numbers = list(lanes)
    order = ir.Constant(vector_of(WORD, len(numbers)), numbers)
    return builder.shuffle_vector(first, second, order)


def _spread(context, builder, value, value_type, lanes):
    """Return a vector as it is. Cast a number, and repeat it if `lanes` is a type of vector."""
    if isinstance(value_type, Vector):
        return value
    if not isinstance(lanes, Vector):
        return context.cast(builder, value, value_type, lanes)
    number = context.cast(builder, value, value_type, lanes.dtype)
    empty = ir.Constant(vector_of(number.type), ir.Undefined)
    return picked(builder, builder.insert_element(empty, number, WORD(0)), [0] * LANES)


def _define(function, on_floats=None, on_ints=None, result=None):
    """Teach Numba a function of two operands, of which the first is a vector."""
    emitters = {FLOATS: on_floats, INTS: on_ints, _MASK: on_ints}

    @type_callable(function)
    def _typer(context):
        def typer(a, b):
            if emitters.get(a) and (a == b or isinstance(b, types.Number)):
                return result or a
            return None

        return typer

    @lower_builtin(function, Vector, Vector)
    @lower_builtin(function, Vector, types.Number)
    def _lower(context, builder, signature, args):
        lanes, other = signature.args
        return emitters[lanes](builder, args[0], _spread(context, builder, args[1], other, lanes))


def _instruction(name, **options):
    return lambda builder, a, b: getattr(builder, name)(a, b, **options)


def _float_test(symbol):
    return lambda builder, a, b: builder.fcmp_ordered(symbol, a, b)


_define(operator.add, _instruction("fadd", flags=_FUSED), _instruction("add"))
_define(operator.sub, _instruction("fsub", flags=_FUSED), _instruction("sub"))
_define(operator.mul, _instruction("fmul", flags=_FUSED), _instruction("mul"))
_define(operator.truediv, _instruction("fdiv"))
_define(operator.and_, on_ints=_instruction("and_"))
_define(operator.or_, on_ints=_instruction("or_"))
_define(operator.lshift, on_ints=_instruction("shl"))
_define(operator.rshift, on_ints=_instruction("lshr"))
_define(operator.lt, _float_test("<"), result=_MASK)


def _first_if(symbol, typing, a, b):
    """Define an intrinsic that gives `a` where `a <symbol> b` holds, and `b` elsewhere."""
    kind = a if isinstance(a, Vector) else typing.unify_types(*map(types.unliteral, (a, b)))

    def emit(context, builder, signature, args):
        first, second = (_spread(context, builder, *pair, kind) for pair in zip(args, (a, b)))
        is_float = isinstance(getattr(kind, "dtype", kind), types.Float)
        compare = builder.fcmp_ordered if is_float else builder.icmp_signed
        return builder.select(compare(symbol, first, second), first, second)

    return kind(a, b), emit


@intrinsic
def minimum(typing, a, b):
    """`min` for vectors or signed numbers. Numba would compile its `min` for each pair of types.

    A NaN in the first operand gives the second, so that clamping always ends in range.
    """
    return _first_if("<", typing, a, b)


@intrinsic
def maximum(typing, a, b):
    return _first_if(">", typing, a, b)


@jit.inlined
def clamped(values, highest):
    return minimum(maximum(values, 0), highest)


@intrinsic
def full(typing, number):
    def emit(context, builder, signature, args):
        return _spread(context, builder, args[0], number, FLOATS)

    return FLOATS(number), emit


@operation(FLOATS())
def lane_numbers(builder):
    return ir.Constant(vector_of(ir.FloatType()), list(map(float, range(LANES))))


@intrinsic
def in_span(typing, block, span):
    """Mask the lanes of a row's vector number `block` whose columns lie from start to stop."""

    def emit(context, builder, signature, args):
        start, stop = (builder.extract_value(args[1], end) for end in (0, 1))
        first = builder.sub(builder.mul(args[0], DOUBLE_WORD(LANES)), start)
        first, length = (
            _spread(context, builder, number, types.int64, INTS)
            for number in (first, builder.sub(stop, start))
        )
        from_start = builder.add(first, ir.Constant(first.type, list(range(LANES))))
        return builder.icmp_unsigned("<", from_start, length)

    return _MASK(types.int64, types.UniTuple(types.int64, 2)), emit


@operation(_MASK(types.uint16))
def lanes_with_bit(builder, bits):
    """Mask the lanes whose bits are set in a uint16. The lowest bit is the first lane's."""
    return builder.bitcast(bits, vector_of(ir.IntType(1)))


@operation(types.float64(types.float64))
def ceiling(builder, number):
    """Round a float64 up, to another. It may be infinite."""
    return builder.call(builder.module.declare_intrinsic("llvm.ceil", [number.type]), [number])


@intrinsic
def where(typing, mask, if_true, if_false):
    def emit(context, builder, signature, args):
        choices = (_spread(context, builder, args[i], signature.args[i], FLOATS) for i in (1, 2))
        return builder.select(args[0], *choices)

    return FLOATS(_MASK, if_true, if_false), emit


@operation(FLOATS(FLOATS))
def magnitude(builder, values):
    return _from_bits(builder, builder.and_(_bits(builder, values), _all(~_SIGN_BIT)))


@operation(FLOATS(FLOATS, FLOATS))
def negated_by(builder, values, signs):
    """Negate each value whose lane of `signs` is negative."""
    flips = builder.and_(_bits(builder, signs), _all(_SIGN_BIT))
    return _from_bits(builder, builder.xor(_bits(builder, values), flips))


def _bits(builder, floats):
    return builder.bitcast(floats, vector_of(WORD))


def _from_bits(builder, words):
    return builder.bitcast(words, vector_of(ir.FloatType()))


def _all(number):
    return ir.Constant(vector_of(WORD), [number] * LANES)


@operation(FLOATS(INTS))
def to_floats(builder, ints):
    return builder.sitofp(ints, vector_of(ir.FloatType()))


@operation(INTS(FLOATS))
def to_ints(builder, floats):
    """Round towards zero."""
    return builder.fptosi(floats, vector_of(WORD))


@operation(BYTES(FLOATS))
def to_bytes(builder, floats):
    """Round towards zero, and clip to the range from 0 to 255."""
    ints = builder.fptosi(floats, vector_of(WORD))
    for symbol, limit in ((">", _all(0)), ("<", _all(255))):
        ints = builder.select(builder.icmp_signed(symbol, ints, limit), ints, limit)
    return builder.trunc(ints, vector_of(BYTE))


@operation(INTS(INTS, INTS))
def dot_of_halves(builder, a, b):
    """Take each lane as two signed 16-bit numbers, multiply them in pairs, and add the products.

    On x86, LLVM makes one instruction of this.
    """
    halves = (builder.bitcast(lanes, vector_of(HALF_WORD, 2 * LANES)) for lanes in (a, b))
    products = builder.mul(*(builder.sext(h, vector_of(WORD, 2 * LANES)) for h in halves))
    return builder.add(*(picked(builder, products, range(i, 2 * LANES, 2)) for i in (0, 1)))
