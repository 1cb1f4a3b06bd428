"""Assemble dense attention from a library's calls.

Given the whole softmax's statistics, each call's part of a gradient is independent. Only forward merges.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..latent.expanded import merge
from ..problems import AttentionGradients, ForwardResults, Problem
from .calls import Call, add_rows

CALL_VALUES = 2**28
"""The most values in a call's copy of the keys."""

Attend = Callable[[Call], tuple[Tensor, Tensor, Tensor]]
"""Returns the output of a call's queries, which may be padded, and their `row_max` and `row_sum`."""
Differentiate = Callable[[Call], tuple[Tensor, Tensor, Tensor]]
"""Returns the gradients of a call's `operands`, which may be padded."""


def forward(problem: Problem, calls: list[Call], attend: Attend) -> ForwardResults:
    """Attend in these calls, and merge the results if a query's keys are spread over several."""
    results = problem.allocate_results(sparse=False)

    def part(call: Call) -> ForwardResults:
        output, row_max, row_sum = attend(call)
        return ForwardResults(output[..., : results.output.shape[2]], row_max, row_sum, output[..., :0], results.target)

    on_device = [call.to(problem.kv.device) for call in calls]
    if _share_queries(calls, problem.indices_or_ranges):
        merge(((call.queries, part(call)) for call in on_device), results)
        return results
    for tensor in results:
        tensor.zero_()
    for call in on_device:
        results.output[call.queries], results.row_max[call.queries], results.row_sum[call.queries] = part(call)[:3]
    return results


def backward(problem: Problem, calls: list[Call], differentiate: Differentiate) -> AttentionGradients:
    """Add up the gradients of these calls, which need not be those of `forward`."""
    query, query_rope, kv, value_columns, ranges, *_ = problem
    width, rope, value = query.shape[2], query_rope.shape[2], value_columns.stop - value_columns.start
    query_dtype = torch.float32 if _share_queries(calls, ranges) else None
    d_query, d_query_rope = (tensor.new_zeros(tensor.shape, dtype=query_dtype) for tensor in (query, query_rope))
    d_kv = kv.new_zeros(kv.shape)
    for span, group in _by_shared_keys(calls):
        # The sums stay in half precision only if no row gets a second term.
        once = len(group) == 1 and isinstance(group[0].keys, slice) and value_columns.start > 0
        sums = d_kv[span] if once else torch.zeros_like(d_kv[span], dtype=torch.float32)
        for call in (each.to(kv.device) for each in group):
            d_part, d_key, d_value = differentiate(call)
            add_rows(d_query, call.queries, d_part[..., :width])
            add_rows(d_query_rope, call.queries, d_part[..., width : width + rope])
            add_rows(sums[..., : width + rope], call.keys, d_key[..., : width + rope], span.start)
            add_rows(sums[..., value_columns], call.keys, d_value[..., :value], span.start)
            del d_part, d_key, d_value  # before the next call's are allocated
        if not once:
            d_kv[span] = sums
        del sums
    return d_query.to(query.dtype), d_query_rope.to(query.dtype), d_kv


def operands(problem: Problem, call: Call) -> tuple[Tensor, Tensor, Tensor]:
    """Return a call's query and key, each joined with its rope part, and its value."""
    query, kv = problem.query[call.queries], problem.kv[call.keys]
    if problem.query_rope.shape[2]:
        query = torch.cat([query, problem.query_rope[call.queries]], 2)
    return query, kv[..., : query.shape[2]], kv[..., problem.value_columns]


def padded(tensor: Tensor, *sizes: int) -> Tensor:
    """Return the tensor contiguous, with its last dimensions padded with zeros to these sizes."""
    missing = [size - has for size, has in zip(sizes, tensor.shape[-len(sizes) :], strict=True)]
    amounts = [amount for after in reversed(missing) for amount in (0, after)]
    return (pad(tensor, amounts) if any(missing) else tensor).contiguous()


def _by_shared_keys(calls: list[Call]) -> list[tuple[slice, list[Call]]]:
    """Group the calls whose keys may overlap, each group with its keys. Only one group's fp32 sums exist at a time."""
    groups: list[tuple[slice, list[Call]]] = []
    for call in sorted(calls, key=lambda call: call.key_span.start):
        span, earlier = slice(call.key_span.start, call.key_span.stop), list[Call]()
        if groups and span.start < groups[-1][0].stop:
            before, earlier = groups.pop()
            span = slice(before.start, max(before.stop, span.stop))
        groups.append((span, [*earlier, call]))
    return groups


def _share_queries(calls: list[Call], ranges: Tensor) -> bool:
    return sum(call.query_ends[-1] for call in calls) > int(ranges.diff().count_nonzero())
