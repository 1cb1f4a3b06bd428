"""The first collective on a role's tensor. Its launch needs only the shards' sizes, so a handoff can start it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Protocol
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from longshard.collectives import Pending, start_all_to_all, start_gather
from longshard.dtensor import Assignment, SequenceLayout, UserError


class Collective(Protocol):
    """A collective on one role's tensor. Collectives that compare equal give equal results.

    Both methods take the layout over the whole CP mesh.
    """

    @property
    def mesh(self) -> DeviceMesh:
        """The 1-D CP mesh."""

    @property
    def seq_dim(self) -> int:
        """The dimension of the tokens."""

    def start(self, shards: Sequence[Tensor], layout: SequenceLayout) -> Pending:
        """Launch the collective on this rank's shards, and return at once."""

    def wait(self, pending: Pending, layout: SequenceLayout) -> Tensor:
        """Wait for the result, and put its tokens in the order of `layout`."""


@dataclass(frozen=True)
class Gather:
    """The collective that gathers keys on every rank, in global token order."""

    mesh: DeviceMesh
    """The 1-D CP mesh."""
    seq_dim: int
    """The dimension of the tokens."""

    def start(self, shards: Sequence[Tensor], layout: SequenceLayout) -> Pending:
        """Call `start_gather` on this rank's shards, and return its `Pending`.

        Args:
            shards: Tensors with this rank's tokens in `seq_dim`.
            layout: Which tokens each CP rank holds.
        """
        return start_gather(shards, layout, self.seq_dim)

    def wait(self, pending: Pending, layout: SequenceLayout) -> Tensor:
        """Wait for the first gathered tensor, and return it in the global order of `layout`.

        Args:
            pending: The result of `start`.
            layout: Which tokens each CP rank holds.
        """
        return pending.wait(layout)[0]


@dataclass(frozen=True)
class UlyssesAllToAll:
    """An all-to-all from tokens to heads within each *Ulysses group* of `degree` adjacent ranks.

    Afterwards a rank has all tokens of its group, for its share of the heads.
    """

    mesh: DeviceMesh
    seq_dim: int
    head_dim: int
    degree: int

    def start(self, shards: Sequence[Tensor], layout: SequenceLayout) -> Pending:
        """Check that the heads can be shared, and launch the all-to-all on the one tensor in `shards`."""
        (shard,) = shards
        if not -shard.ndim <= self.head_dim < shard.ndim:
            raise UserError(f"A tensor of shape {list(shard.shape)} has no head_dim={self.head_dim}.")
        heads = shard.shape[self.head_dim]
        if heads % self.degree:
            raise UserError(
                f"ulysses_degree={self.degree} does not divide {heads} heads. Choose a degree that divides the query's "
                "and the key's heads on each rank; 1 always does."
            )
        return start_all_to_all(shards, self.ulysses_layout(layout), self.seq_dim, self.head_dim)

    def wait(self, pending: Pending, layout: SequenceLayout) -> Tensor:
        """Wait for the group's tokens, and return them in ascending order."""
        return pending.wait(self.ulysses_layout(layout))[0]

    def inverse(self, tensor: Tensor, layout: SequenceLayout) -> Tensor:
        """Run the all-to-all back, from a share of the heads to this rank's tokens."""
        return start_all_to_all(
            [tensor], self.ulysses_layout(layout), self.seq_dim, self.head_dim, reverse=True
        ).wait()[0]

    def ulysses_layout(self, layout: SequenceLayout) -> SequenceLayout:
        """Return the layout of this group's tokens, as a sequence of their own."""
        group_index = self.mesh.get_local_rank() // self.degree
        return SequenceLayout(_regroup(layout.assignment, self.degree, group_index)[0], self.submeshes()["ulysses"])

    def gather_layout(self, layout: SequenceLayout) -> SequenceLayout:
        """Return the layout of the whole sequence, in which each group counts as one rank."""
        group_index = self.mesh.get_local_rank() // self.degree
        return SequenceLayout(_regroup(layout.assignment, self.degree, group_index)[1], self.submeshes()["gather"])

    def submeshes(self) -> dict[str, DeviceMesh]:
        """Return the meshes of this rank's Ulysses group, and of the ranks that it gathers from across the groups.

        The first call makes process groups, so all ranks make it when the style is applied.
        """
        cache = _SUBMESHES.setdefault(self.mesh, {})
        if self.degree not in cache:
            ranks = dist.get_process_group_ranks(self.mesh.get_group())
            group_index, rank_in_group = divmod(self.mesh.get_local_rank(), self.degree)
            members = {
                "gather": ranks[rank_in_group :: self.degree],
                "ulysses": ranks[group_index * self.degree :][: self.degree],
            }
            cache[self.degree] = {
                side: self.mesh if member_ranks == ranks else self._mesh_of(member_ranks)
                for side, member_ranks in members.items()
            }
        return cache[self.degree]

    def _mesh_of(self, ranks: list[int]) -> DeviceMesh:
        # Only the members take part, because a mesh made from a process group does not know the other CP groups.
        backend = dist.get_backend_config(self.mesh.get_group())
        group = dist.new_group(ranks, backend=backend, use_local_synchronization=True)
        return DeviceMesh.from_group(group, self.mesh.device_type)


_SUBMESHES: WeakKeyDictionary[DeviceMesh, dict[int, dict[str, DeviceMesh]]] = WeakKeyDictionary()


@lru_cache(maxsize=8)  # every layer of a model asks for the same one
def _regroup(assignment: Assignment, degree: int, group_index: int) -> tuple[Assignment, Assignment]:
    members = [assignment.sizes[first : first + degree] for first in range(0, len(assignment.sizes), degree)]
    sizes = tuple(map(sum, members))
    tokens = assignment.order.split(sizes)
    inside = Assignment(tokens[group_index].argsort().argsort(), members[group_index], (sizes[group_index],))
    return inside, Assignment(torch.cat([t.sort().values for t in tokens]), sizes, assignment.documents)
