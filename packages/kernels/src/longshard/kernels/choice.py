"""Which backend runs a call, and why."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from typing import Any, Literal, NamedTuple, Protocol, cast

import torch
from torch import Tensor

from . import reference, tiled
from .backend import Backend, Shape, without_autocast
from .self_check import mismatch

_LOG = logging.getLogger("longshard.kernels")
_PORTABLE: dict[str, Backend] = {"reference": reference, "torch": tiled.OPERATORS}
_DEVICE_BACKENDS = {"numba": ".fused", "triton": ".triton", "npu": ".npu"}
_FOR_DEVICE = {"cpu": "numba", "cuda": "triton", "npu": "npu"}


class DeviceBackend(Protocol):
    """The package of a backend that takes only some calls."""

    OPERATORS: Backend

    def objection(self, shape: Shape) -> str | None:
        """Why it cannot take a kind of call, if it cannot."""

    def keys_objection(self, shape: Shape, ranges: Tensor | None, indices: Tensor | None) -> str | None:
        """Likewise, for one call's key ranges, and for its indices unless they are known to be the indexer's."""


class Choice(NamedTuple):
    operator: str
    shape: str
    backend: str
    reason: str


_CHOICES: dict[tuple[Shape, str, str], Choice] = {}
_LOADED: dict[str, DeviceBackend] = {}


def backend_choices() -> list[Choice]:
    """Each kind of call that this process has made, with the backend that ran it and why. They are logged too."""
    return list(_CHOICES.values())


@contextmanager
def running(name: str | None, shape: Shape, ranges: Tensor | None, indices: Tensor | None = None) -> Iterator[Backend]:
    with without_autocast(shape.device):
        yield choose(name, shape, ranges, indices)


def choose(name: str | None, shape: Shape, ranges: Tensor | None, indices: Tensor | None) -> Backend:
    if name is not None and name not in (names := [*_PORTABLE, *_DEVICE_BACKENDS]):
        raise ValueError(f"backend must be None or one of {', '.join(names)}, not {name!r}.")
    chosen = preferred(name, shape.device)
    reason = "asked for" if name else f"the fastest on {shape.device.type}"
    if chosen in _DEVICE_BACKENDS:
        objection = _objection(chosen, name is None, *shape) or _LOADED[chosen].keys_objection(shape, ranges, indices)
        if objection and name:
            raise ValueError(f"backend={name!r} cannot run this {shape.operator}: {objection}. Pass backend=None.")
        if objection:
            chosen, reason = "torch", f"not {chosen}: {objection}"
    if not torch.compiler.is_compiling() and (shape, chosen, reason) not in _CHOICES:
        choice = _CHOICES[shape, chosen, reason] = Choice(shape.operator, str(shape), chosen, reason)
        _LOG.info("%s (%s) runs on %s: %s", *choice)
    return _PORTABLE[chosen] if chosen in _PORTABLE else _LOADED[chosen].OPERATORS


def returns_target(name: str | None, shape: Shape, wanted: bool | Literal["auto"]) -> bool:
    """Whether a sparse attention call returns the target. "auto" leaves it out where Ascend's kernels then run."""
    if wanted != "auto":
        return bool(wanted)
    return preferred(name, shape.device) != "npu" or _objection("npu", name is None, *shape) is not None


def preferred(name: str | None, device: torch.device) -> str:
    """The backend that runs a call unless it objects."""
    return name or _FOR_DEVICE.get(device.type, "torch")


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _objection(name: str, checked: bool, *fields: Any) -> str | None:
    """`torch.compile` runs this while it traces, and can pass it nothing but constants."""
    shape = Shape(*fields)
    if objection := _load(name) or _LOADED[name].objection(shape):
        return objection
    return _failed_check(name, shape, torch.are_deterministic_algorithms_enabled()) if checked else None


@cache
def _load(name: str) -> str | None:
    try:
        _LOADED[name] = cast(DeviceBackend, import_module(_DEVICE_BACKENDS[name], __package__))
    except ImportError as error:
        return f"it is not installed ({error})"
    return None


@cache
def _failed_check(name: str, shape: Shape, _deterministic: bool) -> str | None:
    """Once for each kind of call. Deterministic mode runs other code, so it is a kind of its own."""
    # Ascend's backward has no way not to rely on the rounded output.
    if fault := mismatch(_LOADED[name].OPERATORS, tiled.OPERATORS, shape, shared_mean=name != "npu"):
        message = (
            f"The {name} backend failed its check of {shape.operator} ({shape}): {fault}. The torch backend takes over."
        )
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return fault
