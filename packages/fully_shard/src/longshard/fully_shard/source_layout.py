"""A parameter's tensor- or expert-parallel layout, which it has before it is fully sharded."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Shard

from longshard.collectives import agree, describe
from longshard.dtensor import UserError, as_dtensor, chunk_sizes


@dataclass(frozen=True)
class SourceShardMetaInfo:
    """Describes how tensor or expert parallelism has split a plain parameter before `fully_shard`.

    Raises:
        UserError: Unless there is one `Shard` or `Replicate` for each dimension of the mesh.
    """

    mesh: DeviceMesh
    """The mesh over which the parameter is split. Slice it from the same parent as the sharding mesh."""
    placements: Sequence[Placement]
    """The parameter's placement on each dimension of that mesh."""
    origin_is_dtensor: bool = False
    """Whether the module computes with a DTensor. Otherwise its forward gets this rank's part as a plain tensor."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "placements", tuple(self.placements))
        if len(self.placements) != self.mesh.ndim or any(p.is_partial() for p in self.placements):
            raise UserError(f"Give a Shard or Replicate for each of the mesh's dimensions, not {self.placements}.")

    @classmethod
    def of(cls, parameter: DTensor) -> "SourceShardMetaInfo":
        """Read the layout of a parameter that is a DTensor already.

        Args:
            parameter: The parameter.

        Returns:
            Its mesh and placements, with `origin_is_dtensor=True`.
        """
        return cls(parameter.device_mesh, parameter.placements, origin_is_dtensor=True)

    def distribute(self, part: Tensor, name: str) -> DTensor:
        """Wrap this rank's part of a parameter as a DTensor. Every rank of the mesh must make this call.

        Args:
            part: This rank's part. The parts may be uneven, so the ranks exchange their sizes.
            name: What an error message calls the parameter.

        Returns:
            A detached DTensor with the global shape.

        Raises:
            UserError: If the parts' sizes are not those of `torch.chunk`, or their other dimensions or dtypes differ.
        """
        shape = list(part.shape)
        for dim, placement in reversed(list(enumerate(self.placements))):
            sharded = placement.dim if isinstance(placement, Shard) else None
            facts = describe(name, part.new_empty(shape, device="meta"), sharded)
            (sizes,) = agree(self.mesh.get_group(dim), facts, [0 if sharded is None else shape[sharded]])
            if sharded is not None:
                shape[sharded] = sum(sizes)
                if sizes != chunk_sizes(sum(sizes), len(sizes)):
                    raise UserError(f"The ranks' parts of {name} have the sizes {sizes}. Cut it with torch.chunk.")
        return as_dtensor(part.detach(), self.mesh, self.placements, shape)
