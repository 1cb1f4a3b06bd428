"""Round numbers to FP8 and FP4, and measure what that costs."""

from typing import NamedTuple

import torch
from torch import Tensor

from .quantization import FP4
from .writing import DTYPES

_KEPT_ENOUGH = 0.9


class NumberFormat(NamedTuple):
    """The numbers that a small floating-point dtype holds."""

    dtype: torch.dtype
    """The stored dtype. int8 holds two FP4 numbers, the first in its low bits."""
    largest: float
    smallest_normal: float
    epsilon: float

    @classmethod
    def of(cls, name: str) -> "NumberFormat":
        """Describe a dtype by its name in safetensors."""
        if name == FP4:
            return cls(torch.int8, 6.0, 1.0, 0.5)
        info = torch.finfo(DTYPES[name])
        return cls(DTYPES[name], info.max, info.smallest_normal, info.eps)

    @property
    def limit(self) -> float:
        """Up to here, rounding to the largest number loses no more than any other rounding may."""
        return self.largest + float(self._spacing(torch.tensor(self.largest))) / 2

    def rounded(self, values: Tensor, noise: Tensor | None = None) -> Tensor:
        """Round fp32 values to the nearest numbers, after adding `noise` times the numbers' spacing."""
        spacing = self._spacing(values)
        steps = values / spacing if noise is None else (values / spacing + noise).copysign_(values)
        return steps.round_().mul_(spacing).clamp_(-self.largest, self.largest)

    def encode(self, numbers: Tensor) -> Tensor:
        """Convert the results of `rounded`, `[rows, columns]`, to the stored dtype."""
        if self.dtype != torch.int8:
            return numbers.to(self.dtype)
        sizes = numbers.abs()
        codes = torch.minimum(2 * sizes, sizes + 2).clamp_max_(7).byte() | numbers.signbit().byte() << 3
        return (codes[:, 0::2] | codes[:, 1::2] << 4).view(torch.int8)

    def _spacing(self, values: Tensor) -> Tensor:
        powers = (values.view(torch.int32) & 0x7F800000).view(torch.float32)
        return powers.clamp_min(self.smallest_normal) * self.epsilon


class QuantizationCost(NamedTuple):
    """What quantizing an export has cost. The sizes are root mean squares, relative to the quantized weights' own.

    Attributes:
        share: The share of the export's values that are quantized.
        error: The size of the rounding error.
        update: The size of the difference between the model and its source. It is 0 without a source.
        update_kept: The share of that update which the export holds, measured along the update. It is 1 without one.
    """

    share: float
    error: float
    update: float
    update_kept: float

    @property
    def loses_update(self) -> bool:
        """Whether more than a tenth of the update is lost."""
        return self.update_kept < _KEPT_ENOUGH

    def __str__(self) -> str:
        text = f"{self.share:.0%} of the weights are quantized, which has changed them by {100 * self.error:.2g}%."
        if self.update:
            text += f" Training had changed them by {100 * self.update:.2g}%, "
            text += f"and {self.update_kept:.0%} of that update is kept."
        if self.loses_update:
            text += (
                " The rest is rounded away, so the export is closer to its source than the trained model is. To keep "
                "the update, export with stochastic rounding or in bf16, or serve an adapter without merging it."
            )
        return text
