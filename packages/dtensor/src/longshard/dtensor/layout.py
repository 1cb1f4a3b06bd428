"""One rank's view of a sequence that is split over a mesh."""

from collections.abc import Sequence
from functools import cached_property
from typing import Self

from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from .assignment import Assignment
from .devices import to_device
from .errors import UserError


# Not a dataclass: FSDP2 copies those, and moves their tensors to the device, when it finds them among arguments.
class SequenceLayout:
    """Which tokens of a packed sequence this rank holds, and which keys each of them sees.

    Every tensor here is on the host, so planning with them never waits for a device.
    """

    mesh: DeviceMesh
    """The 1-D mesh of the ranks that share the sequence."""
    assignment: Assignment
    """Every rank's tokens."""

    def __init__(self, assignment: Assignment, mesh: DeviceMesh) -> None:
        if mesh.ndim != 1:
            raise UserError(f'A layout needs a 1-D mesh, and this one has {mesh.ndim} dimensions. Pass mesh["cp"].')
        if len(assignment.sizes) != mesh.size():
            raise UserError(f"The assignment is for {len(assignment.sizes)} ranks, but the mesh has {mesh.size()}.")
        self.mesh = mesh
        self.assignment = assignment

    @classmethod
    def contiguous(cls, length: int, mesh: DeviceMesh, documents: Sequence[int] | None = None) -> Self:
        """One run a rank, as `Shard(dim)` would cut them. `documents` lists lengths; the default is one document."""
        return cls(Assignment.contiguous(length, mesh.size(), documents), mesh)

    @classmethod
    def balanced(cls, length: int, mesh: DeviceMesh, documents: Sequence[int] | None = None) -> Self:
        """Equal tokens and equal causal work on every rank, in a few long runs that cut few documents."""
        return cls(Assignment.balanced(length, mesh.size(), documents), mesh)

    @classmethod
    def of_sizes(cls, sizes: Sequence[int], mesh: DeviceMesh) -> Self:
        """One document, in one run a rank, of these sizes."""
        return cls(Assignment.of_sizes(tuple(sizes)), mesh)

    @cached_property
    def positions(self) -> Tensor:
        """int64 `[n]`: the global indices of this rank's tokens, ascending."""
        return self.assignment.positions(self.mesh.get_local_rank())

    @cached_property
    def position_ids(self) -> Tensor:
        """int64 `[n]`: their positions inside their documents."""
        return self.positions - self.key_ranges[:, 0]

    @cached_property
    def key_ranges(self) -> Tensor:
        """int32 `[n, 2]`: the keys `[start, end)` that each sees, in global order."""
        return self.assignment.key_ranges(self.mesh.get_local_rank())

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
            raise UserError(
                f"The layout has {self.length} tokens, but dimension {dim} of {tuple(tensor.shape)} has "
                f"{tensor.shape[dim]}. Pass the whole sequence, and the dimension that holds it."
            )
        return tensor.index_select(dim, to_device(self.positions, tensor.device))

    def __repr__(self) -> str:
        return f"SequenceLayout(length={self.length}, sizes={self.sizes}, documents={len(self.assignment.documents)})"
