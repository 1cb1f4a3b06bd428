"""An all-to-all with a different number of rows for each rank, as tokens need on the way to their experts."""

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
    """Ask the other ranks how many rows they will send to this one. It is one small exchange between the hosts.

    Args:
        tensors: The tensors to be sent, each `[sum(splits), ...]`.
        splits: The number of rows that this rank has for each rank.
        group: The process group. Every rank in it must make this call. `None` means all ranks.

    Returns:
        The number of rows that each rank has for this one, which `start_exchange` takes as `output_splits`.

    Raises:
        UserError: On every rank, if a rank's splits do not fit its tensors, or the ranks' row shapes or dtypes differ.
    """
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
    """Start to send some rows of each tensor to every rank, and return at once.

    All tensors go in one collective. The call does not compare the ranks' splits, since it would have to wait for them.
    Take `output_splits` from `incoming_splits`, or swap the splits of an earlier exchange.

    Args:
        tensors: Tensors `[sum(input_splits), ...]`, with the rows for rank 0 first. Their dtypes may differ.
        input_splits: The number of rows that go to each rank.
        output_splits: The number of rows that come from each rank.
        group: The process group. Every rank in it must make this call. `None` means all ranks.

    Returns:
        A `Pending`. Its `wait()` returns tensors `[sum(output_splits), ...]`, with the rows from rank 0 first.

    Raises:
        UserError: If the splits do not fit the tensors or the size of the group.
    """
    group = group_or_world(group)
    check_list(tensors, 0)
    if problem := _problem(tensors, input_splits, group):
        raise UserError(problem)
    own = input_splits[group.rank()]
    if len(output_splits) != group.size() or min(output_splits) < 0 or output_splits[group.rank()] != own:
        raise UserError(f"output_splits must be {group.size()} sizes, with {own} for this rank, not {output_splits}.")
    return Pending(tensors, _ExchangeRoute(group, input_splits, output_splits))


def send_rows(
    tensors: Sequence[Tensor],
    sent: Sequence[int],
    received: Sequence[int],
    group: dist.ProcessGroup,
    order: Tensor | None = None,
) -> Transfer:
    """Like `start_exchange`, without checks or gradients. With an `order`, it sends the rows `tensor[order]`."""
    rows = RowFormat(tensors, 0)
    received_rows, work = exchange_rows(rows.pack(tensors, sum(sent), order=order), sent, received, group)
    return Transfer(work, lambda: rows.unpack(received_rows))


def _problem(tensors: Sequence[Tensor], splits: Sequence[int], group: dist.ProcessGroup) -> str | None:
    rows = [len(tensor) for tensor in tensors]
    if len(splits) == group.size() and min(splits) >= 0 and set(rows) == {sum(splits)}:
        return None
    return f"The splits {list(splits)} must be {group.size()} sizes that add up to each tensor's rows, {rows}."


@dataclass
class _ExchangeRoute:
    group: dist.ProcessGroup
    sent: Sequence[int]
    received: Sequence[int]
    name: str = "exchange"

    def send(self, tensors: Sequence[Tensor]) -> Transfer:
        return send_rows(tensors, self.sent, self.received, self.group)

    def send_backward(self, gradients: Sequence[Tensor]) -> Transfer:
        return send_rows(gradients, self.received, self.sent, self.group)
