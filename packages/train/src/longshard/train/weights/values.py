"""Where an export takes a model's values from."""

import torch
import torch.distributed as dist
from torch import Tensor, nn

from longshard.dtensor import mesh_device
from longshard.kernels.internal import unpacked

from ..state import parallel_state
from .pieces import Piece


class WeightValues:
    """Reads a model's values from the ranks' shards. A subclass reads them from files, for a model without any.

    Args:
        group: The ranks that hold the model between them.
        device: Where the group's collectives run.
    """

    def __init__(self, group: dist.ProcessGroup, device: torch.device) -> None:
        self.group, self.device = group, device

    @staticmethod
    def of(model: nn.Module) -> "WeightValues":
        """Return the values that a parallelized model holds."""
        state = parallel_state(model)
        return WeightValues(state.group, mesh_device(state.mesh))

    def read(self, piece: Piece, rows: slice) -> Tensor:
        """Return rows of a piece that this rank holds, in its `dtype`."""
        return piece.local(rows) if piece.packing is None else unpacked(piece.local(rows), piece.packing, piece.dtype)
