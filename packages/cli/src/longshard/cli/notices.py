"""Pass on what the lower layers log for a user who is waiting."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from typing_extensions import override

if TYPE_CHECKING:
    from longshard.storage import QuantizationCost


class _Handler(logging.Handler):
    def __init__(self, say: Callable[[str], None]) -> None:
        super().__init__()
        self._say = say

    @override
    def emit(self, record: logging.LogRecord) -> None:
        self._say(record.getMessage())


@contextmanager
def saying_what_compiles(say: Callable[[str], None]) -> Iterator[None]:
    """Call `say` before each kernel of the CPU is compiled, which would otherwise be a long silence."""
    logger, handler = logging.getLogger("longshard.kernels.compiling"), _Handler(say)
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


def cost_line(cost: "QuantizationCost") -> str:
    """Say what quantizing an export has cost."""
    return (
        f"Warning: {cost} The flag for stochastic rounding is --stochastic-rounding."
        if cost.loses_update
        else str(cost)
    )
