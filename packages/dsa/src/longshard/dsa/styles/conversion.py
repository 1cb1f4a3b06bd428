"""Convert a DSA module's inputs to what it receives, and its outputs to what its caller gets."""

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from longshard.collectives import sum_to_shard
from longshard.context_parallel import CallContext, Operand, sum_gradient_over_tp
from longshard.dtensor import SequenceLayout, UserError, as_dtensor, lift, lower


def module_inputs(context: CallContext, tensors: dict[str, Tensor], cp: DeviceMesh) -> dict[str, Tensor]:
    """Wrap the roles as DTensors. With a layout they stay plain, since `Shard` cannot describe its order."""
    # If the value and the key are one tensor, they stay one, so that the operators read it once.
    converted: dict[int, Tensor] = {}
    for name, tensor in tensors.items():
        operand = context.operands[name]
        if id(tensor) in converted:
            continue
        if context.layout is None:
            length = None if operand.role.key_side else sum(operand.sizes)
            converted[id(tensor)] = lift(tensor, cp, operand.seq_dim, length, operand.tp)
        else:
            converted[id(tensor)] = sum_gradient_over_tp(operand, tensor, context.query)
    return {name: converted[id(tensor)] for name, tensor in tensors.items()}


def caller_output(tensor: DTensor, context: CallContext, local: bool) -> Tensor:
    """Convert an output to a local tensor, or else move it back to the TP mesh if the inputs came from one."""
    if local:
        return tensor.redistribute(
            placements=[Replicate() if p.is_partial() else p for p in tensor.placements]
        ).to_local()
    tp = context.query.tp
    return lower(tensor, tp.mesh) if tp and tensor.device_mesh.ndim == 2 else tensor


def total_loss(loss: object, cp: DeviceMesh) -> Tensor:
    """Sum the loss over the ranks. Every rank then calls backward on the total, which counts only once."""
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        raise UserError(
            "A loss module must return a scalar, (loss, ...), or (d_query_index, d_key_index, d_weights, loss, ...)."
        )
    whole = loss if isinstance(loss, DTensor) else as_dtensor(loss, cp, [Partial()], loss.shape)
    # Clone it: `loss += other` on a view would drop the hook that FSDP puts on a module's output.
    return whole.full_tensor(grad_placements=[Replicate()] * whole.device_mesh.ndim).clone()


@torch.no_grad()
def shard_gradient(gradient: Tensor, operand: Operand, layout: SequenceLayout) -> Tensor:
    """Convert a gradient that a loss module has computed itself to the shape of this rank's input."""
    is_partial_sum = operand.role.key_side
    if isinstance(gradient, DTensor):
        # A vendor's wrapper labels d_key_index like the key, `Replicate`, although it is only this rank's part.
        is_partial_sum = is_partial_sum and not gradient.placements[0].is_shard()
        along_cp = gradient.placements[0] if is_partial_sum else Shard(operand.seq_dim)
        others = [Replicate()] * (gradient.device_mesh.ndim - 1)
        gradient = gradient.redistribute(placements=[along_cp, *others]).to_local()
    if is_partial_sum:
        gradient = sum_to_shard(gradient, layout, operand.seq_dim)
    if operand.tp and operand.input_tp and operand.input_tp.placement.is_shard():
        gradient = operand.tp.wrap(gradient).redistribute(placements=[operand.input_tp.placement]).to_local()
    return gradient
