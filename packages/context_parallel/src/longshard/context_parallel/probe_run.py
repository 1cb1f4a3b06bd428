"""Call a module on a probe's tokens, either on the shard that its style gives this rank or on all of them."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from longshard.dtensor import SequenceLayout, as_dtensor, concatenate_meshes, lift

from .comparison import one_rank_layout, one_rank_mesh
from .context import CallContext
from .heads import ALL_HEADS
from .isolation import WithoutDropout, isolated, vary_constant_parameters
from .operands import Operand

if TYPE_CHECKING:
    from .boundary import Boundary


@dataclass
class RunOutput:
    """The outputs of one run that a probe compares."""

    tensors: list[Tensor] = field(default_factory=list)
    loss: Tensor | None = None
    error: str | None = None
    """The exception that the module raised, if it did."""
    min_float_bytes: int = 4
    """The item size of the smallest floating-point dtype that the run used."""


@dataclass(frozen=True)
class ProbeRunner:
    """Runs one probe. It calls `forward` directly, so hooks, handoffs and caches never see the probe."""

    boundary: "Boundary"
    module: nn.Module
    context: CallContext
    layout: SequenceLayout
    """The probe's tokens, over the CP mesh."""
    roles: Mapping[str, Tensor]
    """Each role's tensor, with all of those tokens."""
    all_heads: bool
    """Whether `roles` have all heads, or only as many as the module sees."""
    other_arguments: Callable[[SequenceLayout], Mapping[Any, object]]
    evaluating: bool = False
    masked: bool = True
    """Whether torch's attention is causal where the module asks for that, and stays within documents."""

    def sharded(self) -> RunOutput:
        """Run the module on this rank's queries and heads."""
        queries = self.boundary.module_layout(self.layout)
        return self._call(partial(self._shard, queries), queries, whole=False)

    def whole(self, *, advance_random_state: bool = False) -> RunOutput:
        """Run the module on all tokens. If it fails on plain tensors and normally gets DTensors, try those."""
        queries = one_rank_layout(self.layout.assignment.documents, self.layout.mesh)
        call = partial(self._call, queries=queries, whole=True, advance_random_state=advance_random_state)
        result = call(lambda _, tensor: tensor)
        if result.error and self.boundary.passes_dtensors(self.context):
            for single_rank in (True, False):
                if not (retried := call(partial(self._whole_dtensor, single_rank))).error:
                    return retried
        return result

    def _shard(self, queries: SequenceLayout, operand: Operand, tensor: Tensor) -> Tensor:
        if self.all_heads and operand.tp and isinstance(operand.tp.placement, Shard):
            tensor = self.context.tp_ranks.shard(tensor, operand.tp.placement.dim)
        if self.all_heads and self.boundary.ulysses_heads != ALL_HEADS:
            tensor = self.boundary.ulysses_heads.shard(tensor, operand.role.head_dims[0])
        if not operand.role.key_side:
            tensor = queries.shard(tensor, operand.seq_dim)
        if not self.boundary.passes_dtensors(self.context):
            return tensor.contiguous()
        length = None if operand.role.key_side else queries.length
        return lift(tensor, queries.mesh, operand.seq_dim, length, operand.tp)

    def _whole_dtensor(self, single_rank: bool, operand: Operand, tensor: Tensor) -> Tensor:
        """Wrap a tensor on a mesh of this rank alone, or replicate it on the real mesh, where parameters may lie."""
        mesh = concatenate_meshes([self.layout.mesh, operand.tp.mesh]) if operand.tp else self.layout.mesh
        placements: list[Placement] = [Replicate()] * mesh.ndim
        if single_rank and not operand.role.key_side:
            placements[0] = Shard(operand.seq_dim)
        if single_rank and operand.tp:
            placements[1] = operand.tp.placement
        return as_dtensor(tensor, one_rank_mesh(mesh) if single_rank else mesh, placements, tensor.shape)

    def _call(
        self,
        convert: Callable[[Operand, Tensor], Tensor],
        queries: SequenceLayout,
        *,
        whole: bool,
        advance_random_state: bool = False,
    ) -> RunOutput:
        context, device, mode = self.context, self.context.query.argument.device, WithoutDropout(causal=self.masked)
        try:
            with isolated(self.module, device):
                if self.all_heads:
                    vary_constant_parameters(self.module)
                if advance_random_state:
                    torch.rand(1, device="cpu"), torch.rand(1, device=device)
                if self.evaluating:
                    for submodule in self.module.modules():
                        submodule.training = False
                arguments = context.arguments.replaced(self.other_arguments(queries))
                converted: dict[int, Tensor] = {}
                for name, tensor in self.roles.items():
                    operand = context.operands[name]
                    if id(tensor) not in converted:  # a value and a key that are one tensor stay one
                        fresh = tensor.detach().requires_grad_(operand.argument.requires_grad).clone()
                        converted[id(tensor)] = convert(operand, fresh)
                    arguments[context.locations[name]] = converted[id(tensor)]
                for location, _ in context.arguments.layouts():
                    arguments[location] = queries
                if not (whole and self.all_heads):
                    self.boundary.set_head_shards(context, arguments)
                with mode, self.boundary.masking(context, queries) if self.masked else nullcontext():
                    output = self.module.forward(*arguments.args, **arguments.kwargs)
                tensors, loss = self.boundary.outputs_to_compare(output)
                tensors, loss = [_per_token(t) for t in tensors], None if loss is None else _loss_part(loss, whole)
        except Exception as error:  # the module is the user's, and anything may go wrong at another length
            return RunOutput(error=f"{type(error).__name__}: {error}".splitlines()[0].rstrip("."))
        return RunOutput(tensors, loss, min_float_bytes=mode.min_float_bytes)


def _per_token(tensor: Tensor) -> Tensor:
    tensor = tensor.detach()
    if isinstance(tensor, DTensor):
        along_cp, *others = tensor.placements
        summed = [Replicate() if placement.is_partial() else placement for placement in others]
        tensor = (tensor if summed == others else tensor.redistribute(placements=[along_cp, *summed])).to_local()
    return tensor


def _loss_part(loss: Tensor, whole: bool) -> Tensor:
    """Return this rank's term of the loss's sum over the CP ranks. For a whole run, that is the whole loss."""
    loss = loss.detach()
    if not isinstance(loss, DTensor):
        return loss.reshape(())
    return _per_token(loss).reshape(()) if whole else loss.full_tensor().reshape(()) / loss.device_mesh.size(0)
