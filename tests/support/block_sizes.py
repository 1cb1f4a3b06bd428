"""The sizes of real models that select blocks of keys."""

from typing import NamedTuple

import torch

from tests.support.dsa_inputs import SCALE, leaves


class BlockSize(NamedTuple):
    heads: int
    key_heads: int
    width: int
    """Of a key, a value and an index key."""
    block_size: int
    blocks: int


BLOCK_SIZES = {"qwen3": BlockSize(32, 8, 128, 128, 16), "minimax": BlockSize(64, 4, 128, 128, 16)}
SMALL_BLOCK_SIZES = {"smollm2": BlockSize(9, 3, 64, 16, 16), "smollm2, blocks of 128": BlockSize(9, 3, 64, 128, 16)}


def sized_block_inputs(size, queries, keys, dtype=torch.bfloat16, device="cpu"):
    """TND inputs that require gradients. Logits and scores are near 1."""
    shapes = {
        "query": (queries, size.heads),
        "key": (keys, size.key_heads),
        "value": (keys, size.key_heads),
        "query_index": (queries, size.key_heads),
        "key_index": (keys, 1),
    }
    spreads = {"query": size.width**-0.5 / SCALE, "query_index": size.width**-0.5}
    drawn = {name: torch.randn(*shape, size.width, device=device) for name, shape in shapes.items()}
    return leaves({name: spreads.get(name, 1) * tensor for name, tensor in drawn.items()}, dtype)
