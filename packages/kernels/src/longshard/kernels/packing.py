"""Frozen weights that stay in FP8 or FP4, with their scale factors, until a matmul needs them.

A packed weight is a tensor of bytes with the same rows as the weight. Each row holds its values' codes, and then its
own copy of its blocks' factors. So any range of rows can be sharded, sent and upcast without the others.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

_ATTRIBUTE = "longshard_packings"


@dataclass(frozen=True, kw_only=True)
class Packing:
    """The layout of a packed weight's rows."""

    bits: int
    """8 for E4M3. With 4, each byte holds two E2M1 values, the first in its low bits."""
    columns: int
    """The number of values in a row."""
    block: int
    """The number of consecutive values that share a factor."""
    factor_size: int
    """The bytes of a factor: 4 for fp32, and 1 for E8M0, which is an exponent of two."""
    dtype: torch.dtype
    """The dtype that the weight would be held in if it were not packed. Upcast values are rounded to it."""

    @property
    def code_bytes(self) -> int:
        """The bytes of a row's codes."""
        return self.columns * self.bits // 8

    @property
    def blocks(self) -> int:
        """The number of a row's factors."""
        return -(-self.columns // self.block)

    @property
    def first_factor(self) -> int:
        """The byte of a row at which its factors begin."""
        return _aligned(self.code_bytes)

    @property
    def row_bytes(self) -> int:
        """The bytes of a row."""
        return self.first_factor + _aligned(self.blocks * self.factor_size)

    @property
    def as_half(self) -> tuple[int, float]:
        """How far to shift a code's magnitude so that it is an fp16 number, and the factor that then gives its value.

        Devices without FP8 can decode it this way, and subnormal codes need no special case.
        """
        return (7, 2.0**8) if self.bits == 8 else (9, 2.0**14)

    def pack(self, codes: Tensor, factors: Tensor) -> Tensor:
        """Join the codes `[rows, code_bytes]` and each row's factors `[rows, blocks]`, as they are stored."""
        factors = factors if self.factor_size == 1 else factors.float()
        parts = (part.contiguous().view(torch.uint8) for part in (codes, factors))
        return torch.cat([pad(part, (0, _aligned(part.shape[1]) - part.shape[1])) for part in parts], 1)


def _aligned(size: int) -> int:
    return -(-size // 4) * 4


def packings_of(module: nn.Module) -> dict[str, Packing]:
    """Return the layouts of a module's own packed parameters, by their names."""
    packings: dict[str, Packing] = vars(module).get(_ATTRIBUTE, {})
    return packings


def pack_parameter(module: nn.Module, name: str, packing: Packing) -> None:
    """Replace a frozen parameter by an uninitialised packed one, on the same device."""
    weight = module.get_parameter(name)
    packed = weight.new_empty(*weight.shape[:-1], packing.row_bytes, dtype=torch.uint8)
    setattr(module, name, nn.Parameter(packed, requires_grad=False))
    vars(module)[_ATTRIBUTE] = packings_of(module) | {name: packing}
