"""Read and write the rows of a tensor in place, in the tensor's own dtype."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from torch import Tensor

from .compiling import LANES, inlined
from .pointers import CACHE_LINE, Bytes, Floats, Typed, address, prefetch
from .vectors import emit_broadcast, emit_load, emit_store

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
FLOAT32, _BFLOAT16, _FLOAT16 = range(3)


class Rows(NamedTuple):
    """A tensor `[tokens, heads, width]`. Its strides are in bytes, and `dtype` is a position in `DTYPES`."""

    data: Bytes
    token_stride: int
    head_stride: int
    width: int
    dtype: int


class Scalars(NamedTuple):
    """An fp32 tensor `[tokens, heads or slots]`."""

    data: Floats
    token_stride: int


class Queries(NamedTuple):
    """A query and its rope part, or their gradients. A kernel sees the two side by side, and scaled."""

    query: Rows
    rope: Rows
    scale: float


def queries_of(query: Tensor, rope: Tensor, scale: float) -> Queries:
    """Describe a query `[S, N, D]` and its rope part `[S, N, R]` to a kernel."""
    return Queries(rows_of(query), rows_of(rope), float(scale))


def or_constant(tensor: Tensor | None, value: float, like: Tensor) -> Tensor:
    """Return `tensor`, or if that is `None`, `value` in the shape of `like`."""
    return like.new_full(like.shape[1:], value).expand_as(like) if tensor is None else tensor


def scalars_of(tensor: Tensor) -> Scalars:
    """Describe a 2-D tensor to a kernel. It is copied unless it is fp32 with contiguous rows, as a result must be."""
    tensor = tensor if tensor.stride(1) == 1 and tensor.dtype == torch.float32 else tensor.float().contiguous()
    return Scalars(address(tensor), tensor.stride(0))


def rows_of(tensor: Tensor) -> Rows:
    """Describe a 3-D tensor to a kernel. It is copied unless its rows are contiguous, as a result's must be."""
    tensor = tensor if tensor.stride(2) == 1 else tensor.contiguous()
    token_stride, head_stride, _ = (stride * tensor.itemsize for stride in tensor.stride())
    return Rows(address(tensor, torch.uint8), token_stride, head_stride, tensor.shape[2], DTYPES.index(tensor.dtype))


@inlined
def scalars_at(scalars: Scalars, token: int) -> Floats:
    """Return a pointer to one token's scalars."""
    return scalars.data + token * scalars.token_stride


@inlined
def read_row(rows: Rows, token: int, head: int, target: Floats, scale: float) -> None:
    """Upcast one row, and multiply it by `scale`."""
    _read(rows.data + (token * rows.token_stride + head * rows.head_stride), target, rows.width, rows.dtype, scale)


@inlined
def prefetch_row(rows: Rows, token: int, head: int) -> None:
    """Begin to load one row into the cache."""
    row = rows.data + (token * rows.token_stride + head * rows.head_stride)
    for start in range(0, rows.width * (4 if rows.dtype == FLOAT32 else 2), CACHE_LINE):
        prefetch(row + start)


@inlined
def write_row(rows: Rows, token: int, head: int, source: Floats, scale: float) -> None:
    """Multiply one row by `scale`, and downcast it to the tensor's dtype."""
    _write(rows.data + (token * rows.token_stride + head * rows.head_stride), source, rows.width, rows.dtype, scale)


@inlined
def read_query(queries: Queries, token: int, head: int, target: Floats) -> None:
    """Upcast and scale one head of a query, with its rope part after it."""
    read_row(queries.query, token, head, target, queries.scale)
    read_row(queries.rope, token, head, target + queries.query.width, queries.scale)


@inlined
def write_query(queries: Queries, token: int, head: int, source: Floats) -> None:
    """Scale and downcast one head of a query's gradient, with its rope part after it."""
    write_row(queries.query, token, head, source, queries.scale)
    write_row(queries.rope, token, head, source + queries.query.width, queries.scale)


def _upcast(builder: Any, stored: Any, dtype: int, lanes: int) -> Any:
    floats, ints = ir.VectorType(ir.FloatType(), lanes), ir.VectorType(cgutils.int32_t, lanes)
    if dtype == FLOAT32:
        return emit_load(builder, stored, floats)
    if dtype == _FLOAT16:
        return builder.fpext(emit_load(builder, stored, ir.VectorType(ir.HalfType(), lanes)), floats)
    bits = builder.zext(emit_load(builder, stored, ir.VectorType(ir.IntType(16), lanes)), ints)
    return builder.bitcast(builder.shl(bits, ints([16] * lanes)), floats)


def _downcast(builder: Any, values: Any, dtype: int, lanes: int) -> Any:
    if dtype == FLOAT32:
        return values
    if dtype == _FLOAT16:
        return builder.fptrunc(values, ir.VectorType(ir.HalfType(), lanes))
    ints = ir.VectorType(cgutils.int32_t, lanes)
    bits, sixteen = builder.bitcast(values, ints), ints([16] * lanes)
    # Round to nearest, with ties to even. The carry could turn a NaN into another number.
    odd = builder.and_(builder.lshr(bits, sixteen), ints([1] * lanes))
    rounded = builder.lshr(builder.add(builder.add(bits, odd), ints([0x7FFF] * lanes)), sixteen)
    rounded = builder.select(builder.fcmp_unordered("uno", values, values), ints([0x7FC0] * lanes), rounded)
    return builder.trunc(rounded, ir.VectorType(ir.IntType(16), lanes))


def _read_some(builder: Any, stored: Any, floats: Any, scale: Any, dtype: int) -> None:
    emit_store(builder, floats, builder.fmul(_upcast(builder, stored, dtype, scale.type.count), scale))


def _write_some(builder: Any, stored: Any, floats: Any, scale: Any, dtype: int) -> None:
    values = builder.fmul(emit_load(builder, floats, scale.type), scale)
    emit_store(builder, stored, _downcast(builder, values, dtype, scale.type.count))


def _row_intrinsic(convert: Callable[..., None]) -> Any:
    """Make an intrinsic that calls `convert` on a row's whole vectors, and then on each remaining value."""

    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> None:
        stored, floats, width, actual_dtype, scale = args
        long = cgutils.intp_t
        whole = builder.and_(width, long(-LANES))
        one_lane = builder.bitcast(scale, ir.VectorType(scale.type, 1))
        loops = ((long(0), whole, emit_broadcast(builder, scale)), (whole, width, one_lane))
        for dtype, torch_dtype in enumerate(DTYPES):
            with builder.if_then(builder.icmp_signed("==", actual_dtype, long(dtype))):
                for start, stop, scales in loops:
                    with cgutils.for_range_slice(builder, start, stop, long(scales.type.count)) as (column, _):
                        place = builder.gep(stored, [builder.mul(column, long(torch_dtype.itemsize))])
                        convert(builder, place, builder.gep(floats, [column]), scales, dtype)

    def typed(_typing: Any, stored: Any, floats: Any, _width: Any, _dtype: Any, _scale: Any) -> Typed:
        return types.void(stored, floats, types.intp, types.intp, types.float32), emit

    return intrinsic(typed)


_read, _write = _row_intrinsic(_read_some), _row_intrinsic(_write_some)
