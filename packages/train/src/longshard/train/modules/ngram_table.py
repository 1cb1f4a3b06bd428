"""A table of n-gram embeddings, which is sharded by rows over all ranks and never gathered. Its lookups travel."""

from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.autograd.function import FunctionCtx, once_differentiable
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard
from torch.nn.functional import embedding

from longshard.collectives import incoming_splits, start_exchange
from longshard.dtensor import mesh_device
from longshard.fully_shard import load_into_param, local_part
from longshard.fully_shard.internal import sharded_like
from longshard.kernels.backend import accumulation_dtype


def shard_table(table: nn.Embedding, mesh: DeviceMesh, *, on_host: bool) -> None:
    """Keep only this rank's rows of the table, and make it fetch the others' when it is called on every rank."""
    whole, size = table.weight.detach(), _shard_rows(table.weight, mesh)
    own = whole[mesh.get_local_rank() * size :][:size]
    shards = DTensor.from_local(own.to("meta"), mesh, [Shard(0)], shape=whole.shape, stride=whole.stride())
    table.weight = nn.Parameter(shards, table.weight.requires_grad)
    if not whole.is_meta:
        load_into_param(table.weight, own.to("cpu" if on_host else mesh_device(mesh), copy=True))
    vars(table)["forward"] = lambda rows: _look_up(cast(DTensor, table.weight), rows)


def _shard_rows(weight: Tensor, mesh: DeviceMesh) -> int:
    return -(-len(weight) // mesh.size())


def _look_up(weight: DTensor, rows: Tensor) -> Tensor:
    """Return `weight[rows]`. Each distinct row travels once, in the dtype of the shards."""
    mesh = weight.device_mesh
    size, group = _shard_rows(weight, mesh), mesh.get_group()
    distinct, places = rows.unique(return_inverse=True)  # ascending, and so grouped by their ranks
    asked = torch.bincount(distinct // size, minlength=mesh.size()).tolist()
    served = incoming_splits([distinct], asked, group)
    (wanted,) = start_exchange([distinct % size], asked, served, group).wait()
    (found,) = start_exchange([_OwnRows.apply(weight, wanted)], served, asked, group).wait()  # type: ignore[no-untyped-call]
    return embedding(places, found)


class _Context(FunctionCtx):
    saved_tensors: tuple[Tensor, ...]
    weight: Any


class _OwnRows(torch.autograd.Function):
    """Reads rows of this rank's shard, which may be on the host. Its gradient is complete, and needs no reduction."""

    @staticmethod
    def forward(ctx: _Context, weight: DTensor, rows: Tensor) -> Tensor:
        ctx.weight, shard = weight, local_part(weight)
        ctx.save_for_backward(rows)
        return shard.index_select(0, rows.to(shard.device)).to(rows.device)

    @staticmethod
    @once_differentiable
    def backward(ctx: _Context, d_rows: Tensor) -> tuple[Tensor, None]:
        (rows,), shard = ctx.saved_tensors, local_part(ctx.weight)
        sums = torch.zeros_like(shard, dtype=accumulation_dtype(shard))
        sums.index_put_((rows.to(shard.device),), d_rows.to(sums), accumulate=True)
        return sharded_like(ctx.weight, sums.to(shard.dtype)), None
