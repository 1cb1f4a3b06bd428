"""Triton's and Ascend's kernels on shapes alone. They count a launch, and compute nothing."""

import torch

from longshard.kernels import choice

from . import log, memory


def install(device_type):
    choice._failed_check = lambda *_: None  # a backend's first use compares values
    if device_type == "npu":
        for name, results in _ASCEND.items():
            setattr(torch.ops.npu, name, _counted(name, results))
        return
    from longshard.kernels import triton

    choice._FOR_DEVICE["pretend"] = "triton"
    triton.unsupported_reason, triton.launching.run = lambda *_: None, _launch


def _launch(_name, kernel, _grid, arguments):
    log.current().launches[f"triton {kernel.__name__}"] += 1
    for tensor in filter(memory.on_device, arguments.values()):
        memory.block_of(tensor).forget_values()


def _counted(name, results):
    def run(*args, **kwargs):
        log.current().launches[name] += 1
        return results(*args, **kwargs)

    return run


def _like(*tensors):
    return tuple(tensor.new_empty(tensor.shape) for tensor in tensors)


def _stats(query, *shape):
    return tuple(query.new_empty(shape, dtype=torch.float32) for _ in range(2))


def _loss(_query, _key, index_query, index_key, weights, *_, **__):
    return *_like(index_query, index_key, weights), weights.new_empty(1, dtype=torch.float32)


def _grouped_matmul(left, right, *, group_list, group_type, **_):
    return [left[0].new_empty(*[len(group_list)] * (group_type == 2), len(left[0]), right[0].shape[-1])]


# What the vendor's kernels return. The workspace that they allocate for themselves is unknown.
_ASCEND = {
    "npu_lightning_indexer": lambda q, *_, sparse_count, **__: (q.new_empty(len(q), 1, sparse_count).int(), None),
    "npu_sparse_flash_attention": lambda q, *_, **__: (*_like(q), *_stats(q, 1, *q.shape[:2])),
    "npu_sparse_flash_attention_grad": lambda *qkv, query_rope, key_rope, **_: _like(*qkv[:3], query_rope, key_rope),
    "npu_sparse_lightning_indexer_grad_kl_loss": _loss,
    "npu_fusion_attention": lambda q, _k, v, **_: (q.new_empty(*q.shape[:2], v.shape[2]), *_stats(q, *q.shape[:2], 8)),
    "npu_fusion_attention_grad": lambda *qkv, **_: _like(*qkv[:3]),
    "npu_dense_lightning_indexer_softmax_lse": lambda q, *_, **__: _stats(q, 1, len(q)),
    "npu_dense_lightning_indexer_grad_kl_loss": _loss,
    "npu_grouped_matmul": _grouped_matmul,
}
