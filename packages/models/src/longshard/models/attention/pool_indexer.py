"""Qwen4's indexer, which scores the mean key of each pool of tokens."""

from typing import cast

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from longshard.kernels.backend import accumulation_dtype

from ..rope import Angles, rotate_halves
from .block_indexer import OffsetNorm


class PoolIndexer(nn.Module):
    """The indexer that `convert` adds for pools. Its weights are named, and mean the same, as in transformers' own."""

    def __init__(self, config: PreTrainedConfig, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__()
        self.index_head_dim: int = config.index_head_dim
        self.compress_ratio: int = config.index_pool_size
        width, eps = self.index_head_dim, config.rms_norm_eps
        rows = (config.index_n_heads + 1) * width
        self.index_qk_proj = nn.Linear(config.hidden_size, rows, bias=False, device=device, dtype=dtype)
        self.q_layernorm, self.k_layernorm = (OffsetNorm(width, eps, device, dtype) for _ in range(2))


def pool_index_heads(indexer: nn.Module, hidden: Tensor) -> Tensor:
    """Return `[B, S, I + 1, width]`: the query heads and then the key, before their norms."""
    own = cast(PoolIndexer, indexer)
    return cast(Tensor, own.index_qk_proj(hidden).unflatten(2, (-1, own.index_head_dim)))


def pool_index_rows(heads: Tensor, angles: Angles) -> Tensor:
    """Return each token's key beside its angles, `[B, S, 1, W]`. A pool is rotated as its first token is."""
    key = heads[:, :, -1:]
    return torch.cat([key, *(each[:, :, None].expand(len(key), -1, -1, -1).to(key.dtype) for each in angles)], 3)


def pool_index_key(indexer: nn.Module, groups: Tensor) -> Tensor:
    """Turn the `pool_index_rows` of each pool's tokens, `[B, P, size, W]`, into its key, `[B, P, 1, width]`."""
    own = cast(PoolIndexer, indexer)
    keys, angles = groups.tensor_split([own.index_head_dim], 3)
    cos, sin = angles[:, :, 0].detach().chunk(2, 2)
    mean = keys.mean(2, keepdim=True, dtype=accumulation_dtype(keys)).to(keys.dtype)
    return rotate_halves(own.k_layernorm(mean), (cos, sin))


def pool_index_query(indexer: nn.Module, heads: Tensor, angles: Angles) -> tuple[Tensor, Tensor]:
    """Return the queries `[B, S, I, width]`, and their constant weights `[B, S, I]`."""
    own = cast(PoolIndexer, indexer)
    query = rotate_halves(own.q_layernorm(heads[:, :, :-1]), angles)
    return query, query.new_full(query.shape[:3], own.index_head_dim**-0.5, dtype=accumulation_dtype(query))
