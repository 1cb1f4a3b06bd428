"""One custom operator."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch._library.custom_ops import CustomOpDef
from torch.library import custom_op

from ..backend import without_autocast
from ..cpu_products import fast_cpu_products


def register(name: str, schema: str, compute: Callable[..., object], blank: Callable[..., object]) -> CustomOpDef:
    """`blank` makes results of the right shapes, for tracing. The first argument is a tensor on the device."""

    def run(first: Tensor, *rest: Any) -> object:
        # Backward, too, may be called inside an autocast block.
        with without_autocast(first.device), fast_cpu_products(first.device.type):
            return compute(first, *rest)

    operator = custom_op(f"longshard::{name}", run, mutates_args=(), schema=schema)
    operator.register_fake(blank)
    return operator
