"""MiniMax-M3's indexer, which scores blocks of keys for each key head."""

from typing import cast

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from ..rope import Angles, rotate_halves


class BlockIndexer(nn.Module):
    """The indexer that `convert` adds for blocks. Its weights are named, and mean the same, as in transformers' own."""

    def __init__(self, config: PreTrainedConfig, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__()
        self.head_dim: int = config.index_head_dim
        self.block_size: int = config.index_block_size
        hidden, queries = config.hidden_size, config.index_n_heads * self.head_dim
        self.q_proj = nn.Linear(hidden, queries, bias=False, device=device, dtype=dtype)
        self.k_proj = nn.Linear(hidden, self.head_dim, bias=False, device=device, dtype=dtype)
        eps = getattr(config, "rms_norm_eps", 1e-6)
        self.q_norm, self.k_norm = (OffsetNorm(self.head_dim, eps, device, dtype) for _ in range(2))


class OffsetNorm(nn.Module):
    """An RMS norm whose gain is 1 plus its weight."""

    def __init__(self, width: int, eps: float, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.zeros(width, device=device, dtype=dtype)), eps

    def forward(self, heads: Tensor) -> Tensor:
        """Normalize the last dimension."""
        dtype = torch.promote_types(heads.dtype, torch.float32)
        gain = 1 + self.weight.to(dtype)
        return nn.functional.rms_norm(heads.to(dtype), gain.shape, gain, self.eps).to(heads.dtype)


def block_index_key(indexer: nn.Module, hidden: Tensor, angles: Angles) -> Tensor:
    """Return the one key head, `[B, S, 1, head_dim]`, of a `BlockIndexer` or of transformers' own."""
    own = cast(BlockIndexer, indexer)
    return rotate_halves(own.k_norm(own.k_proj(hidden)[:, :, None]), angles)


def block_index_query(indexer: nn.Module, hidden: Tensor, angles: Angles) -> tuple[Tensor, Tensor]:
    """Return the queries `[B, S, G, head_dim]`, and the constant weights `[B, S, G]` that scale them in the loss."""
    own = cast(BlockIndexer, indexer)
    query = rotate_halves(own.q_norm(own.q_proj(hidden).unflatten(2, (-1, own.head_dim))), angles)
    dtype = torch.promote_types(query.dtype, torch.float32)
    return query, query.new_full(query.shape[:3], own.head_dim**-0.5, dtype=dtype)
