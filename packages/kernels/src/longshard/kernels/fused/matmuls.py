"""The fp32 matmuls that all kernels are made of. They find their rows by offsets, so nothing is gathered.

Each keeps a tile of its result in registers. A tile that reaches past the last row computes that row more than once.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from .compiling import LANES, TILE_ROWS, TILE_VECTORS, compiled
from .pointers import Floats, Longs, Typed, emit_prefetch
from .vectors import FLOATS, INTS, emit_broadcast, emit_fma, emit_load, emit_shuffle, emit_store

KEYS_PER_VECTOR = LANES // 4
STRIP_KEYS, STRIP_HEADS = 6, 2 * LANES
"""The size of the result of `strip_tile`."""
KEY_BLOCK = 12
"""The number of keys that stay in the L1 cache during a loop over the heads. It is a whole number of tiles."""

_ROW_BLOCK, _DEPTH_BLOCK = 128, 64
"""The rows of the result that stay in the L2 cache, and the rows of the right operand that stay in L1."""
_long = cgutils.intp_t


class Matrix(NamedTuple):
    """A matrix whose row `i` begins at `data + rows[i]`."""

    data: Floats
    rows: Longs


@compiled
def matmul(
    result: Matrix, left: Matrix, steps: Longs, right: Matrix, rows: int, columns: int, depth: int, add: bool
) -> None:
    """Compute `result[i, j] = sum over d of left[i, steps[d]] * right[d, j]`, or with `add`, add that to `result`.

    `columns` is a multiple of `LANES`.
    """
    for first_row in range(0, rows, _ROW_BLOCK):
        for first in range(0, max(1, depth), _DEPTH_BLOCK):
            count, column = min(_DEPTH_BLOCK, depth - first), 0
            while column < columns:
                vectors = (columns - column) // LANES
                if vectors > TILE_VECTORS:  # leave no narrow tile for the end
                    vectors = min(TILE_VECTORS, (vectors + 1) // 2)
                part = Matrix(right.data + column, right.rows + first)
                for row in range(first_row, min(rows, first_row + _ROW_BLOCK), TILE_ROWS):
                    target, source = Matrix(result.data + column, result.rows + row), Matrix(left.data, left.rows + row)
                    matmul_tile(target, source, steps + first, part, rows - row, vectors, count, add or first > 0)
                column += vectors * LANES


@intrinsic
def matmul_tile(
    _typing: Any, result: Any, left: Any, steps: Any, right: Any, _rows: Any, _vectors: Any, _depth: Any, _add: Any
) -> Typed:
    """Run `matmul` for the first `TILE_ROWS` rows, and for up to `TILE_VECTORS` vectors of each."""

    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> None:
        result, left, steps, right, rows, actual_vectors, depth, add = args
        targets, sources = (_first_rows(builder, matrix, TILE_ROWS, rows) for matrix in (result, left))
        for vectors in range(1, TILE_VECTORS + 1):
            with builder.if_then(builder.icmp_signed("==", actual_vectors, _long(vectors))):
                places = [place for target in targets for place in _vectors_of(builder, target, vectors)]
                for place in places:
                    emit_prefetch(builder, place)
                _store_tile(builder, places, _products(builder, sources, steps, right, vectors, depth), add)

    return types.void(result, left, steps, right, types.intp, types.intp, types.intp, types.boolean), emit


@intrinsic
def max_tile(
    _typing: Any,
    largest: Any,
    limits: Any,
    _first: Any,
    left: Any,
    steps: Any,
    right: Any,
    _rows: Any,
    _vectors: Any,
    _depth: Any,
) -> Typed:
    """Compute a tile as `matmul_tile` does, but only raise `largest[j]` to the largest product in column `j`.

    The rows are numbered from `first`, and column `j` counts those below the int32 `limits[j]`. NaN counts as infinity.
    """

    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> None:
        largest, limits, first, left, steps, right, rows, actual_vectors, depth = args
        sources, infinity = _first_rows(builder, left, TILE_ROWS, rows), FLOATS([math.inf] * LANES)
        for vectors in range(1, TILE_VECTORS + 1):
            with builder.if_then(builder.icmp_signed("==", actual_vectors, _long(vectors))):
                products = _products(builder, sources, steps, right, vectors, depth)
                places = zip(_vectors_of(builder, largest, vectors), _vectors_of(builder, limits, vectors), strict=True)
                for number, (place, limit) in enumerate(places):
                    best = emit_load(builder, place)
                    left_over = builder.sub(
                        emit_load(builder, limit, INTS), emit_broadcast(builder, builder.trunc(first, cgutils.int32_t))
                    )
                    for row, product in enumerate(products[number::vectors]):
                        counts = builder.icmp_signed(">", left_over, INTS([row] * LANES))
                        best = builder.select(
                            builder.and_(counts, builder.fcmp_unordered(">", product, best)),
                            builder.select(builder.fcmp_ordered("<", product, infinity), product, infinity),
                            best,
                        )
                    emit_store(builder, place, best)

    return types.void(largest, limits, types.intp, left, steps, right, types.intp, types.intp, types.intp), emit


@intrinsic
def dot_tile(_typing: Any, result: Any, keys: Any, heads: Any, _key_count: Any, _head_count: Any, _width: Any) -> Typed:
    """Write one vector: the dot products of the first `KEYS_PER_VECTOR` keys with the first four heads, key by key.

    The lanes run along the rows, so this stays fast with few heads. `width` is a multiple of `LANES`.
    """

    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> None:
        result, keys, heads, key_count, head_count, width = args
        sides = _first_rows(builder, keys, KEYS_PER_VECTOR, key_count), _first_rows(builder, heads, 4, head_count)
        acc = _Accumulators(builder, LANES)
        with _prefetching_loop(builder, keys, KEYS_PER_VECTOR, key_count, width) as column:
            acc.add_products(*([emit_load(builder, builder.gep(row, [column])) for row in rows] for rows in sides))
        emit_store(builder, result, _sum_each(builder, acc.values()))

    return types.void(result, keys, heads, types.intp, types.intp, types.intp), emit


@intrinsic
def strip_tile(_typing: Any, result: Any, _stride: Any, keys: Any, strip: Any, _key_count: Any, _width: Any) -> Typed:
    """Write the dot products of the first `STRIP_KEYS` keys with a strip `[width, STRIP_HEADS]` of transposed heads.

    The result is `[STRIP_HEADS / 4, STRIP_KEYS, 4]`, with its groups of four heads `stride` apart. The lanes run along
    the heads, so unlike `dot_tile`, this never adds a vector's lanes. `width` is a multiple of `LANES`.
    """

    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> None:
        result, stride, keys, strip, key_count, width = args
        rows, acc = _first_rows(builder, keys, STRIP_KEYS, key_count), _Accumulators(builder, 2 * STRIP_KEYS)
        with _prefetching_loop(builder, keys, STRIP_KEYS, key_count, width) as first:
            for column in (builder.add(first, _long(lane)) for lane in range(LANES)):
                heads = builder.gep(strip, [builder.mul(column, _long(STRIP_HEADS))])
                lefts = [emit_broadcast(builder, builder.load(builder.gep(row, [column]))) for row in rows]
                acc.add_products(lefts, [emit_load(builder, place) for place in _vectors_of(builder, heads, 2)])
        sums = acc.values()
        for head in range(0, STRIP_HEADS, 4):
            group = builder.gep(result, [builder.mul(stride, _long(head // 4))])
            half, lane = divmod(head, LANES)
            for key, vector in enumerate(sums[half::2]):
                four = emit_shuffle(builder, vector, vector, range(lane, lane + 4))
                emit_store(builder, builder.gep(group, [_long(4 * key)]), four)

    return types.void(result, types.intp, keys, strip, types.intp, types.intp), emit


@compiled
def transpose(target: Floats, target_stride: int, source: Floats, source_stride: int, rows: int, columns: int) -> None:
    """Transpose `[rows, columns]` in squares of `LANES`. Both buffers must have room for whole squares."""
    for row in range(0, rows, LANES):
        for column in range(0, columns, LANES):
            to, at = column * target_stride + row, row * source_stride + column
            _transpose_square(target + to, target_stride, source + at, source_stride)


@intrinsic
def _transpose_square(_typing: Any, target: Any, _target_stride: Any, source: Any, _source_stride: Any) -> Typed:
    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> None:
        targets, sources = (
            [builder.gep(data, [builder.mul(stride, _long(row))]) for row in range(LANES)]
            for data, stride in (args[:2], args[2:])
        )
        vectors, half = [emit_load(builder, row) for row in sources], LANES // 2
        # Interleave the first half of the vectors with the second, once for each bit of a lane's number.
        zips = [[start + number // 2 + number % 2 * LANES for number in range(LANES)] for start in (0, half)]
        for _ in range(LANES.bit_length() - 1):
            pairs = zip(vectors[:half], vectors[half:], strict=True)
            vectors = [emit_shuffle(builder, *pair, lanes) for pair in pairs for lanes in zips]
        for row, vector in zip(targets, vectors, strict=True):
            emit_store(builder, row, vector)

    return types.void(target, types.intp, source, types.intp), emit


class _Accumulators:
    """Vectors of partial sums, which LLVM keeps in registers."""

    def __init__(self, builder: Any, count: int) -> None:
        self._builder = builder
        self._slots = [cgutils.alloca_once_value(builder, FLOATS(None)) for _ in range(count)]

    def add_products(self, lefts: Sequence[Any], rights: Sequence[Any]) -> None:
        pairs = ((left, right) for left in lefts for right in rights)
        for slot, pair in zip(self._slots, pairs, strict=True):
            self._builder.store(emit_fma(self._builder, *pair, self._builder.load(slot)), slot)

    def values(self) -> list[Any]:
        return [self._builder.load(slot) for slot in self._slots]


def _products(builder: Any, sources: list[Any], steps: Any, right: Any, vectors: int, depth: Any) -> list[Any]:
    """Emit the loop of a matmul's tile, and return its `vectors` sums for each of the left rows `sources`."""
    acc = _Accumulators(builder, len(sources) * vectors)
    with cgutils.for_range(builder, depth) as loop:
        step, row = builder.load(builder.gep(steps, [loop.index])), _row(builder, right, loop.index)
        rights = [emit_load(builder, place) for place in _vectors_of(builder, row, vectors)]
        lefts = [emit_broadcast(builder, builder.load(builder.gep(source, [step]))) for source in sources]
        acc.add_products(lefts, rights)
    return acc.values()


def _row(builder: Any, matrix: Any, number: Any) -> Any:
    data, rows = cgutils.unpack_tuple(builder, matrix)
    return builder.gep(data, [builder.load(builder.gep(rows, [number]))])


def _first_rows(builder: Any, matrix: Any, count: int, available: Any, skipped: int = 0) -> list[Any]:
    last, wanted = builder.sub(available, _long(1)), map(_long, range(skipped, skipped + count))
    return [_row(builder, matrix, builder.select(builder.icmp_signed("<", last, n), last, n)) for n in wanted]


@contextmanager
def _prefetching_loop(builder: Any, keys: Any, count: int, available: Any, width: Any) -> Iterator[Any]:
    """Loop over the first column of each vector, and prefetch that column of `count` keys in the next block.

    Prefetching whole rows at once would stall the processor.
    """
    later_rows = _first_rows(builder, keys, count, available, KEY_BLOCK)
    with cgutils.for_range_slice(builder, _long(0), width, _long(LANES)) as (column, _):
        for row in later_rows:
            emit_prefetch(builder, builder.gep(row, [column]))
        yield column


def _vectors_of(builder: Any, row: Any, count: int) -> list[Any]:
    return [builder.gep(row, [_long(number * LANES)]) for number in range(count)]


def _store_tile(builder: Any, places: list[Any], values: list[Any], add: Any) -> None:
    with builder.if_else(add) as (adding, replacing):
        with adding:
            # All loads come before all stores, so that a repeated row is added once.
            sums = [builder.fadd(emit_load(builder, at), value) for at, value in zip(places, values, strict=True)]
            for place, vector in zip(places, sums, strict=True):
                emit_store(builder, place, vector)
        with replacing:
            for place, value in zip(places, values, strict=True):
                emit_store(builder, place, value)


def _sum_each(builder: Any, vectors: list[Any]) -> Any:
    """Return a vector whose lane `i` is the sum of vector `i`'s lanes. Each round adds halves, and merges pairs."""
    for bit in (1 << power for power in range(LANES.bit_length() - 1)):
        own = [number + LANES * bool(number & bit) for number in range(LANES)]
        halves = own, [number ^ bit for number in own]
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [builder.fadd(*(emit_shuffle(builder, *pair, half) for half in halves)) for pair in pairs]
    return vectors[0]
