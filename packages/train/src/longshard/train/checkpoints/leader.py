"""Work on files that one rank does for all."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch.distributed as dist

from longshard.collectives import agree


@contextmanager
def failing_together(group: dist.ProcessGroup) -> Iterator[None]:
    """A barrier at the end of a block. If one rank meets bad input or a bad disk in it, all raise `ValueError`."""
    problem = None
    try:
        yield
    except (ValueError, OSError) as error:
        problem = str(error)
    agree(group, {}, problem=problem)
