"""Where each tensor of a Hugging Face folder lies in the model.

On disk every expert has three keys; in memory a layer's experts are two fused parameters. Either way a key is one run
of a flattened parameter, as a rank's shard is, so what a rank holds of a key is a range of its rows.
"""

import math
from collections.abc import Container, Iterator
from typing import NamedTuple

from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from longshard.dtensor import chunk_sizes
from longshard.fully_shard import local_part

_FUSED = {"experts.gate_up_proj": ("gate_proj", "up_proj"), "experts.down_proj": ("down_proj",)}


class Piece(NamedTuple):
    key: str
    shape: tuple[int, ...]
    tensor: Tensor
    """The parameter or buffer that holds it."""
    offset: int

    def owners(self) -> list[range]:
        """The rows that each rank of the shard group holds. A buffer has one entry, since every rank holds it all."""
        row, ranges, start = math.prod(self.shape[1:]), [], -self.offset
        for size in self._shard_sizes():
            ranges.append(range(self.shape[0])[max(0, start // row) : max(0, (start + size) // row)])
            start += size
        return ranges

    @property
    def shard_rank(self) -> int:
        return (
            self.tensor.device_mesh.get_local_rank(self.tensor.device_mesh.ndim - 1)
            if isinstance(self.tensor, DTensor)
            else 0
        )

    def local(self, rows: slice) -> Tensor:
        """A view of rows that this rank holds."""
        row = math.prod(self.shape[1:])
        start = self.offset + rows.start * row - sum(self._shard_sizes()[: self.shard_rank])
        return (
            local_part(self.tensor)
            .detach()
            .view(-1)
            .narrow(0, start, (rows.stop - rows.start) * row)
            .view(-1, *self.shape[1:])
        )

    def _shard_sizes(self) -> list[int]:
        ranks = self.tensor.device_mesh.size(-1) if isinstance(self.tensor, DTensor) else 1
        return [rows * math.prod(self.tensor.shape[1:]) for rows in chunk_sizes(self.tensor.shape[0], ranks)]


def pieces_of(model: nn.Module, kept_fused: Container[str] = ()) -> Iterator[Piece]:
    """A tied weight comes once, under its first name."""
    seen: set[Tensor] = set()
    for name, tensor in model.state_dict(keep_vars=True).items():
        if tensor in seen:
            continue
        seen.add(tensor)
        parts = _FUSED.get(".".join(name.split(".")[-2:]))
        if parts is None or name in kept_fused:
            yield Piece(name, tuple(tensor.shape), tensor, 0)
            continue
        experts, rows, columns = tensor.shape
        keys = [f"{name.rpartition('.')[0]}.{expert}.{part}.weight" for expert in range(experts) for part in parts]
        shape = (rows // len(parts), columns)
        yield from (Piece(key, shape, tensor, number * math.prod(shape)) for number, key in enumerate(keys))
