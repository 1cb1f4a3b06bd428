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
        """Returns `[B, S, 1 + overlap, W]`: a token's row for each entry that pools it, the latest entry's first."""

    def pool(self, groups: Tensor, positions: Tensor) -> Tensor:
        """Returns this rank's entries, `[B, E, 1, D]`.

        `groups` is `[B, E, span, W]`: the rows of each entry's tokens, in order. `positions` is `[E]`: where each
        entry's own group begins in its document. Rows from before a document's start must get no weight.
        """

    def pool_index(self, groups: Tensor, positions: Tensor) -> Tensor:
        """Returns the indexer's keys for these entries, in the same way."""


class PooledSteps:
    """`CompressorSteps` as plain `AttentionSteps`, whose keys are the window's and this rank's entries."""

    def __init__(self, steps: CompressorSteps, visible: WindowedKeys) -> None:
        self._steps, self._visible = steps, visible
        self._started: tuple[Sequence[Tensor], Callable[[], Tensor]] | None = None

    def index_key(self) -> Tensor:
        pooled = self._visible.start_pooling(self._steps.index_key(), self._steps.pool_index)
        self._started = self._start_keys()  # while the halo travels
        return pooled()

    def keys(self) -> Sequence[Tensor]:
        (window, pooled), self._started = self._started or self._start_keys(), None
        return [*window, pooled()]

    def queries(self) -> Queries:
        return self._steps.queries()

    def index_query(self) -> tuple[Tensor, Tensor]:
        return self._steps.index_query()

    def output(self, heads: Tensor) -> Tensor:
        return self._steps.output(heads)

    def _start_keys(self) -> tuple[Sequence[Tensor], Callable[[], Tensor]]:
        pooled = self._visible.start_pooling(self._steps.entry_rows(), self._steps.pool)
        return self._steps.keys(), pooled


def with_pooling(steps: AttentionSteps, visible: VisibleKeys) -> AttentionSteps:
    """Steps whose keys are ready to be fetched. Those that have been through here come back as they are."""
    if isinstance(visible, WindowedKeys) and visible.pattern.rate and hasattr(steps, "pool"):
        return PooledSteps(cast(CompressorSteps, steps), visible)
    return steps
