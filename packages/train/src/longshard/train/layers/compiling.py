"""Compile a layer's per-token parts, once for all lengths.

Collectives and attention's kernels lie between those parts, and stay outside the graphs. So do the executor's
checkpoints and chunks, which is why compiling works with all of them.
"""

from collections.abc import Callable
from functools import cache
from types import FunctionType
from typing import Any

import torch
import torch.fx.experimental._config
from torch import nn

_DYNAMO = {
    "recompile_limit": 64,  # one function has a graph for each grad mode and stage, and a module's for each use
    "specialize_float": True,  # such as a norm's epsilon
    "skip_fsdp_guards": False,  # or one kind of layer would run the graph of another
}


class Compiled:
    """Stands for an object, and runs its methods compiled. Layers of one kind share their graphs.

    Args:
        target: A layer's parts, or its attention's steps.
        compiler: Compiles a function.
    """

    def __init__(self, target: object, compiler: "Compiler") -> None:
        self._target, self._compiler = target, compiler

    def __getattr__(self, name: str) -> Callable[..., Any]:
        function = self._compiler(getattr(type(self._target), name))

        def run(*args: Any) -> Any:
            with (
                torch._dynamo.config.patch(_DYNAMO),
                # A length that happens to equal a width must not be tied to it.
                torch.fx.experimental._config.patch(use_duck_shape=False),  # type: ignore[attr-defined]
            ):
                return function(self._target, *args)

        return run


class Compiler:
    """Calls `torch.compile` once for each of a layer's functions, with dynamic shapes and with these options."""

    def __init__(self, layer: nn.Module, **options: Any) -> None:
        self._kind = tuple(type(module).__name__ for module in layer.modules())
        self._options: dict[str, Any] = {"dynamic": True} | options
        self._compiled: dict[object, Callable[..., Any]] = {}

    def __call__(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Return the compiled function."""
        if function not in self._compiled:
            self._compiled[function] = torch.compile(_copy_for(function, self._kind), **self._options)
        return self._compiled[function]


@cache
def _copy_for(function: FunctionType, _kind: tuple[str, ...]) -> FunctionType:
    """Copy a function's code, where torch keeps its graphs, for one kind of layer.

    A graph that ends before a mixture of experts would also fit a dense layer. If that layer ran it in recomputation
    and its own in forward, it would save other tensors.
    """
    code = function.__code__.replace()
    copy = FunctionType(code, function.__globals__, None, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy
