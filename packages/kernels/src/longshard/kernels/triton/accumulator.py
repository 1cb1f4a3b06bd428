"""A sum that many programs add to at once."""

from collections.abc import Callable

import torch
from torch import Tensor


class Accumulator:
    """A sum in fp32, or under `torch.use_deterministic_algorithms` in 64-bit fixed point, where order does not matter.

    Args:
        like: A tensor of the sum's shape, on its device.
        bound: A function that returns an upper bound on each entry's sum of magnitudes. The bound is scaled to 2**62,
            which leaves some 35 bits below a typical term, where fp32 has 24. If it is not finite, the result is NaN.
        exact: Whether to use fixed point in any case.
    """

    def __init__(self, like: Tensor, bound: Callable[[], Tensor], *, exact: bool = False) -> None:
        exact = exact or torch.are_deterministic_algorithms_enabled()
        self.sums = like.new_zeros(like.shape, dtype=torch.int64 if exact else torch.float32)
        self.unit = (2.0**62 / bound().float()).clamp_max(2.0**126) if exact else self.sums.new_ones(())

    def result(self) -> Tensor:
        """Return the sum in fp32."""
        return self.sums if self.sums.is_floating_point() else self.sums * (1 / self.unit)


def norms(tensor: Tensor) -> Tensor:
    """Return the fp32 norm of each vector along the last dimension."""
    lengths: Tensor = torch.linalg.vector_norm(tensor, dim=-1, dtype=torch.float32)
    return lengths
