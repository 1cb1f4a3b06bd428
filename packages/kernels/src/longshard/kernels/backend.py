"""What a backend is given, and what it must provide.

Backends see one checked form only: no batch dimension (rows are laid end to end), and no missing rope (it has width
0). `S` counts queries, `T` keys, `N` heads, `G` key heads and `I` indexer heads.

    ranges    int `[S, 2]`: the keys `[start, end)` of each query, on the host or the device
    indices   int `[S, topk]`: key rows, negative for an unused slot

The sparse operators get the ranges that their indices were chosen from, if the caller gave them.
"""

import math
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

SPARSE_SCRATCH = 2**30
"""The most half-precision values, such as probabilities, that sparse attention on a GPU holds between its kernels."""
DENSE_WEIGHTS = 2**30
"""The most gradients of logits that a dense backward on a GPU holds at once."""
SCORES = 2**27
"""The most index scores and target probabilities that a GPU holds at once."""


class Attention(NamedTuple):
    """The inputs of the logits `scale * (query . key + query_rope . key_rope)`."""

    query: Tensor  # [S, N, D]
    key: Tensor  # [T, G, D]
    query_rope: Tensor  # [S, N, R]
    key_rope: Tensor  # [T, G, R]
    scale: float

    def detach(self) -> "Attention":
        return Attention(
            self.query.detach(), self.key.detach(), self.query_rope.detach(), self.key_rope.detach(), self.scale
        )


class Indexer(NamedTuple):
    """The inputs of the scores `sum over heads of weight * relu(query . key)`."""

    query: Tensor  # [S, I, D]
    key: Tensor  # [T, D]
    weights: Tensor  # [S, I]


class Expansions(NamedTuple):
    """From a latent, which then stands in `Attention.key`, to every head's key and value."""

    key: Tensor  # [C, N, D]
    value: Tensor  # [C, N, V]
    applied: bool
    """Whether it is cheaper to apply them to the latent than to the queries and the output."""


class Stats(NamedTuple):
    """A softmax's statistics: `[S, N]` for attention, `[S]` for the indexer. Zero for a query without keys.

    Attention's `sum` is differentiable with `max` held constant, so that `max + log(sum)` has the right gradient.
    """

    max: Tensor
    sum: Tensor


class AttentionOutputs(NamedTuple):
    output: Tensor  # [S, N, V]
    stats: Stats
    target: Tensor | None = None
    """`[S, topk]`, if it was asked for: each slot's probability, averaged over the heads."""


class Teacher(NamedTuple):
    """What an indexer loss is told about the attention that it imitates."""

    stats: Stats
    head_weights: Tensor | None = None
    """`[S, N]`, in place of 1 / N. Each row sums to 1."""
    target: Tensor | None = None
    """Sparse attention's own, which spares the loss the logits."""


class Shape(NamedTuple):
    """What decides which code a call runs: everything but the numbers of tokens. 0 means that the call has none."""

    operator: str
    device: torch.device
    dtype: torch.dtype | None = None
    heads: int = 0
    key_heads: int = 0
    width: int = 0
    rope: int = 0
    value: int | None = None
    """`None` if the value is the key."""
    index_dtype: torch.dtype | None = None
    weights_dtype: torch.dtype | None = None
    index_heads: int = 0
    index_width: int = 0
    topk: int = 0
    in_blocks: bool = False
    """Whether each query's keys come a block at a time."""
    lse: bool = False
    """Whether attention's log-sum-exp must be differentiable."""
    target: bool = False
    """Whether sparse attention returns the target, or its loss is given it."""
    head_weights: bool = False
    head_width: int = 0
    """Of a head's own key in sparse latent attention, which expands short documents. The next is of its value."""
    head_value: int = 0

    @classmethod
    def of(
        cls,
        operator: str,
        attention: Attention | None = None,
        value: Tensor | None = None,
        indexer: Indexer | None = None,
        topk: int = 0,
    ) -> "Shape":
        first = attention or indexer
        assert first is not None
        shape = cls(operator, first.query.device, topk=topk)
        if attention:
            query, key, query_rope = attention[:3]
            shape = shape._replace(dtype=query.dtype, heads=query.shape[1], key_heads=key.shape[1], width=key.shape[2])
            shape = shape._replace(
                rope=query_rope.shape[2], value=None if value is None or value is key else value.shape[2]
            )
        if indexer:
            _, heads, width = indexer.query.shape
            shape = shape._replace(index_dtype=indexer.query.dtype, index_heads=heads, index_width=width)
            shape = shape._replace(weights_dtype=indexer.weights.dtype)
        return shape

    def taught_by(self, teacher: Teacher) -> "Shape":
        return self._replace(target=teacher.target is not None, head_weights=teacher.head_weights is not None)

    @property
    def dtypes(self) -> set[torch.dtype]:
        return {dtype for dtype in (self.dtype, self.index_dtype) if dtype is not None}

    def __str__(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in zip(self._fields[1:], self[1:], strict=True) if value)


class Backend(Protocol):
    """The operators, differentiable. `value` is `attention.key` itself where the caller passed one tensor."""

    def lightning_indexer(self, indexer: Indexer, ranges: Tensor, topk: int) -> Tensor: ...

    def sparse_attention(
        self, attention: Attention, value: Tensor, indices: Tensor, ranges: Tensor | None, with_target: bool
    ) -> AttentionOutputs: ...

    def sparse_indexer_loss(
        self, attention: Attention, teacher: Teacher, indexer: Indexer, indices: Tensor, ranges: Tensor | None
    ) -> Tensor: ...

    def dense_attention(self, attention: Attention, value: Tensor, ranges: Tensor) -> AttentionOutputs: ...

    def indexer_softmax_stats(self, indexer: Indexer, ranges: Tensor) -> Stats: ...

    def dense_indexer_loss(
        self, attention: Attention, teacher: Teacher, indexer: Indexer, index_stats: Stats, ranges: Tensor
    ) -> Tensor: ...

    def latent_attention(
        self,
        attention: Attention,
        expansions: Expansions,
        indices: Tensor | None,
        ranges: Tensor | None,
        with_target: bool,
    ) -> AttentionOutputs: ...

    def latent_indexer_loss(
        self,
        attention: Attention,
        expansions: Expansions,
        teacher: Teacher,
        indexer: Indexer,
        indices: Tensor | None,
        ranges: Tensor | None,
    ) -> Tensor: ...


def wide_dtype(tensor: Tensor) -> torch.dtype:
    """The dtype of statistics, losses and sums: fp32, or fp64 for fp64 inputs."""
    return torch.promote_types(tensor.dtype, torch.float32)


def without_autocast(device: torch.device) -> AbstractContextManager[object]:
    """It would round the sums that the operators promise to keep in fp32."""
    return nullcontext() if device.type == "meta" else torch.autocast(device.type, enabled=False)


def exp_(tensor: Tensor) -> Tensor:
    # On a CPU `exp2` is 3 times faster than `exp`, and 40 times where the result underflows.
    return tensor.mul_(math.log2(math.e)).exp2_()
