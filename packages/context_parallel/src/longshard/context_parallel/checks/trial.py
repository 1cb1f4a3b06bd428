"""Run a module on a short sequence, either on the shard that its style gives this rank or on all of it."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from longshard.collectives import gather_objects
from longshard.dtensor import SequenceLayout, as_dtensor, concatenate_meshes, lift

from ..calls.context import CallContext
from ..calls.heads import ALL_HEADS
from ..calls.operands import Operand
from ..calls.view import ModuleView
from .comparison import one_rank_layout, one_rank_mesh
from .isolation import WithoutDropout, isolated, vary_constant_parameters

Value = TypeVar("Value")


class CannotRun(Exception):
    """The module does not run on a trial's tokens, or its arguments cannot be built for them."""


@dataclass(frozen=True)
class RealCall:
    """The call that is probed."""

    view: ModuleView
    module: nn.Module
    context: CallContext
    tensors: dict[str, Tensor]
    """Each role's tensor, after its collective."""
    layout: SequenceLayout

    def gather(self, value: Value) -> list[Value]:
        """Gather a value from the CP ranks, and from the TP ranks too if the call has some."""
        values = gather_objects(self.view.mesh.get_group(), value)
        if tp := self.context.query.tp:
            values = [value for remote in gather_objects(tp.mesh.get_group(), values) for value in remote]
        return values

    def stop_if_any(self, problem: str | None) -> None:
        """Raise `CannotRun` on every rank, if any rank has a problem."""
        if problem := next(filter(None, self.gather(problem)), None):
            raise CannotRun(problem)


@dataclass
class Outputs:
    """The result of one run."""

    tensors: list[Tensor] = field(default_factory=list)
    loss: Tensor | None = None
    error: str | None = None
    """The exception that the module raised, if it did."""
    min_float_bytes: int = 4
    """The item size of the smallest floating-point dtype that the run used."""


@dataclass(frozen=True)
class Trial:
    """A made-up call of the module. It calls `forward` directly, so hooks, handoffs and caches never see it."""

    call: RealCall
    layout: SequenceLayout
    """The trial's tokens, over the CP mesh."""
    roles: Mapping[str, Tensor]
    """Each role's tensor, with all of those tokens."""
    all_heads: bool
    """Whether `roles` have all heads, or only as many as the module sees."""
    other_arguments: Callable[[SequenceLayout], Mapping[Any, object]]
    evaluating: bool = False
    masked: bool = True
    """Whether torch's attention is causal where the module asks for that, and stays within documents."""

    @property
    def queries(self) -> SequenceLayout:
        """The layout of the queries that the module sees in the sharded run."""
        return self.call.view.module_layout(self.layout)

    def sharded(self) -> Outputs:
        """Run the module on this rank's queries and heads."""
        return self._run(self._shard, self.queries, whole=False)

    def whole(self, *, advance_random_state: bool = False) -> Outputs:
        """Run the module on all tokens. If it fails on plain tensors and normally gets DTensors, try those."""
        queries = one_rank_layout(self.layout.assignment.documents, self.layout.mesh)
        run = partial(self._run, queries=queries, whole=True, advance_random_state=advance_random_state)
        result = run(lambda _, tensor: tensor)
        if result.error and self.call.view.passes_dtensors(self.call.context):
            for single_rank in (True, False):
                if not (retried := run(partial(self._whole_dtensor, single_rank))).error:
                    return retried
        return result

    def _shard(self, operand: Operand, tensor: Tensor) -> Tensor:
        view, context, queries = self.call.view, self.call.context, self.queries
        if self.all_heads and operand.tp and isinstance(operand.tp.placement, Shard):
            tensor = context.tp_ranks.shard(tensor, operand.tp.placement.dim)
        if self.all_heads and view.ulysses_heads != ALL_HEADS:
            tensor = view.ulysses_heads.shard(tensor, operand.role.head_dims[0])
        if not operand.role.key_side:
            tensor = queries.shard(tensor, operand.seq_dim)
        if not view.passes_dtensors(context):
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

    def _run(
        self,
        convert: Callable[[Operand, Tensor], Tensor],
        queries: SequenceLayout,
        *,
        whole: bool,
        advance_random_state: bool = False,
    ) -> Outputs:
        view, module, context = self.call.view, self.call.module, self.call.context
        device, mode = context.query.argument.device, WithoutDropout(causal=self.masked)
        try:
            with isolated(module, device):
                if self.all_heads:
                    vary_constant_parameters(module)
                if advance_random_state:
                    torch.rand(1, device="cpu"), torch.rand(1, device=device)
                if self.evaluating:
                    for submodule in module.modules():
                        submodule.training = False
                arguments = context.arguments.replaced({**self.other_arguments(queries), **self._fresh_roles(convert)})
                for location, _ in context.arguments.layouts():
                    arguments[location] = queries
                if not (whole and self.all_heads):
                    view.set_head_shards(context, arguments)
                with mode, view.masking(context, queries) if self.masked else nullcontext():
                    output = module.forward(*arguments.args, **arguments.kwargs)
                tensors, loss = view.outputs_to_compare(output)
                tensors, loss = [_per_token(t) for t in tensors], None if loss is None else _loss_part(loss, whole)
        except Exception as error:  # the module is the user's, and anything may go wrong at another length
            return Outputs(error=f"{type(error).__name__}: {error}".splitlines()[0].rstrip("."))
        return Outputs(tensors, loss, min_float_bytes=mode.min_float_bytes)

    def _fresh_roles(self, convert: Callable[[Operand, Tensor], Tensor]) -> dict[Any, Tensor]:
        """Return converted copies of the roles, by location. A value and a key that are one tensor stay one."""
        context, converted = self.call.context, dict[int, Tensor]()
        for name, tensor in self.roles.items():
            if id(tensor) not in converted:
                operand = context.operands[name]
                fresh = tensor.detach().requires_grad_(operand.argument.requires_grad).clone()
                converted[id(tensor)] = convert(operand, fresh)
        return {context.locations[name]: converted[id(tensor)] for name, tensor in self.roles.items()}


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
