"""Keep attention's results from a layer's forward, so that its recomputation runs no attention kernel."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from itertools import takewhile
from typing import Any, cast

from torch import Tensor

Kept = list[Tensor | None]
"""The results of several calls. `None` ends each call's results, and stands alone for a call that kept nothing."""

_MODE: ContextVar[Kept | Iterator[Tensor | None] | None] = ContextVar("_MODE", default=None)
_MAX_OUTPUT_SIZES = 3
"""What is kept may be this many times the output's size. An absorbed output is four times that, and is recomputed."""


@contextmanager
def keeping(results: Kept | Iterator[Tensor | None] | None) -> Iterator[None]:
    """Make attention append its results to a list, or replay them from an iterator over that list.

    The target is never kept. With `None`, attention runs as usual.
    """
    token = _MODE.set(results)
    try:
        yield
    finally:
        _MODE.reset(token)


def replayable(compute: Callable[..., tuple[Tensor, ...]]) -> Callable[..., tuple[Tensor, ...]]:
    """Make an operator's forward obey `keeping`. Its first result must be the output, and its last the target."""

    @wraps(compute)
    def run(*inputs: Any) -> tuple[Tensor, ...]:
        mode = _MODE.get()
        if isinstance(mode, Iterator) and (kept := cast(list[Tensor], list(takewhile(lambda t: t is not None, mode)))):
            return tuple(tensor.detach() for tensor in kept)
        results = compute(*inputs)
        if isinstance(mode, list):
            kept = [*(tensor.detach() for tensor in results[:-1]), results[-1].new_empty(len(results[-1]), 0)]
            is_small = sum(tensor.nbytes for tensor in kept) <= _MAX_OUTPUT_SIZES * results[0].nbytes
            mode.extend([*kept, None] if is_small else [None])
        return results

    return run
