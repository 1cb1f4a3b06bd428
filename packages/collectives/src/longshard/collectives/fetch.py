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
from .machines import group_ranks_together
from .pending import Pending, Tensors, Transfer
from .rows import RowFormat, exchange_rows, gather_rows


def start_fetch(tensors: Sequence[Tensor], plan: FetchPlan, mesh: DeviceMesh, dim: int = 1) -> Pending:
    """Begin to fetch the rows that a plan gives this rank, all tensors' in one collective, and return at once.

    Every rank of the mesh makes the call, with an equal plan, also one that holds or wants nothing.

    Args:
        tensors: Tensors with this rank's rows in `dim`. Their other sizes and their dtypes may differ.
        plan: Which rows each rank holds, and which it wants.
        mesh: The 1-D mesh of the plan's ranks.
        dim: The dimension of the rows.

    Returns:
        A `Pending`, whose `wait()` gives the rows `plan.rows(rank)` of each tensor. A row's gradient is the sum over
        the ranks that fetched it, in fp32 or wider and in a fixed order.

    Raises:
        UserError: If the mesh or a tensor does not have the plan's size.
    """
    return Pending(tensors, _checked_route(tensors, plan, mesh, dim, fetched=False))


@torch.no_grad()
def sum_fetched(tensor: Tensor, plan: FetchPlan, mesh: DeviceMesh, dim: int = 1) -> Tensor:
    """What a fetch's backward does: from each rank's fetched rows to this rank's shard of their sum."""
    return _checked_route([tensor], plan, mesh, dim, fetched=True).send_back([tensor]).result()[0]


class FetchRoute:
    """An all-to-all or an all-gather there; all-to-alls and local sums back.

    Backward is no reduce-scatter: that sums in the gradient's dtype, in no fixed order, and on gloo sends twice the
    bytes.
    """

    name = "gather"

    def __init__(self, group: dist.ProcessGroup, plan: FetchPlan, dim: int) -> None:
        self._group, self._plan, self._dim = group, plan, dim
        self._together = group_ranks_together(group)

    def send(self, tensors: Sequence[Tensor]) -> Transfer:
        rows, maps = RowFormat(tensors, self._dim), self._maps(tensors[0])
        if self._takes_all_gather(maps):
            everything, work = gather_rows(rows.pack(tensors, max(self._plan.held_sizes)), self._group)
            # A gather's plan may change until the wait.
            return Transfer(work, lambda: rows.unpack(everything, order=self._maps(everything).gathered))
        # One buffer: the rows to send, the own rows, and the rows to receive. The last two make up the result.
        sent, received = sum(maps.sent), sum(maps.received)
        buffer = rows.pack(tensors, sent + maps.own + received, order=maps.by_target)
        work = self._exchange(maps, buffer[:sent], maps.sent, buffer[sent + maps.own :], maps.received)
        return Transfer(work, lambda: rows.unpack(buffer[sent:], order=maps.arrived))

    def send_back(self, gradients: Sequence[Tensor]) -> Transfer:
        maps = self._maps(gradients[0])
        if self._takes_all_gather(maps) and 1 < self._together < self._group.size():
            return self._send_back_by_machine(gradients, maps)
        rows, fetched = RowFormat(gradients, self._dim), maps.own + sum(maps.received)
        buffer = rows.pack(gradients, fetched + sum(maps.sent), order=maps.by_source)
        work = self._exchange(maps, buffer[maps.own : fetched], maps.received, buffer[fetched:], maps.sent)

        def add_up() -> Tensors:
            pairs = zip(rows.fields(buffer[fetched:]), rows.fields(buffer[: maps.own]), strict=True)
            places, held = maps.by_target.split([*maps.sent, maps.own]), self._plan.held_sizes[self._group.rank()]
            return tuple(self._sum([*theirs.split(maps.sent), own], places, held) for theirs, own in pairs)

        return Transfer(work, add_up)

    def _send_back_by_machine(self, gradients: Sequence[Tensor], maps: FetchMaps) -> Transfer:
        """Sum within each machine first, so that a row's gradient leaves a machine once, as in a ring.

        Each rank collects its machine's gradients for the ranks that have its local rank. The first hop is waited for
        at once, since it takes only the fast links.
        """
        held, rank, together = self._plan.held_sizes, self._group.rank(), self._together
        ranks, local = len(held), rank % together
        neighbours, peers = range(rank - local, rank - local + together), range(local, ranks, together)
        rows, collected = RowFormat(gradients, self._dim), sum(held[local::together])

        def hop(packed: Tensor, sent: dict[int, int], each: int) -> Transfer:
            splits = [sent.get(r, 0) for r in range(ranks)], [each * (r in sent) for r in range(ranks)]
            arrived, work = exchange_rows(packed, *splits, self._group)
            return Transfer(
                work, lambda: tuple(self._sum(f.tensor_split(len(sent)), None, each) for f in rows.fields(arrived))
            )

        shares = {neighbour: sum(held[neighbour % together :: together]) for neighbour in neighbours}
        sums = hop(rows.scatter(gradients, sum(held), maps.by_local_rank), shares, collected).result()
        return hop(rows.pack(sums, collected), {peer: held[peer] for peer in peers}, held[rank])

    def _sum(self, parts: Sequence[Tensor], places: Sequence[Tensor] | None, held: int) -> Tensor:
        """Add up parts `[rows, ...]`. One with fewer rows than the shard goes to its `places`."""
        dtype = parts[0].dtype
        wide = torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype
        total = parts[0].new_zeros(held, *parts[0].shape[1:], dtype=wide)
        # A part at a time: none names a row twice, so even atomic additions have a fixed order.
        for number, part in enumerate(parts):
            if places is None or len(part) == held:
                total += part
            elif len(part):
                total.index_add_(0, places[number], part.to(wide))
        return total.to(dtype).movedim(0, self._dim).contiguous()

    def _exchange(
        self, maps: FetchMaps, mine: Tensor, sent: list[int], theirs: Tensor, received: list[int]
    ) -> dist.Work | None:
        return exchange_rows(mine, sent, received, self._group, out=theirs)[1] if maps.travels else None

    def _takes_all_gather(self, maps: FetchMaps) -> bool:
        return maps.takes_all_gather

    def _maps(self, like: Tensor) -> FetchMaps:
        return fetch_maps(self._plan, self._group.rank(), self._together, like.device)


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
