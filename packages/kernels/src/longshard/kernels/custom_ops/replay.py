"""Keep attention's results from a layer's forward, so that its recomputation runs no attention kernel."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import takewhile
from typing import Any, cast

from torch import Tensor

Kept = list[Tensor | None]
"""The results of some calls. Each call's end with `None`, which stands alone for a call that kept nothing."""

_MODE: ContextVar[Kept | Iterator[Tensor | None] | None] = ContextVar("_MODE", default=None)
_MOST_OUTPUTS = 3
"""What is kept may be so many times the output's size. An absorbed output, at four times, is computed again."""


@contextmanager
def keeping(results: Kept | Iterator[Tensor | None] | None) -> Iterator[None]:
    """Attention appends its results to a list, or takes them from an iterator over that list. They hold no target."""
    token = _MODE.set(results)
    try:
        yield
    finally:
        _MODE.reset(token)


def replayable(compute: Callable[..., tuple[Tensor, ...]]) -> Callable[..., tuple[Tensor, ...]]:
    """Wrap an operator's forward, whose first result is the output and whose last is the target."""

    def run(*inputs: Any) -> tuple[Tensor, ...]:
        mode = _MODE.get()
        if isinstance(mode, Iterator) and (kept := cast(list[Tensor], list(takewhile(lambda t: t is not None, mode)))):
            return tuple(tensor.detach() for tensor in kept)
        results = compute(*inputs)
        if isinstance(mode, list):
            kept = [*(tensor.detach() for tensor in results[:-1]), results[-1].new_empty(len(results[-1]), 0)]
            is_narrow = sum(tensor.nbytes for tensor in kept) <= _MOST_OUTPUTS * results[0].nbytes
            mode.extend([*kept, None] if is_narrow else [None])
        return results

    return run
