"""Make a CPU take the GPU's code path: the pretend accelerator, Triton's interpreter, and stand-ins for the rest."""

import sys
import types
import warnings

import torch
from torch import Tensor

from longshard import kernels
from longshard.kernels import self_check
from tests.support.pretend import kernels as pretend_kernels


def install() -> None:
    warnings.filterwarnings("ignore", category=RuntimeWarning, module="triton")  # from the unused ends of buffers
    pretend_kernels.install_with_values()
    # The interpreter would take minutes over the first-use check's usual inputs.
    self_check._cases = lambda *_: [self_check._Case(torch.tensor([[0, 2], [2, 12]]))]
    sys.modules["flash_mla"] = module = types.ModuleType("flash_mla")
    module.flash_mla_sparse_fwd = _flash_mla_sparse_fwd


def _flash_mla_sparse_fwd(
    q: Tensor, kv: Tensor, indices: Tensor, sm_scale: float, d_v: int = 512, *, use_legacy: bool
) -> tuple[Tensor, ...]:
    assert (use_legacy, indices.dtype, indices.shape[:2]) == (True, torch.int32, (len(q), kv.shape[1]))
    return kernels.sparse_attention(q, kv, kv[..., :d_v], indices, scale=sm_scale, backend="torch")
