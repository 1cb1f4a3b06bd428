"""Send each rank its own rows, as tokens go to their experts."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch.distributed as dist
from torch import Tensor

from longshard.dtensor import UserError

from .agreement import agree, describe
from .arguments import check_list, group_or_world
from .pending import Pending, Transfer
from .rows import RowFormat, exchange_rows


def incoming_splits(tensors: Sequence[Tensor], splits: Sequence[int], group: dist.ProcessGroup | None) -> list[int]:
    """How many rows each rank has for this one, if this one has `splits[r]` for rank `r`. The hosts meet for it."""
    group = group_or_world(group)
    check_list(tensors, 0)
    facts: dict[str, object] = {"the call": "incoming_splits"}
    for number, tensor in enumerate(tensors):
        facts |= describe(f"tensor {number}", tensor, 0)
    return list(agree(group, facts, splits, _problem(tensors, splits, group))[group.rank()])


def start_exchange(
    tensors: Sequence[Tensor],
    input_splits: Sequence[int],
    output_splits: Sequence[int],
    group: dist.ProcessGroup | None,
) -> Pending:
    """Begin to send `input_splits[r]` rows of each tensor to rank `r`, and to receive `output_splits[r]` from it.

    All tensors travel in one collective, and the call returns at once. So it cannot compare the ranks' splits: take
    them from `incoming_splits`, or swap those of an earlier exchange.
    """
    group = group_or_world(group)
    check_list(tensors, 0)
    if problem := _problem(tensors, input_splits, group):
        raise UserError(problem)
    own = input_splits[group.rank()]
    if len(output_splits) != group.size() or min(output_splits) < 0 or output_splits[group.rank()] != own:
        raise UserError(f"output_splits must be {group.size()} sizes, with {own} for this rank, not {output_splits}.")
    return Pending(tensors, _Route(group, input_splits, output_splits))


def send_rows(
    tensors: Sequence[Tensor],
    sent: Sequence[int],
    received: Sequence[int],
    group: dist.ProcessGroup,
    order: Tensor | None = None,
) -> Transfer:
    """`start_exchange` without its checks or gradients. With an `order`, the rows to send are `tensor[order]`."""
    rows = RowFormat(tensors, 0)
    arrived, work = exchange_rows(rows.pack(tensors, sum(sent), order=order), sent, received, group)
    return Transfer(work, lambda: rows.unpack(arrived))


def _problem(tensors: Sequence[Tensor], splits: Sequence[int], group: dist.ProcessGroup) -> str | None:
    rows = [len(tensor) for tensor in tensors]
    if len(splits) == group.size() and min(splits) >= 0 and set(rows) == {sum(splits)}:
        return None
    return f"The splits {list(splits)} must be {group.size()} sizes that add up to each tensor's rows, {rows}."


@dataclass
class _Route:
    group: dist.ProcessGroup
    sent: Sequence[int]
    received: Sequence[int]
    name: str = "exchange"

    def send(self, tensors: Sequence[Tensor]) -> Transfer:
        return send_rows(tensors, self.sent, self.received, self.group)

    def send_back(self, gradients: Sequence[Tensor]) -> Transfer:
        return send_rows(gradients, self.received, self.sent, self.group)
