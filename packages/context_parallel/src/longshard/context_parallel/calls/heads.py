"""Tell a module which attention heads it holds."""

from dataclasses import dataclass

import torch
from torch import Tensor

from longshard.dtensor import UserError, chunk_sizes


@dataclass(frozen=True)
class HeadShard:
    """One of `count` equal, consecutive parts of the attention heads.

    Give `forward` a parameter such as `heads=ALL_HEADS`, and the style passes the part that the module sees.

    Raises:
        UserError: Unless `0 <= index < count`.
    """

    index: int = 0
    """The number of this part, counted from 0."""
    count: int = 1
    """The number of parts. The model has `count` times as many heads as the module sees."""

    def __post_init__(self) -> None:
        if not 0 <= self.index < self.count:
            raise UserError(f"A HeadShard needs 0 <= index < count, not index={self.index} and count={self.count}.")

    def shard(self, tensor: Tensor, dim: int = 0) -> Tensor:
        """Select this part's heads from a tensor that has all heads.

        Args:
            tensor: Values for all of the model's heads, such as ALiBi's slopes `[heads]`.
            dim: The dimension of the heads.

        Returns:
            A view of `tensor`, with the size that `torch.chunk` gives this part.
        """
        return torch.split(tensor, list(chunk_sizes(tensor.shape[dim], self.count)), dim)[self.index]

    def subdivide(self, part: "HeadShard") -> "HeadShard":
        """Split this part further.

        Args:
            part: Which share of this part's heads to take.

        Returns:
            That share, as a part of all heads.
        """
        return HeadShard(self.index * part.count + part.index, self.count * part.count)


ALL_HEADS = HeadShard()
"""All heads, which is what a module holds in one process. Use it as the default of a parameter of `forward`."""
