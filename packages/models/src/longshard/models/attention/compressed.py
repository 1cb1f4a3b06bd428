"""DeepSeek-V4's attention, over a sliding window, compressed entries and a sink for each head.

An entry is a key that a compressor pools from a group of tokens. The private classes below only declare the attributes
of transformers' modules that are used here.
"""

from collections.abc import Mapping
from typing import cast

import torch
from torch import Tensor, nn

from longshard.dsa import KeyPattern, WindowedQueries
from longshard.kernels.backend import accumulation_dtype

from ..rope import Angles, rotate_last_pairs
from .normed_rotation import normed_rotation


class _Pooling(nn.Module):
    kv_proj: nn.Linear
    gate_proj: nn.Linear
    position_bias: nn.Parameter
    kv_norm: nn.Module
    rotary_emb: nn.Module
    compress_rate: int
    head_dim: int


class _Scorer(nn.Module):
    weights_proj: nn.Linear
    softmax_scale: float
    weights_scaling: float


class _Indexer(_Pooling):
    q_b_proj: nn.Linear
    scorer: _Scorer


class _Compressor(_Pooling):
    overlap_groups: int
    indexer: _Indexer


class _Attention(nn.Module):
    q_a_proj: nn.Linear
    q_a_norm: nn.Module
    q_b_proj: nn.Linear
    q_b_norm: nn.Module
    kv_proj: nn.Linear
    kv_norm: nn.Module
    o_a_proj: nn.Linear
    o_b_proj: nn.Linear
    sinks: nn.Parameter
    compressor: _Compressor
    rope_layer_type: str
    sliding_window: int
    head_dim: int
    scaling: float


def key_pattern(module: nn.Module) -> KeyPattern:
    """Read the window and the compression rate of one of transformers' attention modules."""
    attention = cast(_Attention, module)
    if (compressor := cast(_Compressor | None, attention.compressor)) is None:
        return KeyPattern(attention.sliding_window)
    return KeyPattern(attention.sliding_window, compressor.compress_rate, compressor.overlap_groups)


class CompressedAttention:
    """The `CompressorSteps` of one call of an attention module.

    Args:
        module: transformers' attention module.
        hidden: Its input, `[B, S, hidden size]`.
        angles: The rotary embedding's outputs for these tokens, by layer type.
    """

    def __init__(self, module: nn.Module, hidden: Tensor, angles: Mapping[str, Angles]) -> None:
        self.module = cast(_Attention, module)
        self.hidden = hidden
        self.angles = angles[self.module.rope_layer_type]

    def index_key(self) -> Tensor:
        """Return each token's input to the indexer's compressor, computed from the detached hidden states."""
        return _values_and_gates(self.module.compressor.indexer, self.hidden.detach())

    def entry_rows(self) -> Tensor:
        """Return each token's input to attention's compressor."""
        return _values_and_gates(self.module.compressor, self.hidden)

    def keys(self) -> list[Tensor]:
        """Return the window's keys, `[B, S, 1, head_dim]`, which are also its values."""
        module = self.module
        return [rotate_last_pairs(module.kv_norm(module.kv_proj(self.hidden))[:, :, None], self.angles)]

    def pool_index(self, groups: Tensor, positions: Tensor) -> Tensor:
        """Pool groups of the rows from `index_key` into one index key per entry."""
        return _pool_entries(self.module.compressor.indexer, groups, positions)

    def pool(self, groups: Tensor, positions: Tensor) -> Tensor:
        """Pool groups of the rows from `entry_rows` into entries."""
        return _pool_entries(self.module.compressor, groups, positions)

    def queries(self) -> WindowedQueries:
        """Return the queries after their norm and RoPE, `[B, S, N, head_dim]`, with the sinks and the softmax scale."""
        module = self.module
        self._query_latent: Tensor = module.q_a_norm(module.q_a_proj(self.hidden))
        heads = module.q_b_proj(self._query_latent).unflatten(2, (-1, module.head_dim))
        query = normed_rotation(heads, self.angles, cast(float, module.q_b_norm.variance_epsilon))
        return WindowedQueries(query, module.sinks, module.scaling)

    def index_query(self) -> tuple[Tensor, Tensor]:
        """Return the indexer's query `[B, S, index_heads, index_dim]` and its head weights `[B, S, index_heads]`."""
        indexer = self.module.compressor.indexer
        heads, scorer = indexer.q_b_proj(self._query_latent.detach()), indexer.scorer
        query = rotate_last_pairs(heads.unflatten(2, (-1, indexer.head_dim)), self.angles)
        weights = scorer.weights_proj(self.hidden.detach().to(scorer.weights_proj.weight.dtype))
        return query, weights.to(accumulation_dtype(weights)) * (scorer.softmax_scale * scorer.weights_scaling)

    def output(self, heads: Tensor) -> Tensor:
        """Project the heads' outputs, `[B, S, N, head_dim]`, to `[B, S, hidden size]`."""
        module, (cos, sin) = self.module, self.angles
        # The values are the keys, so they are rotated too. The query's inverse rotation makes that relative to it.
        groups = rotate_last_pairs(heads, (cos, -sin)).flatten(2).unflatten(2, (-1, module.o_a_proj.in_features))
        output: Tensor = module.o_b_proj(module.o_a_proj(groups).flatten(2))
        return output


def _values_and_gates(module: _Pooling, hidden: Tensor) -> Tensor:
    """Project each token to the values that will be pooled, followed by their gate logits."""
    return torch.cat(
        [each(hidden).unflatten(2, (-1, module.head_dim)) for each in (module.kv_proj, module.gate_proj)], 3
    )


def _pool_entries(module: _Pooling, groups: Tensor, positions: Tensor) -> Tensor:
    """Average each group's values, weighted by a softmax of the gates over its tokens, separately for each channel."""
    values, gates = groups.chunk(2, 3)
    bias = module.position_bias.unflatten(1, (-1, module.head_dim)).transpose(0, 1).flatten(0, 1)
    gates = gates + bias.to(accumulation_dtype(gates))
    if earlier := len(bias) - module.compress_rate:
        before_start = positions[:, None] + torch.arange(-earlier, module.compress_rate, device=groups.device) < 0
        gates = gates.masked_fill(before_start[:, :, None], -torch.inf)
    entries = module.kv_norm((values * gates.softmax(2)).sum(2).to(groups.dtype))
    return rotate_last_pairs(entries[:, :, None], module.rotary_emb(entries, positions[None], "compress"))
