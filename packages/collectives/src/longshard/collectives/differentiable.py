"""Differentiable collectives on any process group. They are blocking: each returns its result."""

from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import FunctionCtx, once_differentiable

from longshard.dtensor import Assignment, UserError, chunk_sizes

from .agreement import agree, describe
from .arguments import group_or_world, missing_dim
from .exchange import start_exchange
from .gather import GatherRoute
from .pending import Pending

_Collective = Callable[[Tensor], Tensor]


def differentiable_all_gather_concat(tensor: Tensor, group: dist.ProcessGroup | None, dim: int = 0) -> Tensor:
    """Concatenate the ranks' tensors. A shard's gradient is summed over the ranks.

    Args:
        tensor: This rank's shard. Its size in `dim` may differ between ranks.
        group: The process group. Every rank in it must make this call. `None` means all ranks.
        dim: The dimension to concatenate along.

    Returns:
        All shards, in rank order.

    Raises:
        UserError: On every rank, if the ranks' shapes or dtypes differ outside `dim`.
    """
    group = group_or_world(group)
    problem = missing_dim(tensor, dim)
    facts = {"the call": f"all_gather_concat(dim={dim})", **describe("the tensor", tensor, dim)}
    (sizes,) = agree(group, facts, [0 if problem else tensor.shape[dim]], problem)
    return Pending([tensor], GatherRoute(group, Assignment.of_sizes(sizes), dim)).wait()[0]


def differentiable_reduce_scatter(tensor: Tensor, group: dist.ProcessGroup | None, dim: int = 0) -> Tensor:
    """Sum the ranks' tensors in fp32 or wider, and keep this rank's chunk.

    Args:
        tensor: This rank's input, with the same shape on all ranks.
        group: The process group. Every rank in it must make this call. `None` means all ranks.
        dim: The dimension to cut, as `torch.chunk` does.

    Returns:
        This rank's chunk of the sum.

    Raises:
        UserError: On every rank, if the ranks' shapes or dtypes differ.
    """
    group = group_or_world(group)
    facts = {"the call": f"reduce_scatter(dim={dim})", **describe("the tensor", tensor)}
    agree(group, facts, problem=missing_dim(tensor, dim))
    route = GatherRoute(group, Assignment.of_sizes(chunk_sizes(tensor.shape[dim], group.size())), dim)
    return _with_backward(
        tensor, lambda whole: route.send_backward([whole]).result()[0], lambda part: route.send([part]).result()[0]
    )


def differentiable_all_to_all_single(
    tensor: Tensor,
    input_splits: Sequence[int] | None,
    output_splits: Sequence[int] | None,
    group: dist.ProcessGroup | None,
) -> Tensor:
    """Send some rows to every rank, and receive some from each. Backward sends the gradients the other way.

    Args:
        tensor: `[sum(input_splits), ...]`, with the rows for rank 0 first.
        input_splits: How many rows go to each rank. `None` means equal parts.
        output_splits: How many rows come from each rank. `None` means equal parts.
        group: The process group. Every rank in it must make this call. `None` means all ranks.

    Returns:
        `[sum(output_splits), ...]`, with the rows from rank 0 first.

    Raises:
        UserError: On every rank, if the ranks' splits, row shapes or dtypes do not match.
    """
    group = group_or_world(group)
    ranks, rows = group.size(), len(tensor) if tensor.ndim else -1
    equal = [rows // ranks] * ranks
    sent, received = (equal if splits is None else [int(n) for n in splits] for splits in (input_splits, output_splits))
    problem = None
    if len(sent) != ranks or len(received) != ranks or sum(sent) != rows or min(sent) < 0:
        problem = f"The splits {sent} and {received} must each have {ranks} sizes, and the first add up to {rows} rows."
    facts = {"the call": "all_to_all_single", **describe("the tensor", tensor, 0)}
    table = agree(group, facts, [*sent, *received], problem)
    for target, (arriving, expected) in enumerate(zip(table[:ranks], zip(*table[ranks:], strict=True), strict=True)):
        if arriving != expected:
            raise UserError(
                f"The ranks send {list(arriving)} rows to rank {target} of the group, but its output_splits are "
                f"{list(expected)}. Make them equal."
            )
    return start_exchange([tensor], sent, received, group).wait()[0]


def p2p_exchange(tensor: Tensor, peer_rank: int, group: dist.ProcessGroup | None = None) -> Tensor:
    """Swap tensors with one other rank. Only these two ranks take part.

    Args:
        tensor: This rank's tensor, with the same shape and dtype on both ranks.
        peer_rank: The other rank, counted within the group.
        group: The group that both belong to. `None` means all ranks.

    Returns:
        The other rank's tensor. Backward swaps the gradients.

    Raises:
        UserError: If the peer is not in the group, or its tensor has another shape or dtype.
    """
    group = group_or_world(group)
    if not 0 <= peer_rank < group.size():
        raise UserError(f"peer_rank counts within the group, so it must be under {group.size()}, not {peer_rank}.")
    if peer_rank == group.rank():
        return tensor.clone()

    def swap(local: Tensor) -> Tensor:
        local = local.contiguous()
        remote = torch.empty_like(local)
        pairs = ((dist.isend, local), (dist.irecv, remote))
        for work in dist.batch_isend_irecv([dist.P2POp(op, t, group=group, group_peer=peer_rank) for op, t in pairs]):
            work.wait()
        return remote

    # `agree` needs every rank of the group, so the two ranks compare their tensors with a swap of their own.
    facts = ", ".join(f"{name}: {fact}" for name, fact in describe("the tensor", tensor).items())
    description = torch.tensor(list(facts.encode().ljust(256)[:256]), dtype=torch.uint8, device=tensor.device)
    if (remote := bytes(swap(description).tolist()).decode().rstrip()) != facts[:256]:
        raise UserError(f"p2p_exchange needs the same kind of tensor on both ranks. Here, {facts}. There, {remote}.")
    return _with_backward(tensor, swap, swap)


def _with_backward(tensor: Tensor, forward_fn: _Collective, backward_fn: _Collective) -> Tensor:
    output: Tensor = _LinearCollective.apply(tensor, forward_fn, backward_fn)  # type: ignore[no-untyped-call]
    return output


class _Context(FunctionCtx):
    backward_fn: _Collective


class _LinearCollective(torch.autograd.Function):
    @staticmethod
    def forward(ctx: _Context, tensor: Tensor, forward_fn: _Collective, backward_fn: _Collective) -> Tensor:
        ctx.backward_fn = backward_fn
        return forward_fn(tensor).detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: _Context, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.backward_fn(gradient), None, None
