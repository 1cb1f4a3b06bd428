"""The steps of a layer that has entries: each rank fetches its halo, and pools its own entries."""

from collections.abc import Callable, Sequence
from typing import Protocol, cast

from torch import Tensor

from .queries import Queries
from .steps import AttentionSteps
from .visible import VisibleKeys, WindowedKeys


class CompressorSteps(AttentionSteps, Protocol):
    """The `AttentionSteps` of a layer whose `KeyPattern` has entries.

    `keys` returns only the window's key, `[B, S, 1, D]`. `index_key` returns rows to be pooled, as `entry_rows` does.
    """

    def entry_rows(self) -> Tensor:
        """Compute each token's contributions to the entries that pool it.

        Returns:
            `[B, S, 1 + overlap, W]`, for any width `W`: one row for each such entry, the latest entry's first.
        """

    def pool(self, groups: Tensor, positions: Tensor) -> Tensor:
        """Pool the rows of `entry_rows` into this rank's `E` entries.

        Args:
            groups: `[B, E, span, W]`: the rows of each entry's tokens, in order. Rows from before a document's start
                must get no weight.
            positions: `[E]`: where each entry's own group begins in its document.

        Returns:
            The entries, `[B, E, 1, D]`.
        """

    def pool_index(self, groups: Tensor, positions: Tensor) -> Tensor:
        """Pool the rows of `index_key` into the indexer's keys for the same entries.

        Args:
            groups: `[B, E, span, W]`: the rows of each entry's tokens, in order. Rows from before a document's start
                must get no weight.
            positions: `[E]`: where each entry's own group begins in its document.

        Returns:
            The indexer's keys, `[B, E, 1, D]`.
        """


class PooledSteps:
    """Adapts `CompressorSteps` to plain `AttentionSteps`, by fetching the halos and pooling the entries."""

    def __init__(self, steps: CompressorSteps, visible: WindowedKeys) -> None:
        self._steps, self._visible = steps, visible
        self._started: tuple[Sequence[Tensor], Callable[[], Tensor]] | None = None

    def index_key(self) -> Tensor:
        """Return the indexer's keys for this rank's entries."""
        pooled = self._visible.start_pooling(self._steps.index_key(), self._steps.pool_index)
        self._started = self._start_keys()  # this overlaps with the halo's fetch
        return pooled()

    def keys(self) -> Sequence[Tensor]:
        """Return the window's key and this rank's entries."""
        (window, pooled), self._started = self._started or self._start_keys(), None
        return [*window, pooled()]

    def queries(self) -> Queries:
        """Return the wrapped steps' queries."""
        return self._steps.queries()

    def index_query(self) -> tuple[Tensor, Tensor]:
        """Return the wrapped steps' index query and head weights."""
        return self._steps.index_query()

    def output(self, heads: Tensor) -> Tensor:
        """Apply the wrapped steps' output projection."""
        return self._steps.output(heads)

    def _start_keys(self) -> tuple[Sequence[Tensor], Callable[[], Tensor]]:
        pooled = self._visible.start_pooling(self._steps.entry_rows(), self._steps.pool)
        return self._steps.keys(), pooled


def with_pooling(steps: AttentionSteps, visible: VisibleKeys) -> AttentionSteps:
    """Wrap `CompressorSteps` in `PooledSteps`. Other steps, also those that are wrapped already, pass through."""
    if isinstance(visible, WindowedKeys) and visible.pattern.rate and hasattr(steps, "pool"):
        return PooledSteps(cast(CompressorSteps, steps), visible)
    return steps
