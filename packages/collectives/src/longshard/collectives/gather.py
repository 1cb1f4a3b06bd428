"""Gather a sequence into global token order. This is the fetch in which every rank wants every token."""

from collections.abc import Sequence
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor

from longshard.dtensor import Assignment, SequenceLayout

from .arguments import check_tokens
from .fetch import FetchRoute
from .fetch_maps import FetchMaps
from .fetch_plan import FetchPlan
from .pending import Pending


def start_gather(tensors: Sequence[Tensor], layout: SequenceLayout, dim: int = 1) -> Pending:
    """Start to gather all tokens on every rank, and return at once.

    All tensors go in one collective. Every rank of the layout's mesh must make this call.

    Args:
        tensors: Tensors with this rank's tokens in `dim`, such as `[B, n, ...]`. Their other sizes and their dtypes may
            differ.
        layout: Which tokens each rank holds.
        dim: The dimension of the tokens.

    Returns:
        A `Pending`. Its `wait()` returns the whole tensors in global token order, such as `[B, length, ...]`. A shard's
        gradient is summed over all ranks.

    Raises:
        UserError: If a tensor does not have the layout's number of tokens.
    """
    check_tokens(tensors, dim, layout)
    return Pending(tensors, GatherRoute(layout.mesh.get_group(), layout.assignment, dim))


@torch.no_grad()
def sum_to_shard(tensor: Tensor, layout: SequenceLayout, dim: int = 1) -> Tensor:
    """Sum a whole sequence over the ranks and keep this rank's tokens, as the backward of `start_gather` does.

    It is blocking and not differentiable. Every rank of the layout's mesh must make this call.

    Args:
        tensor: A tensor with all `layout.length` tokens in `dim`.
        layout: Which tokens each rank holds.
        dim: The dimension of the tokens.

    Returns:
        The sum, with this rank's tokens in `dim`.

    Raises:
        UserError: If the tensor does not have the layout's number of tokens.
    """
    check_tokens([tensor], dim, layout, whole=True)
    return GatherRoute(layout.mesh.get_group(), layout.assignment, dim).send_backward([tensor]).result()[0]


class GatherRoute(FetchRoute):
    """A fetch that is always an all-gather. Its launch needs only the shards' sizes, and not their order."""

    def __init__(self, group: dist.ProcessGroup, assignment: Assignment, dim: int) -> None:
        super().__init__(group, _plan_for_all_rows(assignment), dim)
        self._assignment = assignment

    @property
    def assignment(self) -> Assignment:
        """The order of the tokens. It may be replaced until the wait, by one with the same sizes."""
        return self._assignment

    @assignment.setter
    def assignment(self, assignment: Assignment) -> None:
        self._assignment, self._plan = assignment, _plan_for_all_rows(assignment)

    def _takes_all_gather(self, maps: FetchMaps) -> bool:
        return True


_PLANS: WeakKeyDictionary[Assignment, FetchPlan] = WeakKeyDictionary()


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _plan_for_all_rows(assignment: Assignment) -> FetchPlan:
    if assignment not in _PLANS:
        _PLANS[assignment] = FetchPlan(assignment.runs, [[(0, len(assignment.order))]] * len(assignment.sizes))
    return _PLANS[assignment]
