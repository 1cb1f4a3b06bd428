"""The `npu` backend, for Ascend. Importing torch_npu, which torch does by itself, registers the kernels it calls."""

import torch
from torch import Tensor

from ..backend import Shape
from ..custom_ops.operators import CustomOperators
from ..latent.problem import Kernels
from ..ranges import to_device
from . import dense, indexer, segments, sparse

OPERATORS = CustomOperators(
    "npu_",
    indexer.select,
    indexer.softmax_stats,
    Kernels(sparse.forward, sparse.backward, sparse.loss, needs_ranges=True),
    Kernels(dense.forward, dense.backward, dense.loss),
)

_TOPK_STEP, _MAX_TOPK = 1024, 8192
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
    if shape.dtypes not in ({torch.float16}, {torch.bfloat16}):
        return "it takes all fp16 or all bf16"
    if shape.index_heads > indexer.HEADS[-1] or shape.index_width > indexer.WIDTH:
        return "it takes up to 64 indexer heads, up to 128 wide"
    if shape.topk % _TOPK_STEP or shape.topk > _MAX_TOPK:
        return "it takes a top-k from 1024 to 8192, in steps of 1024"
    if not shape.dtype:
        return None
    return _sparse_objection(shape) if shape.topk else _dense_objection(shape)


def _sparse_objection(shape: Shape) -> str | None:
    heads = dense.LOSS_HEADS if shape.index_dtype else (1, 2, 4, 8, 16, 32, 64, 128)
    if shape.heads not in heads:
        return f"it takes {', '.join(map(str, heads))} heads here"
    if (shape.key_heads, shape.width, shape.rope, shape.value) != (1, 512, 64, None):
        return "it takes one key head of width 512 + 64, with the value being the key"
    return None


def _dense_objection(shape: Shape) -> str | None:
    heads, width = (dense.LOSS_HEADS[-1], dense.LOSS_WIDTH) if shape.index_dtype else (256, 768)
    if shape.heads > heads or max(shape.width + shape.rope, shape.value or 0) > width:
        return f"it takes up to {heads} heads here, up to {width} wide with their rope part"
    return None


def keys_objection(shape: Shape, ranges: Tensor | None, indices: Tensor | None) -> str | None:
    """The vendor's limits on which keys the queries see. Only `indices` make the host wait."""
    if ranges is None:
        return "it needs key_ranges beside topk_indices"
    host = ranges.cpu()
    sizes = host.diff()
    if shape.operator == "lightning_indexer" and (sizes > segments.MAX_INDEXER_KEYS).any():
        return f"a query may see {segments.MAX_INDEXER_KEYS:,} keys at most"
    if segments.copies_too_much(host, causal=bool(shape.topk)):
        return f"the key ranges are not causal runs of documents{'' if shape.topk else ', nor windows'}"
    if indices is not None:
        # The vendor does not look for -1: it reads as many indices as the query has keys.
        read = torch.arange(shape.topk, device=shape.device) < to_device(sizes, shape.device)
        if (read != (indices >= 0)).any():
            return "it needs as many topk_indices as lightning_indexer chose from these key_ranges, and those first"
    return None


def indices_for_dense_loss(head_width: int, keys: int) -> int:
    """How many `all_keys` makes for a query, or 0 for none. `head_width` includes the rope part."""
    slots = max(1, -(-keys // _TOPK_STEP)) * _TOPK_STEP
    return slots if head_width > dense.LOSS_WIDTH and slots <= _MAX_TOPK else 0


def all_keys(absorbed: Shape, head_width: int, ranges: Tensor) -> Tensor | None:
    """Indices of every visible key, if the sparse loss can take a dense latent one whose heads are too wide."""
    if not len(ranges):
        return None
    shape = absorbed._replace(topk=indices_for_dense_loss(head_width + absorbed.rope, int(ranges.diff().max())))
    if not shape.topk or objection(shape) or keys_objection(shape, ranges, None):
        return None
    start, end = to_device(ranges.int(), shape.device).split(1, 1)
    indices: Tensor = start + torch.arange(shape.topk, dtype=torch.int32, device=shape.device)
    return indices.masked_fill_(indices >= end, -1)
