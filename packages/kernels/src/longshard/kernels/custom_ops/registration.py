"""Register one function as a custom operator."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch._library.custom_ops import CustomOpDef
from torch.library import custom_op

from ..backend import without_autocast
from ..cpu_matmuls import fast_cpu_products


def register(name: str, schema: str, compute: Callable[..., object], fake: Callable[..., object]) -> CustomOpDef:
    """Register `compute`, whose first argument must be a tensor on the device, as `longshard::<name>`.

    `fake` takes the same arguments, and returns results of the right shapes for tracing.
    """

    def run(first: Tensor, *rest: Any) -> object:
        # Backward, too, may be called inside an autocast block.
        with without_autocast(first.device), fast_cpu_products(first.device.type):
            return compute(first, *rest)

    operator = custom_op(f"longshard::{name}", run, mutates_args=(), schema=schema)
    operator.register_fake(fake)
    # From torch 2.14 on, a shortcut past the dispatcher would leave the operator out of profiles.
    if enable_shortcut := getattr(operator._opoverload, "_enable_pyobj_dispatch", None):
        enable_shortcut(False)
    return operator
