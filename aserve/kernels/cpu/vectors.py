"""Vectors of 16 floats, which LLVM maps to the CPU's widest registers, and BF16 in memory.

Its auto-vectorizer would leave a head of 64, or the end of a short row, to a scalar loop.
"""

import operator

from llvmlite import ir
from numba import types
from numba.core.cgutils import get_or_insert_function
from numba.extending import intrinsic, models, overload, register_model

LANES = 16
_FLAGS = ["contract"]  # a multiplication and an addition may become one instruction
_FLOATS, _WORDS, _HALVES = (
    ir.VectorType(each, LANES) for each in (ir.FloatType(), ir.IntType(32), ir.IntType(16))
)


class _Vector(types.Type):  # type: ignore[misc]
    pass


_VECTOR = _Vector("vector")
register_model(_Vector)(lambda manager, kind: models.PrimitiveModel(manager, kind, _FLOATS))


def _all(kind, value):
    return ir.Constant(kind, [value] * LANES if isinstance(kind, ir.VectorType) else value)


def _widen(builder, halves, words, floats):
    return builder.bitcast(builder.shl(builder.zext(halves, words), _all(words, 16)), floats)


def _narrow(builder, floats, words, halves):
    """Rounds to the nearest even, as torch does."""
    bits = builder.bitcast(floats, words)
    odd = builder.and_(builder.lshr(bits, _all(words, 16)), _all(words, 1))
    rounded = builder.lshr(
        builder.add(builder.add(bits, odd), _all(words, 0x7FFF)), _all(words, 16)
    )
    is_nan = builder.fcmp_unordered("uno", floats, floats)
    return builder.trunc(builder.select(is_nan, _all(words, 0x7FC0), rounded), halves)


def _at(builder, arguments, kind):
    return builder.bitcast(builder.gep(arguments[0], [arguments[1]]), kind.as_pointer())


@intrinsic
def load(_, pointer, index):
    """A vector from BF16 or float32."""

    def generate(context, builder, signature, arguments):
        if pointer.dtype == types.float32:
            return builder.load(_at(builder, arguments, _FLOATS), align=4, typ=_FLOATS)
        halves = builder.load(_at(builder, arguments, _HALVES), align=2, typ=_HALVES)
        return _widen(builder, halves, _WORDS, _FLOATS)

    return _VECTOR(pointer, types.intp), generate


@intrinsic
def load_pairs(_, pointer, index, first, second):
    """16 pairs of BF16, each added up with these two factors."""

    def generate(context, builder, signature, arguments):
        words = builder.load(_at(builder, arguments, _WORDS), align=2, typ=_WORDS)
        halves = builder.shl(words, _all(_WORDS, 16)), builder.and_(words, _all(_WORDS, -1 << 16))
        products = (
            builder.fmul(builder.bitcast(half, _FLOATS), factor, flags=_FLAGS)
            for half, factor in zip(halves, arguments[2:], strict=True)
        )
        return builder.fadd(*products, flags=_FLAGS)

    return _VECTOR(pointer, types.intp, _VECTOR, _VECTOR), generate


@intrinsic
def read(_, pointer, index):
    """One float from BF16."""

    def generate(context, builder, signature, arguments):
        half = builder.load(_at(builder, arguments, _HALVES.element), typ=_HALVES.element)
        return _widen(builder, half, _WORDS.element, _FLOATS.element)

    return types.float32(pointer, types.intp), generate


@intrinsic
def store(_, pointer, index, value):
    """A vector or one float, as BF16."""
    many = value == _VECTOR
    words, halves = (_WORDS, _HALVES) if many else (_WORDS.element, _HALVES.element)

    def generate(context, builder, signature, arguments):
        narrow = _narrow(builder, arguments[2], words, halves)
        builder.store(narrow, _at(builder, arguments, halves), align=2)

    return types.void(pointer, types.intp, _VECTOR if many else types.float32), generate


@intrinsic
def prefetch(_, pointer, index):
    """It may point anywhere."""

    def generate(context, builder, signature, arguments):
        address, word = _at(builder, arguments, ir.IntType(8)), ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [address.type, word, word, word])
        function = get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [address, word(0), word(3), word(1)])  # read, keep, data

    return types.void(pointer, types.intp), generate


@intrinsic
def given(_, pointer):
    """Whether a kernel's argument is a tensor, and not None."""

    def generate(context, builder, signature, arguments):
        return builder.icmp_unsigned("!=", arguments[0], arguments[0].type(None))

    return types.boolean(pointer), generate


@intrinsic
def splat(_, value):
    def generate(context, builder, signature, arguments):
        first = builder.insert_element(_all(_FLOATS, 0), arguments[0], ir.IntType(32)(0))
        return builder.shuffle_vector(first, first, _all(_WORDS, 0))

    return _VECTOR(types.float32), generate


@intrinsic
def total(_, vector):
    def generate(context, builder, signature, arguments):
        kind = ir.FunctionType(_FLOATS.element, [_FLOATS.element, _FLOATS])
        add = get_or_insert_function(builder.module, kind, f"llvm.vector.reduce.fadd.v{LANES}f32")
        return builder.call(add, [_FLOATS.element(-0.0), *arguments], fastmath=["reassoc"])

    return types.float32(_VECTOR), generate


def _define(operation, instruction):
    @intrinsic
    def apply(_, left, right):
        def generate(context, builder, signature, arguments):
            return getattr(builder, instruction)(*arguments, flags=_FLAGS)

        return _VECTOR(left, right), generate

    @overload(operation, inline="always")
    def choose(left, right):
        return (lambda left, right: apply(left, right)) if left == right == _VECTOR else None


for _operation in operator.add, operator.iadd:
    _define(_operation, "fadd")
_define(operator.mul, "fmul")
