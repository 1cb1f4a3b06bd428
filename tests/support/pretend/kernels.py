"""The kernels of a GPU and of Ascend: on shapes alone, where they count a launch, or for a GPU also with values."""

import dataclasses
import sys

import torch
from torch.utils._pytree import tree_map

from longshard.kernels import choice, flash, unpacking
from tests.support import flash_stand_in
from tests.support.side_packages import fla_folder

from . import installing, log, memory

_LIBRARY = torch.library.Library("aten", "IMPL")


def install(device_type):
    """Give an installed device the kernels that compute nothing."""
    choice._failed_check = lambda *_: None  # a backend's first use compares values
    unpacking._is_exact = lambda *_: True
    if device_type == "npu":
        for name, results in _ASCEND.items():
            setattr(torch.ops.npu, name, _counted(name, results))
        return
    from longshard.kernels import triton

    _take_cudas_backends()
    triton.unsupported_reason, triton.launching.run = lambda *_: None, _launch
    for name, results in (("_flash_attention_forward", _flash), ("_flash_attention_backward", _flash_backward)):
        _LIBRARY.impl(name, _counted(name, results), "PrivateUse1")


def install_fla():
    """Let flash-linear-attention's own Python allocate its tensors, and only count its launches."""
    from triton.runtime.jit import KernelInterface

    sys.path.insert(0, str(fla_folder()))
    KernelInterface.__getitem__ = lambda _kernel, _grid: _counted("fla", lambda *_, **__: None)


def install_with_values():
    """Install the device as a GPU, with Triton's kernels in its interpreter and a stand-in for FlashAttention."""
    from longshard.kernels.triton import launching
    from tests.support import triton_interpreter

    flash_stand_in.install()  # first, because the device gets a kernel for each one that the CPU has
    installing.install()
    triton_interpreter.install()
    _take_cudas_backends()
    run = launching.run
    launching.run = lambda name, kernel, grid, arguments: run(name, kernel, grid, tree_map(_on_host, arguments))


def _take_cudas_backends():
    choice._FOR_DEVICE["pretend"], flash.has_kernels = choice._FOR_DEVICE["cuda"], lambda _: True


def _on_host(argument):
    if torch.is_tensor(argument):
        assert memory.on_device(argument), "A kernel has got a tensor on the host."
        return memory.backing(argument)
    return dataclasses.replace(argument, base=_on_host(argument.base)) if hasattr(argument, "base") else argument


def _flash(query, *_, **__):
    return *_like(query), query.new_empty(query.shape[1], len(query), dtype=torch.float32), None, None, None


def _flash_backward(_d_output, query, key, value, _output, _lse, query_starts, *_, **__):
    """It also allocates what the kernel holds while it runs: fp32 sums, and the keys' gradients for every head."""
    gradients, (queries, heads, width) = _like(query, key, value), query.shape
    _sums = query.new_empty(queries + 128 * (len(query_starts) - 1), heads, width, dtype=torch.float32)
    _by_head = query.new_empty(2 * len(key) * (heads > key.shape[1]), heads, width)
    return gradients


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
