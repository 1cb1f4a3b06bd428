"""The `npu` backend, for Ascend. Importing torch_npu, which torch does by itself, registers the kernels it calls."""

import torch
from torch import Tensor

from ..backend import Backend, Shape
from . import segments, vendor

OPERATORS: Backend = vendor

_KERNELS = {
    "lightning_indexer": "npu_lightning_indexer",
    "sparse_attention": "npu_sparse_flash_attention",
    "sparse_indexer_loss": "npu_sparse_lightning_indexer_grad_kl_loss",
    "dense_attention": "npu_fusion_attention",
    "indexer_softmax_stats": "npu_dense_lightning_indexer_softmax_lse",
    "dense_indexer_loss": "npu_dense_lightning_indexer_grad_kl_loss",
}


def objection(shape: Shape) -> str | None:
    """The vendor's limits for training. Its kernels check none of them."""
    if not hasattr(torch.ops.npu, _KERNELS[shape.operator]):
        return f"torch_npu is not installed, or has no {_KERNELS[shape.operator]}"
    if shape.lse or shape.target or shape.head_weights:
        return "it has no return_lse, return_target, target or head_weights"
    if shape.in_blocks:
        return "its causal mask needs each query's keys in one block"
    if shape.dtypes not in ({torch.float16}, {torch.bfloat16}):
        return "it takes all fp16 or all bf16"
    if shape.index_dtype and (shape.index_heads not in (8, 16, 32, 64) or shape.index_width != 128):
        return "it takes 8, 16, 32 or 64 indexer heads of width 128"
    if shape.topk % 1024 or shape.topk > 8192:
        return "it takes a top-k from 1024 to 8192, in steps of 1024"
    if shape.dtype:
        heads = (32, 64, 128) if shape.index_dtype else (1, 2, 4, 8, 16, 32, 64, 128)
        if shape.heads not in heads:
            return f"it takes {', '.join(map(str, heads))} heads here"
        found = (shape.key_heads, shape.width, shape.rope)
        if shape.topk and (found, shape.value) != ((1, 512, 64), None):
            return "it takes one key head of width 512 + 64, with the value being the key"
        if not shape.topk and (found != (shape.heads, 128, 64) or shape.value not in (None, 128)):
            return "it takes as many key heads as heads, of width 128 + 64, and values of width 128"
    return None


def ranges_objection(ranges: Tensor | None) -> str | None:
    return "it needs key_ranges beside topk_indices" if ranges is None else segments.objection(ranges)
