"""The probe: at a module's first call, check that it gives the same result on shards as on the whole sequence."""

import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from warnings import warn

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from longshard.collectives import gather_objects, in_backward
from longshard.dtensor import SequenceLayout, UserError

from ..calls.context import CallContext
from ..calls.operands import OperandKind
from ..calls.view import OWN_MASK_MESSAGE, ModuleView
from ..torch_private import has_values
from .comparison import default_tolerance, one_rank_mesh, relative_error
from .mistakes import Verdict, judge, judge_shards
from .samples import LayoutKind, QueryDims, Sampler
from .trial import CannotRun, RealCall

ProbeOption = bool | Callable[[SequenceLayout], Mapping[str, object]]
"""Whether to probe, or a function that gives the module's other arguments, by name, for a short sequence."""

_CallMode = tuple[bool, bool]
"""Whether a call has a layout, and whether it trains. A module may run other code for each, so each is probed."""

_TOKENS = 256
_MAX_ELEMENTS = 2**30
"""The most values that the roles of a longer probe may hold together."""

_MISMATCH = (
    "{name} is wrong under its context-parallel style: on a probe of {verdict.length} tokens, {verdict.mistake}. The "
    "module sees only some of the queries or heads, so it must not number them from zero, nor reduce over them. "
    "For masks and positions, pass it a SequenceLayout, and use layout.key_ranges and layout.position_ids. For heads, "
    "give forward the parameter heads=ALL_HEADS, and use heads.shard(...). If the difference is intended, give the "
    "style probe=False."
)
_NO_PROBE = (
    "The style cannot check {name}, because it cannot run it on a short sequence, both sharded and whole: {problem}. "
    "Give the style probe=function, where function(layout) returns the module's other arguments by name for that "
    "layout's tokens; or probe=False, and check the model once with longshard.context_parallel.check_model."
)
_AVERAGED = (
    "{name} returns a mean over its rank's tokens, and the style adds the ranks' losses up, so the total would be "
    "about {ranks} times the loss of one process. Return the sum, and divide the total by the number of tokens."
)


class Probe:
    """Decides when to probe a module, and raises on every rank if the module is wrong."""

    def __init__(self, view: ModuleView, option: ProbeOption) -> None:
        self._view, self._option = view, option
        self._finished = set[_CallMode]()
        self._next_length: dict[tuple[_CallMode, LayoutKind], float] = {}
        """For each kind of call that has passed, the sequence length from which another probe could find more."""

    def check(self, module: nn.Module, context: CallContext, tensors: dict[str, Tensor]) -> None:
        """Probe the module if it is due. `tensors` are the roles after their collectives. All ranks call this."""
        mode = (context.layout is not None, module.training)
        if self._option and mode not in self._finished:
            torch.compiler.disable(self._run)(module, context, tensors, mode)

    def _run(self, module: nn.Module, context: CallContext, tensors: dict[str, Tensor], mode: _CallMode) -> None:
        if not tensors or context.query.kind is OperandKind.REPLICATED or in_backward():
            return
        state = [*module.parameters(), *module.buffers()]
        if any(map(nn.parameter.is_lazy, state)) or not all(map(has_values, tensors.values())):
            return
        real = self._view.layout_of(context, context.query)
        kind, name, ranks = LayoutKind.of(real), type(module).__name__, real.mesh.size()
        if ranks == 1 and context.layout is None and context.query.tp is None:
            self._finished.add(mode)  # the module sees everything
            return
        if real.length < self._next_length.get((mode, kind), 1):
            return

        one_rank_mesh(real.mesh)  # every rank makes the process group at the same point
        call = RealCall(self._view, module, context, tensors, real)
        sampler = Sampler(call, self._option if callable(self._option) else None)
        _check_real_arguments(sampler)
        try:
            verdict, covers_all_layouts = _probe(sampler)
        except CannotRun as problem:
            message = _NO_PROBE.format(name=name, problem=problem)
            context.deferred_error = _reason_to_refuse_uncompared(sampler, message)
            if context.deferred_error:
                return
            warn(message, stacklevel=2)
            verdict, covers_all_layouts = Verdict(real.length), True  # another layout would not help
        if verdict.mistake:
            raise UserError(_MISMATCH.format(name=name, verdict=verdict))
        if verdict.averaged and self._view.sums_loss(context):
            raise UserError(_AVERAGED.format(name=name, ranks=ranks))

        min_length = max(2 * ranks, verdict.topk * 5 // 4 + 1)
        self._next_length[mode, kind] = min_length if real.length < min_length else math.inf
        # Sharded parameters may be gathered among data ranks, so their module's calls must not depend on the data.
        if (covers_all_layouts and real.length >= min_length) or any(isinstance(tensor, DTensor) for tensor in state):
            self._finished.add(mode)


def _check_real_arguments(sampler: Sampler) -> None:
    """Raise for mistakes in the real arguments, which a trial would repeat on both sides or replace."""
    call = sampler.call
    if call.view.needs_layout_for_masks(call.context) and any(call.gather(sampler.others.has_mask())):
        raise UserError(OWN_MASK_MESSAGE)
    for name, operand in call.context.operands.items():
        if operand.kind is OperandKind.PLAIN and operand.role.key_side and operand.tp:
            values = operand.argument.detach().flatten()[:4096].to("cpu", copy=True)
            first, *rest = gather_objects(operand.tp.mesh.get_group(), values)
            errors = (relative_error(other, first) if other.shape == first.shape else 1.0 for other in rest)
            if any(call.gather(max(errors, default=0.0) > default_tolerance(2))):
                raise UserError(
                    f"{name} is a plain tensor that differs between the TP ranks, beside DTensors on their mesh. "
                    "Pass it as a DTensor on that mesh too."
                )


def _probe(sampler: Sampler) -> tuple[Verdict, bool]:
    """Return the verdict for the call's layout, and whether it holds for every other kind of layout too."""
    call, lengths = sampler.call, _lengths(sampler.call)
    can_try_other_layouts = call.context.layout is not None and not sampler.others.describe_tokens
    if can_try_other_layouts:
        # A module that is right for balanced shards of packed documents is right for any later layout.
        with suppress(CannotRun):
            if not (verdict := _search(sampler, lengths[:1], LayoutKind(balanced=True, packed=True))).mistake:
                return verdict, True
    return _search(sampler, lengths, LayoutKind.of(call.layout)), not can_try_other_layouts


def _search(sampler: Sampler, lengths: list[int], kind: LayoutKind) -> Verdict:
    """Return the verdict of the shortest trial that passes, or else the first mistake. Without either, raise."""
    real, mistaken, problem = sampler.call.layout, None, ""
    for length in lengths:
        for query_dims in sampler.others.query_dim_choices():
            try:
                verdict = _judge_sample(sampler, length, kind, query_dims)
                if length < min(2 * verdict.topk, real.length):
                    # With so few keys, the indexer has selected nearly all of them, whatever their scores.
                    with suppress(CannotRun):
                        verdict = _judge_sample(sampler, _length_near(real, 2 * verdict.topk), kind, query_dims)
            except CannotRun as error:
                problem = str(error)
                continue
            if not verdict.mistake:
                return verdict
            mistaken = mistaken or verdict
        # Truncated arguments, or an offset that the module holds for the real length, may explain a difference.
        if mistaken and not (sampler.others.describe_tokens or mistaken.rank_aware):
            break
    if mistaken is None:
        raise CannotRun(problem)
    return mistaken


def _judge_sample(sampler: Sampler, length: int, kind: LayoutKind, query_dims: QueryDims) -> Verdict:
    call = sampler.call
    sees_all_heads = call.context.tp_heads.count == call.view.ulysses_heads.count == 1
    try:
        verdict = judge(sampler.trial(length, kind, query_dims, all_heads=True))
        if sees_all_heads or not verdict.rank_aware:
            return verdict
    except CannotRun:
        if sees_all_heads:
            raise
    # The module may be written for its share of the heads, with sizes or slopes of its own.
    return judge(sampler.trial(length, kind, query_dims, all_heads=False))


def _reason_to_refuse_uncompared(sampler: Sampler, message: str) -> str | None:
    """Return the error for a module that could not be compared, or `None` if it may run with a warning."""
    call = sampler.call
    if call.layout.length not in _lengths(call):
        sees_all_queries = call.view.module_layout(call.layout).mesh.size() == 1
        return None if call.context.layout is not None or sees_all_queries else message
    try:
        verdict = judge_shards(sampler.real_trial())
    except CannotRun:
        return message
    return _MISMATCH.format(name=type(call.module).__name__, verdict=verdict) if verdict.mistake else None


def _lengths(call: RealCall) -> list[int]:
    """Return a short probe length, and longer ones for a module with a large top-k or block, or a fixed length."""
    operands, real = call.context.operands.values(), call.layout
    per_token = sum(math.prod(op.shape[: op.seq_dim] + op.shape[op.seq_dim + 1 :]) for op in operands)
    longer = [_length_near(real, 16 * _TOKENS), real.length]
    return sorted({_length_near(real, _TOKENS), *(length for length in longer if length * per_token <= _MAX_ELEMENTS)})


def _length_near(real: SequenceLayout, tokens: int) -> int:
    """Return about `tokens`, but at most the real length. The shards are equal only if the real ones are."""
    ranks = real.mesh.size()
    length = ranks * max(8, math.ceil(tokens / ranks))
    if len(set(real.sizes)) > 1:
        length -= 1
    return min(real.length, length)
