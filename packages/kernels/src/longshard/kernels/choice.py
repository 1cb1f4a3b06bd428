"""Which backend runs a call, and why."""

import logging
import warnings
from functools import cache
from importlib import import_module
from typing import NamedTuple, Protocol, cast

import torch
from torch import Tensor

from . import reference, tiled
from .backend import Backend, Shape
from .self_check import mismatch

_LOG = logging.getLogger("longshard.kernels")
_PORTABLE: dict[str, Backend] = {"reference": reference, "torch": tiled.OPERATORS}
_FOR_DEVICE = {"cuda": "triton", "npu": "npu"}


class DeviceBackend(Protocol):
    """The package of a backend that takes only some calls."""

    OPERATORS: Backend

    def objection(self, shape: Shape, ranges: Tensor | None) -> str | None:
        """Why it cannot take a call, if it cannot."""


class Choice(NamedTuple):
    operator: str
    shape: str
    backend: str
    reason: str


_CHOICES: dict[tuple[Shape, str, str], Choice] = {}


def backend_choices() -> list[Choice]:
    """Each kind of call that this process has made, with the backend that ran it and why. They are logged too."""
    return list(_CHOICES.values())


def choose(name: str | None, shape: Shape, ranges: Tensor | None) -> Backend:
    if name is None:
        name, reason = _fastest(shape, ranges)
    elif name in _PORTABLE:
        reason = "asked for"
    elif name not in _FOR_DEVICE.values():
        names = ", ".join([*_PORTABLE, *_FOR_DEVICE.values()])
        raise ValueError(f"backend must be None or one of {names}, not {name!r}.")
    elif objection := _objection(name, shape, ranges):
        raise ValueError(f"backend={name!r} cannot run this {shape.operator}: {objection}. Pass backend=None.")
    else:
        reason = "asked for"
    if not torch.compiler.is_compiling() and (shape, name, reason) not in _CHOICES:
        choice = _CHOICES[shape, name, reason] = Choice(shape.operator, str(shape), name, reason)
        _LOG.info("%s (%s) runs on %s: %s", *choice)
    return _PORTABLE[name] if name in _PORTABLE else cast(DeviceBackend, _load(name)).OPERATORS


def _fastest(shape: Shape, ranges: Tensor | None) -> tuple[str, str]:
    if (name := _FOR_DEVICE.get(shape.device.type)) is None:
        return "torch", f"the fastest on {shape.device.type}"
    objection = _objection(name, shape, ranges) or _failed_check(
        name, shape, torch.are_deterministic_algorithms_enabled()
    )
    return ("torch", f"not {name}: {objection}") if objection else (name, "it agrees with torch on a small input")


@cache
def _load(name: str) -> DeviceBackend | ImportError:
    try:
        return cast(DeviceBackend, import_module(f".{name}", __package__))
    except ImportError as error:
        return error


def _objection(name: str, shape: Shape, ranges: Tensor | None) -> str | None:
    backend = _load(name)
    return f"it is not installed ({backend})" if isinstance(backend, ImportError) else backend.objection(shape, ranges)


@cache
def _failed_check(name: str, shape: Shape, _deterministic: bool) -> str | None:
    """Once for each kind of call. Deterministic mode runs other code, so it is a kind of its own."""
    if fault := mismatch(cast(DeviceBackend, _load(name)).OPERATORS, tiled.OPERATORS, shape):
        message = (
            f"The {name} backend failed its check of {shape.operator} ({shape}): {fault}. The torch backend takes over."
        )
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return fault
