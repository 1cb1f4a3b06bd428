"""Upcast a packed weight in one pass."""

from typing import Any, NamedTuple

import torch
from llvmlite import ir
from numba.extending import intrinsic
from torch import Tensor

from ..packing import Packing
from ..tiled import unpacking as portable
from .compiling import LANES, inlined, kernel
from .pointers import Bytes, Floats, Typed, address, allocate, as_floats
from .rows import Rows, rows_of, write_row
from .tasks import Tasks, claim, run_tasks, thread_count
from .vectors import FLOATS, VECTOR, broadcast, emit_load, emit_shuffle, store

_VALUES_PER_TASK = 2**18


class Source(NamedTuple):
    """A packed weight, with the fields of its `Packing`."""

    data: Bytes
    rows: int
    row_bytes: int
    first_factor: int
    bits: int
    block: int
    factor_size: int
    scale: float
    rows_per_task: int


def unpack(packed: Tensor, packing: Packing, output: Tensor) -> None:
    """Write the values of the contiguous rows `[rows, row_bytes]` into `output`, `[rows, columns]`."""
    if packing.columns % LANES or packing.block % LANES:
        portable.unpack(packed, packing, output)
        return
    step, layout = max(1, _VALUES_PER_TASK // packing.columns), (packing.bits, packing.block, packing.factor_size)
    source = Source(
        address(packed), len(packed), packing.row_bytes, packing.first_factor, *layout, packing.as_half[1], step
    )
    target, exponents = rows_of(output[:, None]), address(_POWERS)
    threads = thread_count(8 * output.numel())
    run_tasks(_unpack, -(-len(packed) // step), threads, lambda: (source, target, exponents, allocate(packing.columns)))


_POWERS = torch.arange(256, device="cpu").byte().view(torch.float8_e8m0fnu).float()


def _decoder(bits: int, shift: int) -> Any:
    """Make an intrinsic that reads `LANES` codes as fp16 numbers, as `Packing.as_half` describes."""
    shorts, sign = ir.VectorType(ir.IntType(16), LANES), 1 << (bits - 1)

    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        stored = emit_load(builder, args[0], ir.VectorType(ir.IntType(8), LANES * bits // 8))
        codes = builder.zext(emit_shuffle(builder, stored, stored, [n * bits // 8 for n in range(LANES)]), shorts)
        codes = builder.lshr(codes, shorts([n * bits % 8 for n in range(LANES)]))
        magnitudes = builder.shl(builder.and_(codes, shorts([sign - 1] * LANES)), shorts([shift] * LANES))
        signs = builder.shl(builder.and_(codes, shorts([sign] * LANES)), shorts([16 - bits] * LANES))
        halves = builder.bitcast(builder.or_(magnitudes, signs), ir.VectorType(ir.HalfType(), LANES))
        return builder.fpext(halves, FLOATS)

    def typed(_typing: Any, pointer: Any) -> Typed:
        return VECTOR(pointer), emit

    return intrinsic(typed)


_read_fp8, _read_fp4 = _decoder(8, 7), _decoder(4, 9)


@inlined
def _read_row(source: Source, row: int, columns: int, powers: Floats, values: Floats) -> None:
    codes, scale = source.data + row * source.row_bytes, broadcast(source.scale)
    factors = codes + source.first_factor
    for block, first in enumerate(range(0, columns, source.block)):
        factor = broadcast(as_floats(factors)[block] if source.factor_size == 4 else powers[factors[block]])
        for column in range(first, min(first + source.block, columns), LANES):
            halves = _read_fp8(codes + column) if source.bits == 8 else _read_fp4(codes + (column >> 1))
            store(values + column, halves * scale * factor)


@kernel
def _unpack(tasks: Tasks, source: Source, target: Rows, powers: Floats, values: Floats) -> bool:
    """Run up to `tasks.quota` tasks. Return whether no task is left."""
    for _ in range(tasks.quota):
        task = claim(tasks)
        if task >= tasks.total:
            return True
        for row in range(task * source.rows_per_task, min(source.rows, (task + 1) * source.rows_per_task)):
            _read_row(source, row, target.width, powers, values)
            write_row(target, row, 0, values, 1.0)
    return False
