"""The probe: at a module's first call, check that it gives the same result on shards as on the whole sequence."""

import math
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING
from warnings import warn

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from longshard.collectives import in_backward
from longshard.dtensor import SequenceLayout, UserError

from .context import CallContext
from .operands import OperandKind
from .probe_comparison import Outcome, ProbeComparison, ProbeResult
from .probe_inputs import is_balanced, take_sample
from .torch_private import has_values

if TYPE_CHECKING:
    from .boundary import Boundary

ProbeOption = bool | Callable[[SequenceLayout], Mapping[str, object]]
"""Whether to probe, or a function that gives the module's other arguments, by name, for a short sequence."""

_CallMode = tuple[bool, bool]
"""Whether a call has a layout, and whether it trains. A module may run other code for each, so each is probed."""

_TOKENS = 256
_MAX_ELEMENTS = 2**30
"""The most values that the roles of a longer probe may hold together."""

_MISMATCH = (
    "{name} is wrong under its context-parallel style: on a probe of {length} tokens, {detail}. The module sees only "
    "some of the queries or heads, so it must not number them from zero, nor reduce over them. "
    "For masks and positions, pass it a SequenceLayout, and use layout.key_ranges and layout.position_ids. For heads, "
    "give forward the parameter heads=ALL_HEADS, and use heads.shard(...). If the difference is intended, give the "
    "style probe=False."
)
_NO_PROBE = (
    "The style cannot check {name}, because it cannot run it on a short sequence, both sharded and whole: {detail}. "
    "Give the style probe=function, where function(layout) returns the module's other arguments by name for that "
    "layout's tokens; or probe=False, and check the model once with longshard.context_parallel.check_model."
)
_AVERAGED = (
    "{name} returns a mean over its rank's tokens, and the style adds the ranks' losses up, so the total would be "
    "about {ranks} times the loss of one process. Return the sum, and divide the total by the number of tokens."
)


class Probe:
    """Decides when to probe a module and at which lengths, and raises on every rank if the module is wrong."""

    def __init__(self, boundary: "Boundary", option: ProbeOption) -> None:
        self._boundary = boundary
        self._make_arguments = option if callable(option) else None
        self._enabled = bool(option)
        self._finished = set[_CallMode]()
        self._next_length: dict[tuple[_CallMode, bool, bool], float] = {}
        """For each kind of call that has passed, the sequence length from which another probe could find more."""

    def check(self, module: nn.Module, context: CallContext, tensors: dict[str, Tensor]) -> None:
        """Probe the module if it is due. `tensors` are the roles after their collectives. All ranks call this."""
        if self._enabled and (context.layout is not None, module.training) not in self._finished:
            torch.compiler.disable(self._run)(module, context, tensors)

    def _run(self, module: nn.Module, context: CallContext, tensors: dict[str, Tensor]) -> None:
        if not tensors or context.query.kind is OperandKind.REPLICATED or in_backward():
            return
        state = [*module.parameters(), *module.buffers()]
        if any(map(nn.parameter.is_lazy, state)) or not all(map(has_values, tensors.values())):
            return
        real, has_layout = self._boundary.layout_of(context, context.query), context.layout is not None
        mode, balanced = (has_layout, module.training), is_balanced(real)
        packed = sum(map(bool, real.assignment.documents)) > 1
        if real.mesh.size() == 1 and not has_layout and context.query.tp is None:
            self._finished.add(mode)  # the module sees everything
            return
        if real.length < self._next_length.get((mode, balanced, packed), 1):
            return

        comparison = ProbeComparison(self._boundary, module, context, tensors, self._make_arguments)
        comparison.check_arguments()
        lengths, result = _lengths(real, context), None
        if has_layout and not comparison.others.describe_tokens:
            # A module that is right for balanced shards of packed documents is right for any later layout.
            result = self._search(comparison, real, lengths[:1], balanced=True, packed=True)
        covers_all_layouts = not has_layout or comparison.others.describe_tokens or bool(result and result.passed)
        if result is None or not result.passed:
            result = self._search(comparison, real, lengths, balanced=balanced, packed=packed)

        fields = {"name": type(module).__name__, "length": result.length, "detail": result.detail}
        if result.outcome is Outcome.DIFFERENT:
            raise UserError(_MISMATCH.format(**fields))
        if result.outcome is Outcome.FAILED:
            if real.length in lengths:
                shards = comparison.compare_shards(take_sample(real, real.length, balanced=balanced, packed=False))
                if shards.outcome is Outcome.DIFFERENT:
                    context.deferred_error = _MISMATCH.format(
                        **fields | {"length": shards.length, "detail": shards.detail}
                    )
                    return
                proceeds = shards.passed
            else:
                proceeds = has_layout or self._boundary.module_layout(real).mesh.size() == 1
            if not proceeds:
                context.deferred_error = _NO_PROBE.format(**fields)
                return
            warn(_NO_PROBE.format(**fields), stacklevel=2)
            covers_all_layouts = True  # another layout would not help
        if result.averaged and self._boundary.sums_loss(context):
            raise UserError(_AVERAGED.format(ranks=real.mesh.size(), **fields))
        min_length = max(2 * real.mesh.size(), result.topk * 5 // 4 + 1)
        self._next_length[mode, balanced, packed] = min_length if real.length < min_length else float("inf")
        # Sharded parameters may be gathered among data ranks, so their module's calls must not depend on the data.
        if (covers_all_layouts and real.length >= min_length) or any(isinstance(tensor, DTensor) for tensor in state):
            self._finished.add(mode)

    def _search(
        self, comparison: ProbeComparison, real: SequenceLayout, lengths: list[int], *, balanced: bool, packed: bool
    ) -> ProbeResult:
        """Return the result of the shortest probe that runs. A longer one rechecks an inconclusive difference."""

        def compare_at(length: int) -> ProbeResult:
            split = packed and not comparison.others.describe_tokens
            return comparison.compare(take_sample(real, length, balanced=balanced, packed=split))

        results = []
        for length in lengths:
            result = compare_at(length)
            if result.passed and length < min(2 * result.topk, real.length):
                # With so few keys, the indexer has selected nearly all of them, whatever their scores.
                longer = compare_at(_probe_length(real, 2 * result.topk))
                result = result if longer.outcome is Outcome.FAILED else longer
            # Truncated arguments, or an offset that the module holds for the real length, may explain a difference.
            inconclusive = comparison.others.describe_tokens or result.rank_aware
            if result.passed or (result.outcome is Outcome.DIFFERENT and not inconclusive):
                return result
            results.append(result)
        return next((v for v in results if v.outcome is Outcome.DIFFERENT), results[-1])


def _lengths(real: SequenceLayout, context: CallContext) -> list[int]:
    """Return a short probe length, and longer ones for a module with a large top-k or block, or a fixed length."""
    per_token = sum(math.prod(op.shape[: op.seq_dim] + op.shape[op.seq_dim + 1 :]) for op in context.operands.values())
    longer = [_probe_length(real, 16 * _TOKENS), real.length]
    lengths = {_probe_length(real, _TOKENS), *(length for length in longer if length * per_token <= _MAX_ELEMENTS)}
    return sorted(lengths)


def _probe_length(real: SequenceLayout, tokens: int) -> int:
    """Return about `tokens`, but at most the real length. The shards are equal only if the real ones are."""
    ranks = real.mesh.size()
    length = ranks * max(8, -(-tokens // ranks))
    return min(real.length, length - (len(set(real.sizes)) > 1))
