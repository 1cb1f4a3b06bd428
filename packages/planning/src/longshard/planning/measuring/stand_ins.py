"""Stand-ins for a layer's kernels and collectives. They return tensors of the right shapes, and save their inputs."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx
from typing_extensions import override

from longshard.dsa import (
    BlockQueries,
    IndexOperands,
    KeyPattern,
    LatentQueries,
    PooledQueries,
    Pools,
    Queries,
    Selector,
    WindowedQueries,
)
from longshard.dsa.internal import Fetch, Indexing, LinearMixer, SeenKeys, merge_attention
from longshard.models import MoE, Sizes
from longshard.moe.internal import adapter_weights
from longshard.train.internal import replace_parameter_adapters

from .allocations import Allocations, Step

_BACKWARD = {Step.KERNEL: Step.KERNEL_BACKWARD, Step.EXPERTS: Step.EXPERTS_BACKWARD, Step.FETCH: Step.FETCH_BACKWARD}


def stand_in(
    allocations: Allocations, step: Step, output: Tensor, inputs: Sequence[Tensor], saved: Sequence[Tensor]
) -> Tensor:
    """Make `output` depend on `inputs`, as if a step had computed it and saved some tensors."""
    marker = output.new_empty(0)
    allocations.note(step)
    allocations.holders[step].add(marker.untyped_storage())
    note = partial(allocations.note, _BACKWARD.get(step, Step.PARTS))
    result: Tensor = _StandIn.apply(note, [output, marker, *saved], *inputs)  # type: ignore[no-untyped-call]
    return result


class _Context(FunctionCtx):
    saved_tensors: tuple[Tensor, ...]
    needs_input_grad: tuple[bool, ...]
    inputs: list[tuple[torch.Size, torch.dtype]]
    note: Callable[[], None]


class _StandIn(torch.autograd.Function):
    @staticmethod
    def forward(ctx: _Context, note: Callable[[], None], tensors: list[Tensor], *inputs: Tensor) -> Tensor:
        output, *saved = tensors
        ctx.note, ctx.inputs = note, [(each.shape, each.dtype) for each in inputs]
        ctx.save_for_backward(*saved)
        return output.detach()

    @staticmethod
    def backward(ctx: _Context, d_output: Tensor) -> tuple[Tensor | None, ...]:
        _saved = ctx.saved_tensors  # a checkpoint recomputes them when they are read
        gradients = [
            d_output.new_empty(shape, dtype=dtype) if is_needed else None
            for (shape, dtype), is_needed in zip(ctx.inputs, ctx.needs_input_grad[2:], strict=True)
        ]
        ctx.note()
        return None, None, *gradients


class _Arrived(NamedTuple):
    keys: Sequence[Tensor]

    def wait(self) -> Sequence[Tensor]:
        return self.keys


class OneRowSource:
    """A `KeySource` that fetches a single row. The real number depends on the mesh, so the estimates add the keys."""

    def __init__(self, allocations: Allocations, tokens: int, pattern: object) -> None:
        self._allocations = allocations
        self._pattern = pattern if isinstance(pattern, KeyPattern) and pattern.rate else None
        self._index_pattern = KeyPattern(1, pattern.size) if isinstance(pattern, Pools) else self._pattern
        self.key_ranges = torch.empty(tokens, 2, dtype=torch.int32, device="meta")

    def fetch(self, steps: Any, indexing: Indexing) -> Fetch:
        """Run the key-side steps."""
        own_index_key = index_key = None
        if indexing is not None:
            with indexing():
                own_index_key = steps.index_key()
                if self._index_pattern:
                    own_index_key = _pooled(self._index_pattern, own_index_key, steps.pool_index)
                index_key = self._send([own_index_key])
        own_keys = list(steps.keys())
        if self._pattern:
            own_keys.append(_pooled(self._pattern, steps.entry_rows(), steps.pool))
        return Fetch(self._send(own_keys), index_key, own_keys, own_index_key)

    def seen_by(self, queries: slice) -> SeenKeys:
        """Give a chunk the one row."""
        return SeenKeys((slice(0, 1),), self.key_ranges[queries])

    def _send(self, shards: Sequence[Tensor]) -> _Arrived:
        return _Arrived([stand_in(self._allocations, Step.FETCH, each.new_empty(1, 1), [each], []) for each in shards])


def _pooled(pattern: KeyPattern, rows: Tensor, pool: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    members = rows.new_empty(pattern.entries(rows.shape[1]), pattern.span, dtype=torch.int64)
    groups = rows.flatten(1, 2).index_select(1, members.flatten())
    return pool(groups.unflatten(1, members.shape), members[:, 0])


class ShapeSelector(Selector):
    """A selector whose indices and loss have only shapes."""

    def __init__(self, allocations: Allocations, topk: int, sizes: Sizes) -> None:
        super().__init__(topk)
        self._allocations, self.block_size = allocations, sizes.block_size or sizes.pool_size or 1
        self._slots = sizes.key_heads if sizes.block_size else 1, topk // self.block_size + bool(sizes.pool_size)

    @override
    def select(self, index: IndexOperands | None, key_ranges: Tensor) -> Tensor:
        return key_ranges.new_empty(1, len(key_ranges), *self._slots)

    @override
    def loss(self, *arguments: Any, check_indices: bool) -> Tensor:
        index: IndexOperands = arguments[-1]
        # The loss's kernels compute its gradients at once, and keep them in fp32.
        gradients = [torch.empty_like(each, dtype=torch.float32) for each in index]
        return stand_in(self._allocations, Step.LOSS, gradients[0].new_empty(()), index, gradients)


def attend(
    allocations: Allocations,
    heads: tuple[int, int],
    queries: Queries,
    keys: Sequence[Tensor],
    indices: Tensor | None,
    key_ranges: Tensor,
    *_: object,
    **_options: object,
) -> tuple[Tensor, None]:
    """Stand for `Queries.attend`. `heads` is the number of heads, and the width of each one's output."""
    queries = queries.queries if isinstance(queries, PooledQueries) else queries
    fields = queries if isinstance(queries, tuple) else vars(queries).values()
    inputs = [each for each in (*fields, *keys) if isinstance(each, Tensor)]
    output = keys[0].new_empty(1, len(key_ranges), *heads)
    saved = list(inputs)
    if indices is not None:
        saved.append(indices)
    # Only the kernels for dense attention and for blocks need their output in backward.
    if isinstance(queries, BlockQueries) or (indices is None and not isinstance(queries, WindowedQueries)):
        saved.append(output)
    output = stand_in(allocations, Step.KERNEL, output, inputs, saved)
    if isinstance(queries, LatentQueries) and queries.sinks is not None:
        output = merge_attention([output], [output.new_empty(output.shape[:3], dtype=torch.float32)], queries.sinks)[0]
    return output, None


class _Computed(NamedTuple):
    result: Tensor

    def wait(self) -> Tensor:
        return self.result


def convolve(allocations: Allocations, hidden: Tensor, weight: Tensor, _dilation: int = 1) -> Tensor:
    """Stand for a convolution across ranks, which redoes the first rows of each piece in a copy of its result."""
    return stand_in(allocations, Step.PARTS, torch.empty_like(hidden), [hidden, weight], [hidden, weight]).clone()


def linear_mixer(allocations: Allocations) -> LinearMixer:
    """Return a mixer whose convolution and delta rule have only shapes."""

    def delta_rule(*inputs: Tensor) -> _Computed:
        return _Computed(stand_in(allocations, Step.KERNEL, inputs[2].new_empty(inputs[2].shape), inputs, inputs))

    return LinearMixer(lambda hidden, weight: _Computed(convolve(allocations, hidden, weight)), delta_rule)


class RoutedExperts:
    """Takes the place of a layer's routed experts, whose memory depends on how they are split."""

    def __init__(self, allocations: Allocations, moe: MoE, *, are_split: bool) -> None:
        self._allocations, self._moe = allocations, moe
        # Split experts are an FSDP unit of their own, with gradients of another size.
        self._weights: list[Tensor] = [] if are_split else list(moe.experts.parameters())
        self._weights += [weight for adapter in moe.adapters.values() for weight in adapter_weights(adapter)]
        replace_parameter_adapters(moe)
        self.is_output_recomputed = False
        """Whether a checkpoint's recomputation has gone on past the experts, and so needs their output."""
        vars(moe.experts)["forward"] = self._run
        if are_split:
            vars(moe.block)["forward"] = self._run_block

    def _run(self, tokens: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        inputs = [tokens, weights, *self._weights]
        output = stand_in(self._allocations, Step.EXPERTS, torch.empty_like(tokens), inputs, [tokens, chosen, weights])
        self.is_output_recomputed |= self._allocations.in_backward
        return output

    def _run_block(self, hidden: Tensor, *args: object, **kwargs: object) -> Tensor:
        """Keep the order of expert parallelism, in which the shared experts compute while the tokens travel."""
        _, weights, chosen = self._moe.route(hidden, *args, **kwargs)
        shared = self._moe.shared_output(hidden)
        routed = self._run(hidden, chosen, weights)
        return routed if shared is None else routed + shared
