"""Compile a layer's per-token parts, once for all lengths.

Collectives and attention's kernels lie between those parts, and stay outside the graphs. So do the executor's
checkpoints and chunks, which is why compiling works with all of them.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.fx.experimental._config

_DYNAMO = {
    "recompile_limit": 64,  # one function has a graph for each kind of layer, grad mode and stage
    "specialize_float": True,  # such as a norm's epsilon
    "skip_fsdp_guards": False,  # or one kind of layer would run the graph of another
}


class Compiled:
    """Stands for an object, and runs its methods compiled. All objects of one class share their graphs.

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
    """Calls `torch.compile` once for each function, with dynamic shapes and with these options."""

    def __init__(self, **options: Any) -> None:
        self._options: dict[str, Any] = {"dynamic": True} | options
        self._compiled: dict[object, Callable[..., Any]] = {}

    def __call__(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Return the compiled function."""
        if function not in self._compiled:
            self._compiled[function] = torch.compile(function, **self._options)
        return self._compiled[function]
