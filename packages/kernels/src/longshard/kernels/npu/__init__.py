"""The `npu` backend, for Ascend. Importing torch_npu, which torch does by itself, registers the kernels it calls."""

import torch
from torch import Tensor

from ..backend import CallKind
from ..custom_ops.operators import CustomOperators
from ..problems import Kernels
from ..ranges import to_device
from ..segmented.calls import copies_too_much
from . import dense, indexer, limits, sparse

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


def unsupported_reason(kind: CallKind) -> str | None:
    """Check a kind of call against the vendor's limits for training. The vendor's kernels check none of them."""
    if not hasattr(torch.ops.npu, _KERNELS[kind.operator]):
        return f"torch_npu is not installed, or has no {_KERNELS[kind.operator]}"
    if kind.lse or kind.target or kind.head_weights:
        return "it has no return_lse, return_target, target or head_weights"
    if kind.dtypes not in ({torch.float16}, {torch.bfloat16}):
        return "it takes all fp16 or all bf16"
    if kind.index_heads > indexer.HEADS[-1] or kind.index_width > indexer.WIDTH:
        return "it takes up to 64 indexer heads, up to 128 wide"
    if kind.topk % _TOPK_STEP or kind.topk > _MAX_TOPK:
        return "it takes a top-k from 1024 to 8192, in steps of 1024"
    if not kind.dtype:
        return None
    return _sparse_unsupported_reason(kind) if kind.topk else _dense_unsupported_reason(kind)


def _sparse_unsupported_reason(kind: CallKind) -> str | None:
    heads = dense.LOSS_HEADS if kind.index_dtype else (1, 2, 4, 8, 16, 32, 64, 128)
    if kind.heads not in heads:
        return f"it takes {', '.join(map(str, heads))} heads here"
    if (kind.key_heads, kind.width, kind.rope, kind.value) != (1, 512, 64, None):
        return "it takes one key head of width 512 + 64, with the value being the key"
    return None


def _dense_unsupported_reason(kind: CallKind) -> str | None:
    heads, width = (dense.LOSS_HEADS[-1], dense.LOSS_WIDTH) if kind.index_dtype else (256, 768)
    if kind.heads > heads or max(kind.width + kind.rope, kind.value or 0) > width:
        return f"it takes up to {heads} heads here, up to {width} wide with their rope part"
    return None


def unsupported_keys_reason(kind: CallKind, ranges: Tensor | None, indices: Tensor | None) -> str | None:
    """Check which keys the queries see against the vendor's limits. Only `indices` make the host wait."""
    if ranges is None:
        return "it needs key_ranges beside topk_indices"
    host = ranges.cpu()
    sizes = host.diff()
    if kind.operator == "lightning_indexer" and (sizes > limits.MAX_INDEXER_KEYS).any():
        return f"a query may see {limits.MAX_INDEXER_KEYS:,} keys at most"
    if copies_too_much(host, causal=bool(kind.topk)):
        return f"the key ranges are not causal runs of documents{'' if kind.topk else ', nor windows'}"
    if indices is not None:
        # The vendor does not look for -1: it reads as many indices as the query has keys.
        read = torch.arange(kind.topk, device=kind.device) < to_device(sizes, kind.device)
        if (read != (indices >= 0)).any():
            return "it needs as many topk_indices as lightning_indexer chose from these key_ranges, and those first"
    return None


def indices_for_dense_loss(head_width: int, keys: int) -> int:
    """Return how many indices `all_keys` makes for each query, or 0 for none. `head_width` includes the rope part."""
    slots = max(1, -(-keys // _TOPK_STEP)) * _TOPK_STEP
    return slots if head_width > dense.LOSS_WIDTH and slots <= _MAX_TOPK else 0


def all_keys(absorbed: CallKind, head_width: int, ranges: Tensor) -> Tensor | None:
    """Return the indices of all visible keys, if the sparse loss can replace a dense one whose heads are too wide."""
    if not len(ranges):
        return None
    kind = absorbed._replace(topk=indices_for_dense_loss(head_width + absorbed.rope, int(ranges.diff().max())))
    if not kind.topk or unsupported_reason(kind) or unsupported_keys_reason(kind, ranges, None):
        return None
    start, end = to_device(ranges.int(), kind.device).split(1, 1)
    indices: Tensor = start + torch.arange(kind.topk, dtype=torch.int32, device=kind.device)
    return indices.masked_fill_(indices >= end, -1)
