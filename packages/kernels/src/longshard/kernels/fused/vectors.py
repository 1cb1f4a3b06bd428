"""Vectors of `LANES` fp32 values, with `+`, `-`, `*` and `/`.

They are explicit because LLVM vectorizes neither `exp`, nor a sum in a fixed order, nor a filter.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

from .compiling import FEATURES, LANES
from .pointers import Typed, call_llvm

Vector: TypeAlias = Any
FLOATS, INTS = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(cgutils.int32_t, LANES)

_UNDERFLOW = -69.0
"""Below this, `exp` gives 0 and not 1e-30 or less. Smaller probabilities would give slow, subnormal results."""


class _VectorType(types.Type):
    def __init__(self) -> None:
        super().__init__("longshard.Vector")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, FLOATS)


VECTOR = _VectorType()


def emit_load(builder: Any, pointer: Any, kind: Any = FLOATS) -> Any:
    """Emit a load of one vector, which need not be aligned."""
    return builder.load(builder.bitcast(pointer, kind.as_pointer()), align=1)


def emit_store(builder: Any, pointer: Any, value: Any) -> None:
    """Emit a store of one vector, which need not be aligned."""
    builder.store(value, builder.bitcast(pointer, value.type.as_pointer()), align=1)


def emit_shuffle(builder: Any, first: Any, second: Any, lanes: Sequence[int]) -> Any:
    """Emit a vector of the listed lanes. Numbers from `LANES` on mean the second vector's."""
    return builder.shuffle_vector(first, second, ir.VectorType(cgutils.int32_t, len(lanes))(list(lanes)))


def emit_broadcast(builder: Any, scalar: Any) -> Any:
    """Emit a vector with the scalar in every lane."""
    vector = builder.insert_element(ir.VectorType(scalar.type, LANES)(None), scalar, cgutils.int32_t(0))
    return emit_shuffle(builder, vector, vector, [0] * LANES)


def emit_fma(builder: Any, left: Any, right: Any, addend: Any) -> Any:
    """Emit `left * right + addend`, rounded once."""
    return call_llvm(builder, f"llvm.fma.v{LANES}f32", FLOATS, left, right, addend)


def _constant(value: float) -> Any:
    return FLOATS([value] * LANES)


def _lanewise(emit: Callable[..., Any], arguments: int) -> Any:
    """Make an intrinsic that takes one or two vectors, and returns a vector."""
    typed = VECTOR(*[VECTOR] * arguments), lambda _context, builder, _signature, args: emit(builder, *args)
    return intrinsic((lambda _typing, x: typed) if arguments == 1 else (lambda _typing, x, y: typed))


def _define_operator(function: Callable[..., Any], emit: Callable[..., Any]) -> None:
    compute = _lanewise(emit, 2)
    overload(function)(lambda x, y: (lambda x, y: compute(x, y)) if x == y == VECTOR else None)


_define_operator(operator.add, ir.IRBuilder.fadd)
_define_operator(operator.sub, ir.IRBuilder.fsub)
_define_operator(operator.mul, ir.IRBuilder.fmul)
_define_operator(operator.truediv, ir.IRBuilder.fdiv)


@intrinsic
def load(_typing: Any, pointer: Any) -> Typed:
    """Read `LANES` values from a pointer."""
    return VECTOR(pointer), lambda _context, builder, _signature, args: emit_load(builder, *args)


@intrinsic
def store(_typing: Any, pointer: Any, _value: Any) -> Typed:
    """Write a vector to a pointer."""
    return types.void(pointer, VECTOR), lambda _context, builder, _signature, args: emit_store(builder, *args)


@intrinsic
def broadcast(_typing: Any, _scalar: Any) -> Typed:
    """Return a vector with the scalar in every lane."""
    return VECTOR(types.float32), lambda _context, builder, _signature, args: emit_broadcast(builder, *args)


@intrinsic
def fma(_typing: Any, _left: Any, _right: Any, _addend: Any) -> Typed:
    """Return `left * right + addend`, rounded once."""
    return VECTOR(VECTOR, VECTOR, VECTOR), lambda _context, builder, _signature, args: emit_fma(builder, *args)


@intrinsic
def lane(_typing: Any, _vector: Any, _number: Any) -> Typed:
    """Return one lane of a vector."""
    signature = types.float32(VECTOR, types.intp)
    return signature, lambda _context, builder, _signature, args: builder.extract_element(*args)


def _maximum(builder: Any, x: Any, y: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", x, y), x, y)


def _minimum(builder: Any, x: Any, y: Any) -> Any:
    return builder.select(builder.fcmp_ordered("<", x, y), x, y)


def _where_positive(builder: Any, condition: Any, value: Any) -> Any:
    return builder.select(builder.fcmp_unordered(">", condition, _constant(0)), value, _constant(0))


def _polynomial(builder: Any, x: Any, coefficients: list[float]) -> Any:
    value = _constant(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        value = emit_fma(builder, value, x, _constant(coefficient))
    return value


def _exp(builder: Any, x: Any) -> Any:
    # x = n ln 2 + r. Adding 1.5 * 2**23 rounds to an integer, and leaves n + 127, an exponent, in the lowest bits.
    shift = _constant(1.5 * 2**23 + 127)
    shifted = emit_fma(builder, x, _constant(math.log2(math.e)), shift)
    n, r = builder.fsub(shifted, shift), x
    for part in (355 / 512, math.log(2) - 355 / 512):  # the first product is exact
        r = emit_fma(builder, n, _constant(-part), r)
    series = _polynomial(builder, r, [1 / math.factorial(power) for power in range(8)])
    power_of_two = builder.bitcast(builder.shl(builder.bitcast(shifted, INTS), INTS([23] * LANES)), FLOATS)
    underflows = builder.fcmp_ordered("<", x, _constant(_UNDERFLOW))
    return builder.select(underflows, _constant(0), builder.fmul(series, power_of_two))


def _log(builder: Any, x: Any) -> Any:
    # x = m * 2**n, with m within a factor of sqrt(2) from 1. Then log m = 2 atanh(s), where s = (m - 1) / (m + 1).
    bits, mantissa_bits = builder.bitcast(x, INTS), INTS([23] * LANES)
    n = builder.ashr(builder.sub(bits, builder.bitcast(_constant(0.5**0.5), INTS)), mantissa_bits)
    m = builder.bitcast(builder.sub(bits, builder.shl(n, mantissa_bits)), FLOATS)
    s = builder.fdiv(builder.fsub(m, _constant(1)), builder.fadd(m, _constant(1)))
    series = _polynomial(builder, builder.fmul(s, s), [2 / power for power in range(1, 11, 2)])
    return emit_fma(builder, builder.sitofp(n, FLOATS), _constant(math.log(2)), builder.fmul(s, series))


def _across(combine: Callable[..., Any], first: int, last: int) -> Any:
    """Make an intrinsic that combines the lanes whose numbers differ only in the bits from `first` to below `last`."""

    def emit(builder: Any, x: Any) -> Any:
        for bit in range(first.bit_length() - 1, last.bit_length() - 1):
            x = combine(builder, x, emit_shuffle(builder, x, x, [number ^ 1 << bit for number in range(LANES)]))
        return x

    return _lanewise(emit, 1)


maximum, minimum = _lanewise(_maximum, 2), _lanewise(_minimum, 2)
"""Both return their second argument if either argument is NaN."""
where_positive = _lanewise(_where_positive, 2)
"""It returns its second argument where the first is positive or NaN, and 0 elsewhere."""
exp = _lanewise(_exp, 1)
"""It is valid for arguments below 88."""
log = _lanewise(_log, 1)
"""It is valid for positive arguments."""

# Each of these leaves its result in all the lanes that it combines. Where a vector holds keys and heads, its lane
# `4 * key + head` belongs to that key and that one of four heads.
max_of_lanes = _across(_maximum, 1, LANES)
sum_of_lanes = _across(ir.IRBuilder.fadd, 1, LANES)
max_over_keys = _across(_maximum, 4, LANES)
sum_over_keys = _across(ir.IRBuilder.fadd, 4, LANES)
sum_over_heads = _across(ir.IRBuilder.fadd, 1, 4)


@intrinsic
def four_heads(_typing: Any, pointer: Any, _count: Any) -> Typed:
    """Read up to four heads' numbers, repeated for each key of a vector. Heads from `count` on are 0, and not read."""

    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        pointer, count = args
        vector = _constant(0)
        for head in map(cgutils.intp_t, range(4)):
            present = builder.icmp_signed("<", head, count)
            number = builder.load(builder.gep(pointer, [builder.select(present, head, cgutils.intp_t(0))]))
            vector = builder.insert_element(vector, builder.select(present, number, ir.FloatType()(0)), head)
        return emit_shuffle(builder, vector, vector, [number % 4 for number in range(LANES)])

    return VECTOR(pointer, types.intp), emit


def _above(builder: Any, scores: Any, threshold: Any) -> tuple[Any, Any]:
    """Return the mask of the scores that are above the threshold or NaN, and their number."""
    mask, bits = builder.fcmp_unordered(">", scores, emit_broadcast(builder, threshold)), ir.IntType(LANES)
    return mask, builder.ctpop(builder.zext(builder.bitcast(mask, bits), cgutils.intp_t))


def _compress(builder: Any, values: Any, mask: Any) -> Any:
    """Move the lanes that the mask selects to the front."""
    if LANES == 16 or "+avx2" not in FEATURES:
        name = f"llvm.experimental.vector.compress.v{LANES}i32"
        return call_llvm(builder, name, INTS, values, mask, INTS(ir.Undefined))
    # AVX2 has no such instruction, and LLVM would move one lane at a time. A table has each mask's order of lanes.
    name, order_type = "longshard_lane_orders", ir.VectorType(ir.IntType(8), LANES)
    if name not in builder.module.globals:
        orders = [sorted(range(LANES), key=lambda number: not bits & 1 << number) for bits in range(2**LANES)]
        cgutils.global_constant(builder, name, ir.ArrayType(order_type, len(orders))(list(map(order_type, orders))))
    bits = builder.zext(builder.bitcast(mask, ir.IntType(LANES)), cgutils.intp_t)
    order = builder.load(builder.gep(builder.module.globals[name], [cgutils.intp_t(0), bits]))
    return call_llvm(builder, "llvm.x86.avx2.permd", INTS, values, builder.zext(order, INTS))


@intrinsic
def count_above(_typing: Any, _scores: Any, _threshold: Any) -> Typed:
    """Count the scores that are above the threshold or NaN."""
    return types.intp(VECTOR, types.float32), lambda _context, builder, _signature, args: _above(builder, *args)[1]


@intrinsic
def copy_above(_typing: Any, to_scores: Any, to_keys: Any, _scores: Any, keys: Any, _threshold: Any) -> Typed:
    """Write the scores that `count_above` counts, and their keys, in order, and return their number.

    It always writes whole vectors, so both targets need room for `LANES` values.
    """

    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        to_scores, to_keys, scores, keys, threshold = args
        mask, count = _above(builder, scores, threshold)
        for target, values in ((to_keys, emit_load(builder, keys, INTS)), (to_scores, builder.bitcast(scores, INTS))):
            emit_store(builder, target, _compress(builder, values, mask))
        return count

    return types.intp(to_scores, to_keys, VECTOR, keys, types.float32), emit
