"""Upcast a packed weight with torch's operators."""

import torch
from torch import Tensor

from ..packing import Packing

_VALUES = 2**24
"""How many values are in fp32 at once."""


def unpack(packed: Tensor, packing: Packing, output: Tensor) -> None:
    """Write the values of the rows `[rows, row_bytes]` into `output`, `[rows, columns]`."""
    step, (shift, scale), sign = max(1, _VALUES // packing.columns), packing.as_half, 1 << (packing.bits - 1)
    for rows, target in zip(packed.split(step), output.split(step), strict=True):
        codes = rows[:, : packing.code_bytes].short()
        if packing.bits == 4:
            codes = torch.stack([codes & 15, codes >> 4], 2).flatten(1)
        halves = (codes & (sign - 1)) << shift | (codes & sign) << (16 - packing.bits)
        stored = rows[:, packing.first_factor :][:, : packing.blocks * packing.factor_size]
        # The smallest exponent, 2**-127, is subnormal in fp32.
        bits = stored if packing.factor_size == 4 else (stored.int() << 23).clamp_min(1 << 22)
        factors = bits.view(torch.float32).repeat_interleave(packing.block, 1)[:, : packing.columns]
        target.copy_(halves.view(torch.float16).float().mul_(scale).mul_(factors))
