"""One rank's view of a sequence that is split over a mesh."""

from collections.abc import Sequence
from functools import cached_property
from typing import Self

from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from .assignment import Assignment
from .devices import to_device
from .errors import UserError


# This is not a dataclass, because FSDP2 copies dataclass arguments and moves their tensors to the device.
class SequenceLayout:
    """Says which tokens of a packed sequence this rank holds, and which keys each of them sees.

    Make one with `contiguous` or `balanced`. All its tensors are on the host, so reading them never waits for a device.
    Below, `n` is the number of tokens on this rank.

    Args:
        assignment: The tokens of every rank.
        mesh: The 1-D mesh of the ranks that share the sequence.

    Raises:
        UserError: If the mesh is not 1-D, or its size is not the assignment's number of ranks.
    """

    mesh: DeviceMesh
    """The 1-D mesh of the ranks that share the sequence."""
    assignment: Assignment
    """The tokens of every rank."""

    def __init__(self, assignment: Assignment, mesh: DeviceMesh) -> None:
        if mesh.ndim != 1:
            raise UserError(f'A layout needs a 1-D mesh, and this one has {mesh.ndim} dimensions. Pass mesh["cp"].')
        if len(assignment.sizes) != mesh.size():
            raise UserError(f"The assignment is for {len(assignment.sizes)} ranks, but the mesh has {mesh.size()}.")
        self.mesh = mesh
        self.assignment = assignment

    @classmethod
    def contiguous(cls, length: int, mesh: DeviceMesh, documents: Sequence[int] | None = None) -> Self:
        """Give each rank one consecutive run of tokens, in rank order, as `Shard` does.

        Args:
            length: The number of tokens in the sequence.
            mesh: The 1-D mesh of the ranks that share the sequence.
            documents: The lengths of the packed documents. By default the sequence is one document.

        Returns:
            This rank's layout.

        Raises:
            UserError: If the mesh is not 1-D, `length` is out of range, or the documents do not add up to it.
        """
        return cls(Assignment.contiguous(length, mesh.size(), documents), mesh)

    @classmethod
    def balanced(cls, length: int, mesh: DeviceMesh, documents: Sequence[int] | None = None) -> Self:
        """Give every rank equal tokens and nearly equal attention work, in a few long runs that cut few documents.

        Args:
            length: The number of tokens in the sequence.
            mesh: The 1-D mesh of the ranks that share the sequence.
            documents: The lengths of the packed documents. By default the sequence is one document.

        Returns:
            This rank's layout.

        Raises:
            UserError: If the mesh is not 1-D, `length` is out of range, or the documents do not add up to it.
        """
        return cls(Assignment.balanced(length, mesh.size(), documents), mesh)

    @classmethod
    def of_sizes(cls, sizes: Sequence[int], mesh: DeviceMesh) -> Self:
        """Split one document into consecutive runs of the given sizes.

        Args:
            sizes: The number of tokens on each rank.
            mesh: The 1-D mesh of the ranks that share the sequence.

        Returns:
            This rank's layout.

        Raises:
            UserError: If the mesh is not 1-D, or there is not one size for each of its ranks.
        """
        return cls(Assignment.of_sizes(tuple(sizes)), mesh)

    @cached_property
    def positions(self) -> Tensor:
        """int64 `[n]`: the global indices of this rank's tokens, ascending."""
        return self.assignment.positions(self.mesh.get_local_rank())

    @cached_property
    def position_ids(self) -> Tensor:
        """int64 `[n]`: the position of each of this rank's tokens inside its document, as RoPE needs it."""
        return self.positions - self.key_ranges[:, 0]

    @cached_property
    def key_ranges(self) -> Tensor:
        """int32 `[n, 2]`: the range `[start, end)` of global key indices that each of this rank's tokens sees."""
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
        """Select this rank's tokens from a tensor that holds the whole sequence.

        Args:
            tensor: A tensor with `length` tokens in `dim`, on any device.
            dim: The dimension of the tokens.

        Returns:
            A copy with this rank's `n` tokens in `dim`. It is differentiable.

        Raises:
            UserError: If `dim` does not have `length` tokens.
        """
        if tensor.shape[dim] != self.length:
            raise UserError(
                f"The layout has {self.length} tokens, but dimension {dim} of {tuple(tensor.shape)} has "
                f"{tensor.shape[dim]}. Pass the whole sequence, and the dimension that holds it."
            )
        return tensor.index_select(dim, to_device(self.positions, tensor.device))

    def __repr__(self) -> str:
        return f"SequenceLayout(length={self.length}, sizes={self.sizes}, documents={len(self.assignment.documents)})"
