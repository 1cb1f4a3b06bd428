"""Register one function as a custom operator."""

from collections.abc import Callable, Iterable
from itertools import islice
from typing import Any, get_args, get_type_hints

from torch import Tensor
from torch._library.custom_ops import CustomOpDef
from torch.library import custom_op

from ..backend import without_autocast
from ..cpu_matmuls import fast_cpu_products

_SCHEMA_TYPES = {Tensor: "Tensor", Tensor | None: "Tensor?", bool: "bool", int: "int", float: "float"}


def register(name: str, compute: Callable[..., Any], fake: Callable[..., Any]) -> CustomOpDef:
    """Register `compute` as `longshard::<name>`, with the schema that its annotations give.

    torch's operators take no named tuples. So where `compute` takes one, the operator takes its fields, as in
    `operator(*indexer, ranges)`. The first must be a tensor on the device. `fake` takes the same arguments as
    `compute`, and returns results of the right shapes for tracing.
    """
    parameters = get_type_hints(compute)
    result = parameters.pop("return")
    types = [None if each in _SCHEMA_TYPES else each for each in parameters.values()]

    def regroup(flat: Iterable[Any]) -> list[Any]:
        rest = iter(flat)
        return [group._make(islice(rest, len(group._fields))) if group else next(rest) for group in types]

    def run(*flat: Any) -> Any:
        device = flat[0].device
        # Backward, too, may be called inside an autocast block.
        with without_autocast(device), fast_cpu_products(device.type):
            return compute(*regroup(flat))

    operator = custom_op(f"longshard::{name}", run, mutates_args=(), schema=_schema(parameters, result))
    operator.register_fake(lambda *flat: fake(*regroup(flat)))
    # From torch 2.14 on, a shortcut past the dispatcher would leave the operator out of profiles.
    if enable_shortcut := getattr(operator._opoverload, "_enable_pyobj_dispatch", None):
        enable_shortcut(False)
    return operator


def _schema(parameters: dict[str, Any], result: Any) -> str:
    """Write the schema of a function that returns a tensor, or a tuple of tensors."""
    fields: dict[str, Any] = {}
    for name, annotation in parameters.items():
        fields |= {name: annotation} if annotation in _SCHEMA_TYPES else get_type_hints(annotation)
    arguments = ", ".join(f"{_SCHEMA_TYPES[annotation]} {name}" for name, annotation in fields.items())
    count = 1 if result is Tensor else len(get_args(result) or result._fields)
    return f"({arguments}) -> ({', '.join(['Tensor'] * count)})"
