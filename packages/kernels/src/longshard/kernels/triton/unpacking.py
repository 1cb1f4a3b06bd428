"""Upcast a packed weight in one pass."""

import triton
import triton.language as tl
from torch import Tensor

from ..packing import Packing
from . import launching

_ROWS, _COLUMNS = 8, 512


def unpack(packed: Tensor, packing: Packing, output: Tensor) -> None:
    """Write the values of the contiguous rows `[rows, row_bytes]` into `output`, `[rows, columns]`."""
    shift, scale = packing.as_half
    layout = {"WIDTH": packing.columns, "BITS": packing.bits, "BLOCK": packing.block, "SHIFT": shift, "SCALE": scale}
    layout |= {"STRIDE": packing.row_bytes, "FIRST_FACTOR": packing.first_factor, "FACTOR_SIZE": packing.factor_size}
    grid = launching.blocks_of(len(packed), _ROWS), launching.blocks_of(packing.columns, _COLUMNS)
    arguments = {"packed": packed, "output": output, "count": len(packed), "ROWS": _ROWS, "COLUMNS": _COLUMNS}
    launching.run("unpack_rows", unpack_rows, grid, {**arguments, **layout})


# fmt: off


@triton.jit
def unpack_rows(
    packed: tl.tensor, output: tl.tensor, count: tl.tensor, WIDTH: tl.constexpr, BITS: tl.constexpr,
    BLOCK: tl.constexpr, SHIFT: tl.constexpr, SCALE: tl.constexpr, STRIDE: tl.constexpr, FIRST_FACTOR: tl.constexpr,
    FACTOR_SIZE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:
    """Upcast one tile. It decodes through fp16, as `Packing.as_half` describes, so it needs no FP8 hardware."""
    rows = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    columns = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    own, inside = packed + rows * STRIDE, (rows < count) & (columns < WIDTH)
    if BITS == 8:
        codes = tl.load(own + columns, inside).to(tl.int32)
    else:
        pairs = (tl.program_id(1) * (COLUMNS // 2) + tl.arange(0, COLUMNS // 2))[None, :]
        both = tl.load(own + pairs, (rows < count) & (pairs < WIDTH // 2)).to(tl.int32)
        codes = tl.interleave(both & 15, both >> 4)
    halves = (codes & ((1 << (BITS - 1)) - 1)) << SHIFT | (codes >> (BITS - 1)) << 15
    values = halves.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32) * SCALE
    if FACTOR_SIZE == 4:
        factors = tl.load((own + FIRST_FACTOR).to(tl.pointer_type(tl.float32)) + columns // BLOCK, inside)
    else:
        exponents = tl.load(own + FIRST_FACTOR + columns // BLOCK, inside).to(tl.int32)
        factors = tl.maximum(exponents << 23, 1 << 22).to(tl.float32, bitcast=True)
    tl.store(output + rows * WIDTH + columns, (values * factors).to(output.dtype.element_ty), inside)
