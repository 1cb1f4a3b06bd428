"""Complete a user's backend, which may have only some of the operators and has no latent ones."""

from typing import Any, cast

from torch import Tensor

from . import tiled
from .backend import OPERATOR_NAMES, Backend, CallKind
from .latent.whole import WithLatentOperators


class RegisteredBackend:
    """A `DeviceBackend` around the object that was passed to `register_backend`."""

    def __init__(self, backend: Any) -> None:
        if isinstance(backend, type):
            raise ValueError(f"Pass an instance of {backend.__name__}, not the class.")
        self._backend = backend
        self._names = [name for name in OPERATOR_NAMES if hasattr(backend, name)]
        if not self._names:
            raise ValueError(f"A backend needs at least one of these functions: {', '.join(OPERATOR_NAMES)}.")
        # A latent loss has chosen and checked this backend only for the loss, and not for the statistics.
        self.OPERATORS = cast(Backend, WithLatentOperators(backend, index_stats=tiled.OPERATORS.indexer_softmax_stats))

    def unsupported_reason(self, kind: CallKind) -> str | None:
        """Refuse the operators that the backend lacks, and ask the backend about the others."""
        if kind.operator not in self._names:
            return f"it has no {kind.operator}"
        return self._backend.unsupported_reason(kind) if hasattr(self._backend, "unsupported_reason") else None

    def unsupported_keys_reason(self, kind: CallKind, ranges: Tensor | None, indices: Tensor | None) -> None:
        """Accept any key ranges and indices."""
