"""Detect the processor that the kernels are compiled for, and compile and cache them."""

import hashlib
import logging
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from pickle import UnpicklingError
from typing import Any, TypeVar, cast

import numba
from numba.core import event
from numba.core.codegen import get_host_cpu_features
from numba.extending import register_jitable

Function = TypeVar("Function", bound=Callable[..., Any])

FEATURES = frozenset(
    (get_host_cpu_features() if numba.config.CPU_FEATURES is None else numba.config.CPU_FEATURES).split(",")
)
LANES = 16 if "+avx512f" in FEATURES else 8
"""The number of fp32 values in a vector. On Arm, a vector is a pair of registers."""
TILE_ROWS = 4
"""The number of rows of a matmul's result that stay in registers together."""
TILE_VECTORS = 5 if LANES == 16 else 3
"""The most vectors in each of those rows."""

# Numba's cache notices a change only in the kernel's own file, and not in the functions that it calls.
_SOURCES = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
_DIGEST = hashlib.sha256(_SOURCES + repr(sorted(FEATURES)).encode()).hexdigest()[:12]
_LOG = logging.getLogger("longshard.kernels.compiling")
_OPTIONS = {"error_model": "numpy", "no_cfunc_wrapper": True}


def compiled(function: Function) -> Function:
    """Mark a function that only kernels call."""
    return cast(Function, register_jitable(**_OPTIONS)(function))


def inlined(function: Function) -> Function:
    """Mark a function that only kernels call, and whose call would cost as much as its work."""
    return cast(Function, register_jitable(forceinline=True, **_OPTIONS)(function))


def kernel(function: Callable[..., bool]) -> Any:
    """Mark a function that Python calls. It is compiled at its first call, and cached on disk."""
    function.__qualname__ += f"_{_DIGEST}"
    dispatcher = numba.njit(nogil=True, **_OPTIONS)(function)
    with suppress(RuntimeError):  # no folder is writable, as in some containers, so each process compiles
        dispatcher.enable_caching()
    return dispatcher


class _Notice(event.Listener):
    """Logs that a kernel is being compiled. Numba sends no event for one that it finds in its cache."""

    def __init__(self, dispatcher: Any) -> None:
        self._dispatcher = dispatcher

    def on_start(self, started: Any) -> None:
        if started.data["dispatcher"] is self._dispatcher:
            _LOG.info("Compiling a kernel for this processor. That takes a few seconds, and the result is cached.")

    def on_end(self, _ended: Any) -> None:
        pass


def entry_point(dispatcher: Any, *arguments: object) -> Callable[..., bool]:
    """Compile a kernel for these arguments' types, or load it from the cache. The result checks no types."""
    signature = tuple(map(numba.typeof, arguments))
    try:
        with event.install_listener("numba:compile", _Notice(dispatcher)):
            dispatcher.compile(signature)
    except (OSError, EOFError, UnpicklingError):
        # The disk is full, or a cached file is damaged or unreadable. Numba has no public way to turn its cache off.
        dispatcher._cache.disable()
    return cast(Callable[..., bool], dispatcher.compile(signature))
