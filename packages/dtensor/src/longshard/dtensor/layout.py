"""One rank's view of a sequence that is split over a mesh."""

from collections.abc import Sequence
from typing import Self

from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from .assignment import Assignment


# Not a dataclass: FSDP2 copies those, and moves their tensors to the device, when it finds them among arguments.
class SequenceLayout:
    """Which tokens of a packed sequence this rank holds, and which keys each of them sees.

    Every tensor here is on the host, so planning with them never waits for a device.
    """

    mesh: DeviceMesh
    """The 1-D mesh of the ranks that share the sequence."""
    assignment: Assignment
    """Every rank's tokens."""
    positions: Tensor
    """int64 `[n]`: the global indices of this rank's tokens, ascending."""
    position_ids: Tensor
    """int64 `[n]`: their positions inside their documents."""
    key_ranges: Tensor
    """int32 `[n, 2]`: the keys `[start, end)` that each sees, in global order."""

    def __init__(self, assignment: Assignment, mesh: DeviceMesh) -> None:
        if mesh.ndim != 1:
            raise ValueError(f'A layout needs a 1-D mesh, and this one has {mesh.ndim} dimensions. Pass mesh["cp"].')
        if len(assignment.sizes) != mesh.size():
            raise ValueError(f"The assignment is for {len(assignment.sizes)} ranks, but the mesh has {mesh.size()}.")
        self.mesh = mesh
        self.assignment = assignment
        self.positions = assignment.positions(mesh.get_local_rank())
        self.key_ranges = assignment.key_ranges(mesh.get_local_rank())
        self.position_ids = self.positions - self.key_ranges[:, 0]

    @classmethod
    def contiguous(cls, length: int, mesh: DeviceMesh, documents: Sequence[int] | None = None) -> Self:
        """One run a rank, as `Shard(dim)` would cut them. `documents` lists lengths; the default is one document."""
        return cls(Assignment.contiguous(length, mesh.size(), documents), mesh)

    @classmethod
    def balanced(cls, length: int, mesh: DeviceMesh, documents: Sequence[int] | None = None) -> Self:
        """Equal tokens and equal causal work on every rank, in a few long runs."""
        return cls(Assignment.balanced(length, mesh.size(), documents), mesh)

    @property
    def length(self) -> int:
        """The number of tokens on all ranks together."""
        return len(self.assignment.order)

    @property
    def sizes(self) -> tuple[int, ...]:
        """The number of tokens on each rank."""
        return self.assignment.sizes

    def shard(self, tensor: Tensor, dim: int) -> Tensor:
        """This rank's tokens of a tensor that holds the whole sequence along `dim`."""
        if tensor.shape[dim] != self.length:
            raise ValueError(
                f"The layout has {self.length} tokens, but dimension {dim} of {tuple(tensor.shape)} has "
                f"{tensor.shape[dim]}. Pass the whole sequence, and the dimension that holds it."
            )
        return tensor.index_select(dim, self.positions.to(tensor.device, non_blocking=True))

    def __repr__(self) -> str:
        return f"SequenceLayout(length={self.length}, sizes={self.sizes}, documents={len(self.assignment.documents)})"
