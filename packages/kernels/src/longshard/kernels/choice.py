"""Choose the backend that runs a call, and record why."""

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
from .backend import OPERATOR_NAMES, TOKEN_OPERATOR_NAMES, Backend, CallKind, without_autocast
from .latent.whole import WithLatentOperators
from .registered import RegisteredBackend
from .self_check import mismatch

_LOG = logging.getLogger("longshard.kernels")
_PORTABLE: dict[str, Backend] = {
    "reference": cast(Backend, WithLatentOperators(reference, always_expands=True)),
    "torch": tiled.OPERATORS,
}
_DEVICE_BACKENDS = {
    "numba": ".fused",
    "flash": ".flash",
    "triton": ".triton",
    "triton_gather": ".triton.gather",
    "npu": ".npu",
    "fla": ".fla",
}
_FOR_DEVICE = {"cpu": ["numba"], "cuda": ["flash", "triton", "triton_gather", "fla"], "npu": ["npu", "fla"]}
"""Each device's built-in backends, the best first."""
_OPERATORS = {
    "flash": {"dense_attention"},
    "triton": set(OPERATOR_NAMES) - {"delta_rule"},
    "triton_gather": {"sparse_attention"},
    "npu": set(TOKEN_OPERATOR_NAMES),
    "fla": {"delta_rule"},
}
"""The operators of the built-in backends that lack some. This is known without importing them."""


class DeviceBackend(Protocol):
    """A backend that supports only some calls: one of the built-in packages, or a `RegisteredBackend`."""

    OPERATORS: Backend

    def unsupported_reason(self, kind: CallKind) -> str | None:
        """Return why the backend cannot run this kind of call, or `None` if it can."""

    def unsupported_keys_reason(self, kind: CallKind, ranges: Tensor | None, indices: Tensor | None) -> str | None:
        """Return why the backend cannot run one call's key ranges or indices, or `None` if it can.

        `indices` is `None` if they are known to come from `lightning_indexer`.
        """


class Choice(NamedTuple):
    """The record of which backend ran one kind of call.

    Attributes:
        operator: The operator's name, such as `"sparse_attention"`.
        shape: The call's device, dtypes, head counts, widths and options, as text.
        backend: The name of the backend that ran it.
        reason: Why that backend was chosen.
    """

    operator: str
    shape: str
    backend: str
    reason: str


_CHOICES: dict[tuple[CallKind, str, str], Choice] = {}
_LOADED: dict[str, DeviceBackend] = {}
_REGISTERED: dict[str, DeviceBackend] = {}
_REGISTERED_FOR_DEVICE: dict[str, str] = {}


def backend_choices() -> list[Choice]:
    """List each kind of call that this process has made, with the backend that ran it and the reason.

    The logger `longshard.kernels` reports the same at level `INFO`.

    Returns:
        The choices, in the order in which they were first made.
    """
    return list(_CHOICES.values())


def register_backend(name: str, backend: object, *, default_for: str | None = None) -> None:
    """Add a backend of your own to this process.

    The latent operators are derived from the backend's sparse and dense ones. They then hold all the absorbed queries
    or expanded keys of a call at once.

    Args:
        name: What to pass as an operator's `backend`. Registering a name again replaces the earlier backend.
        backend: An object or a module with any operators of `longshard.kernels.backend.Backend` but the latent ones.
            It may also have `unsupported_reason(kind)`, which takes a `CallKind` and returns why the backend cannot run
            that kind of call, or `None` if it can.
        default_for: A device type, such as `"cuda"`, on which `backend=None` tries this backend first. Each kind of
            call is then compared with the `"torch"` backend at its first use. A call that the backend does not support,
            or gets wrong, goes to the device's built-in backends.

    Raises:
        ValueError: If `name` is empty or a built-in backend's, `backend` is a class or has none of the operators, or
            `default_for` is not a device type.
    """
    if not name or name in _PORTABLE or name in _DEVICE_BACKENDS:
        raise ValueError(f"A backend needs a name of its own, not {name!r}.")
    try:
        device_type = None if default_for is None else torch.device(default_for).type
    except (RuntimeError, TypeError) as error:
        raise ValueError(f"default_for must be a device type, such as 'cuda', not {default_for!r}.") from error
    _REGISTERED[name] = RegisteredBackend(backend)
    for earlier in [device for device, default in _REGISTERED_FOR_DEVICE.items() if default == name]:
        del _REGISTERED_FOR_DEVICE[earlier]
    if device_type:
        _REGISTERED_FOR_DEVICE[device_type] = name
    _failed_check.cache_clear()  # it may hold the results of an earlier backend of this name


@contextmanager
def dispatch(
    name: str | None, kind: CallKind, ranges: Tensor | None, indices: Tensor | None = None
) -> Iterator[Backend]:
    """Yield the backend that runs a call, with autocast turned off."""
    with without_autocast(kind.device):
        yield _choose(name, kind, ranges, indices)


def returns_target(name: str | None, kind: CallKind, wanted: bool | Literal["auto"]) -> bool:
    """Decide whether a sparse attention call returns the target.

    `"auto"` leaves the target out if the preferred backend can run the call only without it.
    """
    if wanted != "auto":
        return bool(wanted)
    for candidate in _candidates(name, kind):
        if candidate == "npu" or candidate in _REGISTERED:  # all the others support the target
            for with_target in (True, False):
                if _refusal(candidate, name is None, *kind._replace(target=with_target)) is None:
                    return with_target
    return True


def is_preferred(backend: str, name: str | None, device: torch.device) -> bool:
    """Return whether `backend` is the one that was asked for, or else one of the device's built-in ones."""
    return backend == name if name else backend in _FOR_DEVICE.get(device.type, [])


def usable_backend(name: str, kind: CallKind) -> Any:
    """Return a built-in backend's module if it is one of the device's, is installed and takes the call, or `None`."""
    is_usable = is_preferred(name, None, kind.device) and not (_load(name) or _LOADED[name].unsupported_reason(kind))
    return _LOADED[name] if is_usable else None


def _candidates(name: str | None, kind: CallKind) -> list[str]:
    """List the backends to try, in order."""
    if name:
        return [name]
    device = kind.device.type
    registered = [_REGISTERED_FOR_DEVICE[device]] if device in _REGISTERED_FOR_DEVICE else []
    return [*registered, *(each for each in _FOR_DEVICE.get(device, []) if not _lack(each, kind)), "torch"]


def _lack(name: str, kind: CallKind) -> str | None:
    """Return why a built-in backend is no candidate for an operator."""
    return None if kind.operator in _OPERATORS.get(name, OPERATOR_NAMES) else f"it has no {kind.operator}"


def _choose(name: str | None, kind: CallKind, ranges: Tensor | None, indices: Tensor | None) -> Backend:
    if name is not None and name not in (names := [*_PORTABLE, *_DEVICE_BACKENDS, *_REGISTERED]):
        raise ValueError(f"backend must be None or one of {', '.join(names)}, not {name!r}.")
    refusals = []
    for chosen in _candidates(name, kind):
        if chosen in _PORTABLE:
            break
        refusal = _refusal(chosen, name is None, *kind) or _named(chosen).unsupported_keys_reason(kind, ranges, indices)
        if not refusal:
            break
        if name:
            raise ValueError(f"backend={name!r} cannot run this {kind.operator}: {refusal}. Pass backend=None.")
        refusals.append(f"not {chosen}: {refusal}")
    if chosen == "torch" and not refusals:  # none of the device's backends has the operator
        refusals = [f"not {each}: {_lack(each, kind)}" for each in _FOR_DEVICE.get(kind.device.type, [])]
    if not torch.compiler.is_compiling():
        default = (
            f"registered for {kind.device.type}" if chosen in _REGISTERED else f"the fastest on {kind.device.type}"
        )
        _record(kind, chosen, "asked for" if name else "; ".join(refusals) or default)
    return _PORTABLE[chosen] if chosen in _PORTABLE else _named(chosen).OPERATORS


def _record(kind: CallKind, backend: str, reason: str) -> None:
    if (kind, backend, reason) not in _CHOICES:
        choice = _CHOICES[kind, backend, reason] = Choice(kind.operator, str(kind), backend, reason)
        _LOG.info("%s (%s) runs on %s: %s", *choice)


def _named(name: str) -> DeviceBackend:
    return _REGISTERED[name] if name in _REGISTERED else _LOADED[name]


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _refusal(name: str, checked: bool, *fields: Any) -> str | None:
    """Return why a backend cannot run a kind of call. With `checked`, it must also pass the first-use check.

    `fields` are those of a `CallKind`: `torch.compile` runs this while it traces, and can pass only constants.
    """
    kind = CallKind(*fields)
    if reason := _lack(name, kind):
        return reason
    if name not in _REGISTERED and (reason := _load(name)):
        return reason
    if reason := _named(name).unsupported_reason(kind):
        return reason
    return _failed_check(name, kind, torch.are_deterministic_algorithms_enabled()) if checked else None


@cache
def _load(name: str) -> str | None:
    """Import a built-in backend, or return why that failed."""
    try:
        _LOADED[name] = cast(DeviceBackend, import_module(_DEVICE_BACKENDS[name], __package__))
    except ImportError as error:
        return f"it is not installed ({error})"
    return None


@cache
def _failed_check(name: str, kind: CallKind, _deterministic: bool) -> str | None:
    """Run the first-use check once for each kind of call, and again in deterministic mode, which runs other code."""
    # Ascend's backward always reads the rounded output, so keys that share a mean would always fail there.
    if fault := mismatch(_named(name).OPERATORS, tiled.OPERATORS, kind, shared_mean=name != "npu"):
        candidates = _candidates(None, kind)
        successor = candidates[candidates.index(name) + 1]
        message = f"The {name} backend failed its check of {kind.operator} ({kind}): {fault}."
        warnings.warn(f"{message} The {successor} backend is next.", RuntimeWarning, stacklevel=2)
    return fault
