"""Fetch the rows that a plan names, and sum their gradients back to the ranks that hold them."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from longshard.dtensor import UserError

from .arguments import check_list
from .fetch_maps import FetchMaps, fetch_maps
from .fetch_plan import FetchPlan
from .machines import local_size_of
from .pending import Pending, Tensors, Transfer
from .rows import RowFormat, exchange_rows, gather_rows


def start_fetch(tensors: Sequence[Tensor], plan: FetchPlan, mesh: DeviceMesh, dim: int = 1) -> Pending:
    """Start to fetch the rows that a plan gives this rank, and return at once.

    All tensors go in one collective. Every rank of the mesh must make this call with an equal plan, even a rank that
    holds or wants no rows.

    Args:
        tensors: Tensors with this rank's `plan.held_sizes[rank]` rows in `dim`. Their other sizes and their dtypes may
            differ.
        plan: Which rows each rank holds, and which it wants.
        mesh: The 1-D mesh of the plan's ranks.
        dim: The dimension of the rows.

    Returns:
        A `Pending`. Its `wait()` returns the rows `plan.rows(rank)` of each tensor. A row's gradient is summed over the
        ranks that fetched it, in fp32 or wider and in a fixed order.

    Raises:
        UserError: If the mesh or a tensor does not have the plan's size.
    """
    return Pending(tensors, _checked_route(tensors, plan, mesh, dim, fetched=False))


@torch.no_grad()
def sum_fetched(tensor: Tensor, plan: FetchPlan, mesh: DeviceMesh, dim: int = 1) -> Tensor:
    """Sum fetched rows back to the ranks that hold them, as the backward of `start_fetch` does.

    It is blocking and not differentiable. Every rank of the mesh must make this call.

    Args:
        tensor: A tensor with this rank's `plan.sizes[rank]` fetched rows in `dim`.
        plan: The plan of the fetch.
        mesh: The 1-D mesh of the plan's ranks.
        dim: The dimension of the rows.

    Returns:
        The sum over the ranks, for the `plan.held_sizes[rank]` rows that this rank holds.

    Raises:
        UserError: If the mesh or the tensor does not have the plan's size.
    """
    return _checked_route([tensor], plan, mesh, dim, fetched=True).send_backward([tensor]).result()[0]


class FetchRoute:
    """The `Route` of a fetch: an all-to-all or an all-gather in forward, and all-to-alls and local sums in backward.

    Backward does not use a reduce-scatter. That would accumulate in the gradient's dtype and in no fixed order, and on
    gloo it sends twice the bytes.
    """

    name = "gather"

    def __init__(self, group: dist.ProcessGroup, plan: FetchPlan, dim: int) -> None:
        self._group, self._plan, self._dim = group, plan, dim
        self._local_size = local_size_of(group)

    def send(self, tensors: Sequence[Tensor]) -> Transfer:
        """Launch the fetch of these shards' rows."""
        rows, maps = RowFormat(tensors, self._dim), self._maps(tensors[0])
        if self._takes_all_gather(maps):
            all_rows, work = gather_rows(rows.pack(tensors, max(self._plan.held_sizes)), self._group)
            # A gather's plan may change until the wait.
            return Transfer(work, lambda: rows.unpack(all_rows, order=self._maps(all_rows).gathered))
        # One buffer holds the rows to send, this rank's own rows, and the rows to receive. The last two are the result.
        sent, received = sum(maps.sent), sum(maps.received)
        buffer = rows.pack(tensors, sent + maps.own + received, order=maps.by_target)
        work = self._exchange(maps, buffer[:sent], maps.sent, buffer[sent + maps.own :], maps.received)
        return Transfer(work, lambda: rows.unpack(buffer[sent:], order=maps.arrived))

    def send_backward(self, gradients: Sequence[Tensor]) -> Transfer:
        """Launch the exchange that sums the fetched rows' gradients on the ranks that hold the rows."""
        maps = self._maps(gradients[0])
        if self._takes_all_gather(maps) and 1 < self._local_size < self._group.size():
            return self._send_backward_by_machine(gradients, maps)
        rows, fetched = RowFormat(gradients, self._dim), maps.own + sum(maps.received)
        buffer = rows.pack(gradients, fetched + sum(maps.sent), order=maps.by_source)
        work = self._exchange(maps, buffer[maps.own : fetched], maps.received, buffer[fetched:], maps.sent)

        def add_up() -> Tensors:
            pairs = zip(rows.fields(buffer[fetched:]), rows.fields(buffer[: maps.own]), strict=True)
            indices, held = maps.by_target.split([*maps.sent, maps.own]), self._plan.held_sizes[self._group.rank()]
            return tuple(self._sum([*remote.split(maps.sent), own], indices, held) for remote, own in pairs)

        return Transfer(work, add_up)

    def _send_backward_by_machine(self, gradients: Sequence[Tensor], maps: FetchMaps) -> Transfer:
        """Sum within each machine first, so that a row's gradient leaves a machine once, as in a ring.

        Each rank collects its machine's gradients for the ranks that have its local rank. The first all-to-all is
        awaited at once, since it uses only the fast links inside a machine.
        """
        held, rank, local_size = self._plan.held_sizes, self._group.rank(), self._local_size
        ranks, local_rank = len(held), rank % local_size
        same_machine = range(rank - local_rank, rank - local_rank + local_size)
        same_local_rank = range(local_rank, ranks, local_size)
        rows, collected = RowFormat(gradients, self._dim), sum(held[local_rank::local_size])

        def start_sum(packed: Tensor, sent: dict[int, int], rows_each: int) -> Transfer:
            splits = [sent.get(r, 0) for r in range(ranks)], [rows_each * (r in sent) for r in range(ranks)]
            arrived, work = exchange_rows(packed, *splits, self._group)
            return Transfer(
                work, lambda: tuple(self._sum(f.tensor_split(len(sent)), None, rows_each) for f in rows.fields(arrived))
            )

        shares = {other: sum(held[other % local_size :: local_size]) for other in same_machine}
        sums = start_sum(rows.scatter(gradients, sum(held), maps.by_local_rank), shares, collected).result()
        return start_sum(rows.pack(sums, collected), {peer: held[peer] for peer in same_local_rank}, held[rank])

    def _sum(self, parts: Sequence[Tensor], indices: Sequence[Tensor] | None, held: int) -> Tensor:
        """Add up parts `[rows, ...]`. A part with fewer rows than the shard is added at its `indices`."""
        dtype = parts[0].dtype
        acc_dtype = torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype
        total = parts[0].new_zeros(held, *parts[0].shape[1:], dtype=acc_dtype)
        # No part names a row twice, so adding one part at a time fixes the order even of atomic additions.
        for number, part in enumerate(parts):
            if indices is None or len(part) == held:
                total += part
            elif len(part):
                total.index_add_(0, indices[number], part.to(acc_dtype))
        return total.to(dtype).movedim(0, self._dim).contiguous()

    def _exchange(
        self, maps: FetchMaps, outgoing: Tensor, sent: list[int], incoming: Tensor, received: list[int]
    ) -> dist.Work | None:
        return exchange_rows(outgoing, sent, received, self._group, out=incoming)[1] if maps.needs_collective else None

    def _takes_all_gather(self, maps: FetchMaps) -> bool:
        return maps.takes_all_gather

    def _maps(self, like: Tensor) -> FetchMaps:
        return fetch_maps(self._plan, self._group.rank(), self._local_size, like.device)


def _checked_route(
    tensors: Sequence[Tensor], plan: FetchPlan, mesh: DeviceMesh, dim: int, *, fetched: bool
) -> FetchRoute:
    if not isinstance(plan, FetchPlan):
        raise UserError(f"The plan must be a FetchPlan, not a {type(plan).__name__}.")
    if not isinstance(mesh, DeviceMesh) or mesh.shape != (len(plan.sizes),):
        raise UserError(f"The plan needs a 1-D mesh of {len(plan.sizes)} ranks, such as layout.mesh, not {mesh}.")
    check_list(tensors, dim)
    group = mesh.get_group()
    rows = (plan.sizes if fetched else plan.held_sizes)[group.rank()]
    for tensor in tensors:
        if tensor.shape[dim] != rows:
            raise UserError(
                f"By the plan, this rank {'fetches' if fetched else 'holds'} {rows} rows, but dimension {dim} of "
                f"{tuple(tensor.shape)} has {tensor.shape[dim]}."
            )
    return FetchRoute(group, plan, dim)
