"""The definition of a selection of blocks, for one document. Each query has a row for each key head."""

from typing import cast

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from ..attention.block_indexer import BlockIndexer
from ..rope import Angles, rotate_halves
from ..sizes import Sizes


def token_scores(indexer: nn.Module, hidden: Tensor, angles: Angles) -> Tensor:
    """Return `query . key / sqrt(width)`, `[tokens, key heads, tokens]`, with -inf for the future."""
    own = cast(BlockIndexer, indexer)
    query, key = (
        rotate_halves(norm(projection(hidden).unflatten(2, (-1, own.head_dim))), angles)[0]
        for projection, norm in ((own.q_proj, own.q_norm), (own.k_proj, own.k_norm))
    )
    dtype = torch.promote_types(query.dtype, torch.float32)
    scores: Tensor = query.to(dtype) @ key[:, 0].to(dtype).T * own.head_dim**-0.5
    positions = torch.arange(len(scores), device=scores.device)
    return scores.masked_fill(positions > positions[:, None, None], -torch.inf)


def block_scores(scores: Tensor, sizes: Sizes) -> Tensor:
    """Pool `token_scores` into `[tokens, key heads, blocks]`. The blocks that are always selected get inf."""
    size, tokens = sizes.block_size, len(scores)
    pooled: Tensor = pad(scores, (0, -tokens % size), value=-torch.inf).unflatten(2, (-1, size)).amax(3)
    own_blocks = torch.arange(tokens, device=scores.device)[:, None, None] // size
    distances = own_blocks - torch.arange(pooled.shape[2], device=scores.device)
    return pooled.masked_fill((distances >= 0) & (distances < sizes.local_blocks), torch.inf)


def tokens_in(blocks: Tensor, size: int) -> Tensor:
    """List the visible tokens of the blocks `[tokens, key heads, slots]`, with -1 in unused slots."""
    keys = (blocks[..., None] * size + torch.arange(size, device=blocks.device)).flatten(2)
    positions = torch.arange(len(blocks), device=blocks.device)[:, None, None]
    return keys.masked_fill((keys < 0) | (keys > positions), -1)
