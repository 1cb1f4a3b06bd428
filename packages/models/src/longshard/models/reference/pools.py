"""The definition of a selection of pools, for one document."""

from typing import cast

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from ..attention.pool_indexer import PoolIndexer
from ..rope import Angles, rotate_halves


def pool_scores(indexer: nn.Module, hidden: Tensor, angles: Angles) -> Tensor:
    """Return an added indexer's scores, `[tokens, pools]`, with -inf for the pools that are not complete yet."""
    own, (cos, sin), tokens = cast(PoolIndexer, indexer), angles, hidden.shape[1]
    size, heads = own.compress_ratio, own.index_qk_proj(hidden).unflatten(2, (-1, own.index_head_dim))
    query = rotate_halves(own.q_layernorm(heads[:, :, :-1]), angles)[0]
    means = pad(heads[:, :, -1], (0, 0, 0, -tokens % size)).unflatten(1, (-1, size)).mean(2, keepdim=True)
    key = rotate_halves(own.k_layernorm(means), (cos[:, ::size], sin[:, ::size]))[0, :, 0]
    dtype = torch.promote_types(query.dtype, torch.float32)
    scores: Tensor = nn.functional.relu(query.to(dtype) @ key.to(dtype).T).sum(1) * own.index_head_dim**-0.5
    complete = torch.arange(1, tokens + 1, device=hidden.device)[:, None] // size
    return scores.masked_fill(torch.arange(len(key), device=hidden.device) >= complete, -torch.inf)


def attended_tokens(pools: Tensor, size: int) -> Tensor:
    """List the tokens of the pools `[tokens, slots]` and of each query's tail, with -1 in unused slots."""
    positions = torch.arange(len(pools), device=pools.device)[:, None]
    with_tail = torch.cat([pools, (positions + 1) // size], 1)
    tokens = (with_tail[..., None] * size + torch.arange(size, device=pools.device)).flatten(1)
    return tokens.masked_fill((tokens < 0) | (tokens > positions), -1)


def largest_in_pools(probabilities: Tensor, size: int) -> Tensor:
    """Turn `[..., tokens]` into `[..., pools]`."""
    return torch.unflatten(pad(probabilities, (0, -probabilities.shape[-1] % size)), -1, (-1, size)).amax(-1)
