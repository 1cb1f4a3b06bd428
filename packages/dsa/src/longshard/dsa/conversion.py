"""What a DSA module sees of its inputs, and what its caller gets of its outputs."""

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from longshard.collectives import sum_to_shard
from longshard.context_parallel import CallContext, Operand, summing_gradient
from longshard.dtensor import SequenceLayout, UserError, as_dtensor, lift, lower


def lifted(context: CallContext, tensors: dict[str, Tensor], cp: DeviceMesh) -> dict[str, Tensor]:
    """DTensors; with a layout, plain tensors, since `Shard` cannot describe its order."""
    # A value that is the key stays one tensor with it, so that the operators read it once.
    done: dict[int, Tensor] = {}
    for name, tensor in tensors.items():
        operand = context.operands[name]
        if id(tensor) in done:
            continue
        if context.layout is None:
            length = None if operand.role.key_side else sum(operand.sizes)
            done[id(tensor)] = lift(tensor, cp, operand.seq_dim, length, operand.tp)
        else:
            done[id(tensor)] = summing_gradient(operand, tensor, context.query)
    return {name: done[id(tensor)] for name, tensor in tensors.items()}


def returned(tensor: DTensor, context: CallContext, local: bool) -> Tensor:
    """An output as a local tensor; else back on the TP mesh, if the inputs came from one."""
    if local:
        return tensor.redistribute(
            placements=[Replicate() if p.is_partial() else p for p in tensor.placements]
        ).to_local()
    tp = context.query.tp
    return lower(tensor, tp.mesh) if tp and tensor.device_mesh.ndim == 2 else tensor


def total_loss(loss: object, cp: DeviceMesh) -> Tensor:
    """The total over ranks. Every rank goes on to backpropagate it, and it counts once."""
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        raise UserError(
            "A loss module must return a scalar, (loss, ...), or (d_query_index, d_key_index, d_weights, loss, ...)."
        )
    whole = loss if isinstance(loss, DTensor) else as_dtensor(loss, cp, [Partial()], loss.shape)
    # Not a view: `loss += other` on one would drop the hook that FSDP puts on a module's output.
    return whole.full_tensor(grad_placements=[Replicate()] * whole.device_mesh.ndim).clone()


@torch.no_grad()
def shard_gradient(gradient: Tensor, operand: Operand, layout: SequenceLayout) -> Tensor:
    """A gradient that a loss module computed itself, in the shape of this rank's input."""
    is_part = operand.role.key_side
    if isinstance(gradient, DTensor):
        # A vendor's wrapper labels d_key_index like the key, `Replicate`, although it is only this rank's part.
        is_part = is_part and not gradient.placements[0].is_shard()
        along_cp = gradient.placements[0] if is_part else Shard(operand.seq_dim)
        others = [Replicate()] * (gradient.device_mesh.ndim - 1)
        gradient = gradient.redistribute(placements=[along_cp, *others]).to_local()
    if is_part:
        gradient = sum_to_shard(gradient, layout, operand.seq_dim)
    if operand.tp and operand.arrived and operand.arrived.placement.is_shard():
        gradient = operand.tp.wrap(gradient).redistribute(placements=[operand.arrived.placement]).to_local()
    return gradient
