"""Gather a sequence into global order: the fetch in which every rank wants every token."""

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
    """Begin to gather this rank's shards, all in one collective, and return at once.

    Args:
        tensors: Tensors with this rank's tokens in `dim`. Their other sizes and their dtypes may differ.
        layout: Which tokens each rank holds.
        dim: The dimension of the tokens.

    Returns:
        A `Pending`, whose `wait()` gives the whole tensors in global token order. A shard's gradient is the sum over
        all ranks.

    Raises:
        UserError: If a tensor does not have the layout's number of tokens.
    """
    check_tokens(tensors, dim, layout)
    return Pending(tensors, GatherRoute(layout.mesh.get_group(), layout.assignment, dim))


@torch.no_grad()
def sum_to_shard(tensor: Tensor, layout: SequenceLayout, dim: int = 1) -> Tensor:
    """What a gather's backward does: this rank's tokens of the sum over ranks of a whole sequence."""
    check_tokens([tensor], dim, layout, whole=True)
    return GatherRoute(layout.mesh.get_group(), layout.assignment, dim).send_back([tensor]).result()[0]


class GatherRoute(FetchRoute):
    """Always an all-gather. That needs only the shards' sizes, so `assignment` may change until the wait."""

    def __init__(self, group: dist.ProcessGroup, assignment: Assignment, dim: int) -> None:
        super().__init__(group, _everything(assignment), dim)
        self._assignment = assignment

    @property
    def assignment(self) -> Assignment:
        return self._assignment

    @assignment.setter
    def assignment(self, assignment: Assignment) -> None:
        self._assignment, self._plan = assignment, _everything(assignment)

    def _takes_all_gather(self, maps: FetchMaps) -> bool:
        return True


_PLANS: WeakKeyDictionary[Assignment, FetchPlan] = WeakKeyDictionary()


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _everything(assignment: Assignment) -> FetchPlan:
    if assignment not in _PLANS:
        _PLANS[assignment] = FetchPlan(assignment.runs, [[(0, len(assignment.order))]] * len(assignment.sizes))
    return _PLANS[assignment]
