"""The interface between the operators and a backend.

The operators check their arguments and bring them into one form, so a backend sees no batch dimension (the batch's rows
are laid end to end) and no missing rope part (it has width 0). `S` counts queries, `T` keys, `N` heads, `G` key heads
and `I` indexer heads. Two arguments say which keys a query sees:

- `ranges` is an integer tensor `[S, 2]`, on the host or on the device, with the keys `[start, end)` of each query.
- `indices` is an integer tensor `[S, topk]` of key rows, in which a negative number marks an unused slot.

A sparse operator also gets the ranges that its indices were chosen from, if the caller passed them.

The block operators always get the ranges. Their `indices` are `[S, G, blocks]`: the first key row of each selected
block, ascending, then -1. Blocks count from the start of a query's range, and are cut off at its end.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

__all__ = [
    "AttentionInputs",
    "AttentionOutputs",
    "Backend",
    "BlockBudget",
    "BlockIndexerInputs",
    "CallKind",
    "DeltaInputs",
    "Expansions",
    "IndexerInputs",
    "PoolInputs",
    "SoftmaxStats",
    "Teacher",
]

SPARSE_SCRATCH = 2**30
"""The most half-precision values, such as probabilities, that sparse attention on a GPU holds between its kernels."""
DENSE_SCRATCH = 2**30
"""The most gradients of logits that a dense backward on a GPU holds at once."""
SCORE_SCRATCH = 2**27
"""The most index scores and target probabilities that a GPU holds at once."""
TOKEN_OPERATOR_NAMES = (
    "lightning_indexer",
    "sparse_attention",
    "sparse_indexer_loss",
    "dense_attention",
    "indexer_softmax_stats",
    "dense_indexer_loss",
)
OPERATOR_NAMES = (
    *TOKEN_OPERATOR_NAMES,
    "block_indexer",
    "block_attention",
    "block_indexer_loss",
    "pooled_indexer_loss",
    "delta_rule",
)
"""The operators that a registered backend may have."""


class AttentionInputs(NamedTuple):
    """The inputs of the logits `scale * (query . key + query_rope . key_rope)`.

    Attributes:
        query: `[S, N, D]`.
        key: `[T, G, D]`. Head `n` reads the key head `n // (N // G)`.
        query_rope: `[S, N, R]`. `R` may be 0.
        key_rope: `[T, G, R]`.
        scale: The factor of the logits.
    """

    query: Tensor
    key: Tensor
    query_rope: Tensor
    key_rope: Tensor
    scale: float

    def detach(self) -> "AttentionInputs":
        """Return the same inputs, detached from the autograd graph."""
        return AttentionInputs(
            self.query.detach(), self.key.detach(), self.query_rope.detach(), self.key_rope.detach(), self.scale
        )


class IndexerInputs(NamedTuple):
    """The inputs of the index scores `sum over heads of weight * relu(query . key)`.

    Attributes:
        query: `[S, I, E]`.
        key: `[T, E]`.
        weights: `[S, I]`. Its dtype may differ from the query's.
    """

    query: Tensor
    key: Tensor
    weights: Tensor


class BlockIndexerInputs(NamedTuple):
    """The inputs of each key head's index scores `query . key`.

    Attributes:
        query: `[S, G, E]`.
        key: `[T, E]`.
    """

    query: Tensor
    key: Tensor


class BlockBudget(NamedTuple):
    """What a query selects for each key head.

    Attributes:
        block_size: The number of keys in a block.
        blocks: The number of blocks.
        local_blocks: How many of these are the query's latest blocks, whatever their scores.
    """

    block_size: int
    blocks: int
    local_blocks: int


class PoolInputs(NamedTuple):
    """The pools that an indexer scores in place of tokens.

    Attributes:
        size: The number of tokens in a pool.
        ranges: `[S, 2]`: each query's complete pools, as rows `[start, end)` of the index key.
    """

    size: int
    ranges: Tensor


class DeltaInputs(NamedTuple):
    """The inputs of the gated delta rule. The last two are fp32, or fp64 for fp64 inputs.

    Attributes:
        query: `[S, G, D]`.
        key: `[S, G, D]`. Head `n` uses the query and the key `n // (N // G)`.
        value: `[S, N, V]`.
        log_decay: `[S, N, 1]` for each head, or `[S, N, D]` for each channel.
        beta: `[S, N]`.
    """

    query: Tensor
    key: Tensor
    value: Tensor
    log_decay: Tensor
    beta: Tensor

    def by_value_head(self, dtype: torch.dtype) -> "DeltaInputs":
        """Return the inputs in `dtype`, with the query and the key repeated to `N` heads."""
        query, key, *others = (each.to(dtype) for each in self)
        group = self.value.shape[1] // key.shape[1]
        return DeltaInputs(query.repeat_interleave(group, 1), key.repeat_interleave(group, 1), *others)


DeltaRule = Callable[[DeltaInputs, Tensor | None, Sequence[int], bool], tuple[Tensor, Tensor | None]]


class Expansions(NamedTuple):
    """The matrices that turn a latent `[T, 1, C]` into every head's key and value.

    A latent operator gets the latent as `AttentionInputs.key`.

    Attributes:
        key: `[C, N, D]`.
        value: `[C, N, V]`.
        should_expand: Whether it is cheaper to apply the matrices to the latent than to the queries and the output.
    """

    key: Tensor
    value: Tensor
    should_expand: bool

    def expand_keys(self, attention: AttentionInputs) -> AttentionInputs:
        """Return the inputs with a key `[T, N, D]` and a rope key `[T, N, R]` in place of the latent's."""
        key = torch.tensordot(attention.key[:, 0], self.key, 1)
        return attention._replace(key=key, key_rope=attention.key_rope.expand(-1, key.shape[1], -1))

    def expand_values(self, latent: Tensor) -> Tensor:
        """Return the values `[T, N, V]` of a latent `[T, 1, C]`."""
        values: Tensor = torch.tensordot(latent[:, 0], self.value, 1)
        return values


class SoftmaxStats(NamedTuple):
    """A softmax's statistics, `[S, N]` for attention and `[S]` for the indexer.

    They are fp32, or fp64 for fp64 inputs. Both are 0 for a query without keys.

    Attributes:
        max: Each row's largest logit. If attention's kernel gives only the log-sum-exp, it may be that instead, or any
            value between the two. It has no gradient.
        sum: Each row's sum of `exp(logit - max)`. If `CallKind.lse` is set, it must be differentiable with `max` held
            constant, so that `max + log(sum)` has the right gradient.
    """

    max: Tensor
    sum: Tensor


class AttentionOutputs(NamedTuple):
    """What a backend's attention returns.

    Attributes:
        output: `[S, N, V]`, in the query's dtype. It is 0 for a query without keys.
        stats: The softmax's statistics.
        target: `[S, topk]`, only if it was asked for: each slot's probability, averaged over the heads. It is 0 for an
            unused slot, and has no gradient.
    """

    output: Tensor
    stats: SoftmaxStats
    target: Tensor | None = None


class Teacher(NamedTuple):
    """What an indexer loss is given about the attention that the indexer imitates.

    Attributes:
        stats: Attention's softmax statistics.
        head_weights: `[S, N]`: each head's weight in the target, in place of `1 / N`. Each row sums to 1.
        target: `[S, topk]`, from sparse attention. With it, the loss need not compute attention's logits.
    """

    stats: SoftmaxStats
    head_weights: Tensor | None = None
    target: Tensor | None = None


class CallKind(NamedTuple):
    """Everything about a call that decides which code runs, which is all but the numbers of tokens.

    A size is 0, and a dtype `None`, if the operator has no such input. A latent operator is described by the sparse or
    dense operator that it runs.

    Attributes:
        operator: The name of one of the operators of `Backend`, other than the latent ones.
        device: The device of the inputs.
        dtype: The dtype of attention's inputs.
        heads: `N`.
        key_heads: `G`.
        width: `D`, the width of a key without its rope part.
        rope: `R`, the width of the rope part.
        value: `V`, or `None` if the value is the key itself.
        index_dtype: The dtype of the indexer's query and key.
        weights_dtype: The dtype of the indexer's weights.
        index_heads: `I`.
        index_width: `E`.
        topk: The number of slots of each query.
        in_blocks: Whether this is the expanded form of a latent call, whose keys may come one block at a time.
        lse: Whether attention's log-sum-exp must be differentiable.
        target: Whether sparse attention returns the target, or its loss is given the target.
        head_weights: Whether the loss is given head weights.
        head_width: In sparse latent attention, the width of a head's expanded key.
        head_value: In sparse latent attention, the width of a head's expanded value.
        nonpositive_scale: Whether the logits' scale is zero or negative.
        block_size: In a block operator, the number of keys in a block.
        blocks: The number of blocks that a query selects for each key head. It is 0 in the warm-up's loss.
        local_blocks: In `block_indexer`, how many of the latest blocks are always selected.
        decay_width: In `delta_rule`, 1 if each head has one decay, and `D` if each channel has its own.
        pool_size: In `pooled_indexer_loss`, the number of tokens in a pool.
    """

    operator: str
    device: torch.device
    dtype: torch.dtype | None = None
    heads: int = 0
    key_heads: int = 0
    width: int = 0
    rope: int = 0
    value: int | None = None
    index_dtype: torch.dtype | None = None
    weights_dtype: torch.dtype | None = None
    index_heads: int = 0
    index_width: int = 0
    topk: int = 0
    in_blocks: bool = False
    lse: bool = False
    target: bool = False
    head_weights: bool = False
    head_width: int = 0
    head_value: int = 0
    nonpositive_scale: bool = False
    block_size: int = 0
    blocks: int = 0
    local_blocks: int = 0
    decay_width: int = 0
    pool_size: int = 0

    @classmethod
    def of(
        cls,
        operator: str,
        attention: AttentionInputs | None = None,
        value: Tensor | None = None,
        indexer: IndexerInputs | BlockIndexerInputs | None = None,
        topk: int = 0,
    ) -> "CallKind":
        """Read the kind of a call from those of its inputs that the operator has."""
        first = attention or indexer
        assert first is not None
        kind = cls(operator, first.query.device, topk=topk)
        if attention:
            query, key, query_rope = attention[:3]
            kind = kind._replace(dtype=query.dtype, heads=query.shape[1], key_heads=key.shape[1], width=key.shape[2])
            kind = kind._replace(
                rope=query_rope.shape[2],
                value=None if value is None or value is key else value.shape[2],
                nonpositive_scale=attention.scale <= 0,
            )
        if indexer:
            _, heads, width = indexer.query.shape
            kind = kind._replace(index_dtype=indexer.query.dtype, index_heads=heads, index_width=width)
        if isinstance(indexer, IndexerInputs):
            kind = kind._replace(weights_dtype=indexer.weights.dtype)
        return kind

    @classmethod
    def of_delta(cls, inputs: DeltaInputs) -> "CallKind":
        """Read the kind of a call of `delta_rule` from its inputs."""
        key, (heads, width, value) = inputs.key, state_shape(inputs)
        kind = cls("delta_rule", key.device, key.dtype, heads=heads, key_heads=key.shape[1], width=width, value=value)
        return kind._replace(decay_width=inputs.log_decay.shape[2])

    def with_teacher(self, teacher: Teacher) -> "CallKind":
        """Return the kind of a loss that is given this teacher."""
        return self._replace(target=teacher.target is not None, head_weights=teacher.head_weights is not None)

    @property
    def dtypes(self) -> set[torch.dtype]:
        """The dtypes of attention's inputs and of the indexer's, without that of the indexer's weights."""
        return {dtype for dtype in (self.dtype, self.index_dtype) if dtype is not None}

    def __str__(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in zip(self._fields[1:], self[1:], strict=True) if value)


class Backend(Protocol):
    """The operators that a backend provides. `register_backend` takes an object with any but the latent ones.

    Autocast is off while they run. Attention must be differentiable in its five tensors, and a loss in the indexer's
    three. `value` is `attention.key` itself if the caller passed one tensor as both.
    """

    def lightning_indexer(self, indexer: IndexerInputs, ranges: Tensor, topk: int) -> Tensor:
        """Select each query's `topk` best keys in its range. Ties go to the earlier key.

        Returns:
            int32 `[S, topk]`: key rows in ascending order, then -1 for each unused slot.
        """

    def sparse_attention(
        self, attention: AttentionInputs, value: Tensor, indices: Tensor, ranges: Tensor | None, with_target: bool
    ) -> AttentionOutputs:
        """Compute `softmax(logits) @ value` over each query's selected keys.

        `value` is `[T, G, V]`. The result holds the target if, and only if, `with_target` is set.
        """

    def sparse_indexer_loss(
        self,
        attention: AttentionInputs,
        teacher: Teacher,
        indexer: IndexerInputs,
        indices: Tensor,
        ranges: Tensor | None,
    ) -> Tensor:
        """Compute the scalar `KL(target || softmax(index scores))` over the selected keys, summed over the queries."""

    def dense_attention(self, attention: AttentionInputs, value: Tensor, ranges: Tensor) -> AttentionOutputs:
        """Compute `softmax(logits) @ value` over each query's key range. `value` is `[T, G, V]`."""

    def indexer_softmax_stats(self, indexer: IndexerInputs, ranges: Tensor) -> SoftmaxStats:
        """Compute the statistics `[S]` of the index scores' softmax over each query's key range."""

    def dense_indexer_loss(
        self,
        attention: AttentionInputs,
        teacher: Teacher,
        indexer: IndexerInputs,
        index_stats: SoftmaxStats,
        ranges: Tensor,
    ) -> Tensor:
        """Compute the scalar `KL(target || softmax(index scores))` over the key ranges, summed over the queries."""

    def block_indexer(self, indexer: BlockIndexerInputs, ranges: Tensor, budget: BlockBudget) -> Tensor:
        """Select the latest blocks, and those with the largest score of a visible key. Ties go to the earlier block.

        Returns:
            int32 `[S, G, blocks]`: the blocks' first key rows in ascending order, then -1 for each unused slot.
        """

    def block_attention(
        self, attention: AttentionInputs, value: Tensor, indices: Tensor, ranges: Tensor, block_size: int
    ) -> AttentionOutputs:
        """Compute `softmax(logits) @ value` over the visible keys of the selected blocks. There is no rope part."""

    def block_indexer_loss(
        self,
        attention: AttentionInputs,
        stats: SoftmaxStats,
        indexer: BlockIndexerInputs,
        indices: Tensor | None,
        ranges: Tensor,
        block_size: int,
    ) -> Tensor:
        """Compute each key head's `KL(target || softmax(index scores))`, averaged over them and summed over queries.

        It is over the visible keys of the selected blocks, or over the key ranges if `indices` is `None`.
        """

    def pooled_indexer_loss(
        self,
        attention: AttentionInputs,
        expansions: Expansions | None,
        stats: SoftmaxStats,
        indexer: IndexerInputs,
        ranges: Tensor,
        pools: PoolInputs,
    ) -> Tensor:
        """Compute the scalar `KL(max-pooled target || softmax(index scores))` over the complete pools of the ranges.

        With `expansions`, attention's key is a latent.
        """

    def delta_rule(
        self, inputs: DeltaInputs, initial: Tensor | None, lengths: Sequence[int], with_state: bool
    ) -> tuple[Tensor, Tensor | None]:
        """Run the gated delta rule on `L` sequences of these positive lengths, from the states `[L, N, D, V]` or zeros.

        Returns:
            The output `[S, N, V]`, and the final states if, and only if, `with_state` is set. Both are differentiable
            in the inputs and in the initial states.
        """

    def latent_attention(
        self,
        attention: AttentionInputs,
        expansions: Expansions,
        indices: Tensor | None,
        ranges: Tensor | None,
        with_target: bool,
    ) -> AttentionOutputs:
        """Compute attention on a latent and its expansions. The call is dense if `indices` is `None`."""

    def latent_indexer_loss(
        self,
        attention: AttentionInputs,
        expansions: Expansions,
        teacher: Teacher,
        indexer: IndexerInputs,
        indices: Tensor | None,
        ranges: Tensor | None,
    ) -> Tensor:
        """Compute the indexer loss on a latent and its key expansion. The call is dense if `indices` is `None`."""


def state_shape(inputs: DeltaInputs) -> tuple[int, int, int]:
    """Return `(N, D, V)`, the shape of one sequence's state."""
    return inputs.value.shape[1], inputs.key.shape[2], inputs.value.shape[2]


def accumulation_dtype(tensor: Tensor) -> torch.dtype:
    """Return the dtype of statistics, losses and accumulators: fp32, or fp64 for fp64 inputs."""
    return torch.promote_types(tensor.dtype, torch.float32)


def without_autocast(device: torch.device) -> AbstractContextManager[object]:
    """Turn autocast off, since it would downcast the sums that the operators keep in fp32."""
    return nullcontext() if device.type == "meta" else torch.autocast(device.type, enabled=False)


def exp_(tensor: Tensor) -> Tensor:
    """Compute `exp` in place."""
    # On a CPU `exp2` is 3 times faster than `exp`, and 40 times where the result underflows.
    return tensor.mul_(math.log2(math.e)).exp2_()
