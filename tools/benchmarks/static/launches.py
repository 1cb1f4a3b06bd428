"""What a call launches on a GPU, and how much work its Triton kernels do."""

from collections.abc import Callable
from functools import cache
from math import ceil, prod
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.support.triton_compile import Launched, cuobjdump, recording

from .machine_code import Loop, hot_loops

ITERATIONS: dict[str, Callable[[SimpleNamespace], float]] = {
    "sparse_": lambda a: a.programs * ceil(min(a.width, a.keys_seen) / a.KEYS),
    "index_scores": lambda a: a.grid[0] * a.width / a.KEYS,
    "index_gradients": lambda a: a.programs * a.width / a.KEYS,
    "dense_forward": lambda a: a.programs * a.keys_seen / a.KEYS,
    "dense_backward": lambda a: a.programs * a.GROUP * (a.last_query - a.first_query) / a.QUERIES,
    "dense_matmul": lambda a: (
        a.programs * (a.GROUP * (a.last_query - a.first_query) if a.OF_KEY else a.last_key - a.first_key) / a.INNER
    ),
    "dense_target": lambda a: a.queries / a.QUERIES * a.width / a.KEYS * a.heads,
}
"""How often the hot loop runs in a whole launch, if every query sees `keys_seen` keys, or as many as fill its slots.

A kernel takes the longest entry that its name starts with. Every kernel with matmuls needs one.
"""


class Work(NamedTuple):
    """One launch of a Triton kernel."""

    launch: Launched
    loops: list[Loop]
    iterations: float

    @property
    def loop(self) -> Loop:
        """A kernel may have a second copy of its loop for masked tiles, which are few."""
        return min(self.loops, key=lambda loop: (-loop.operations, loop.cycles), default=Loop(0, 0, 0, 0, 0, 0, 0))


class _TorchLaunches(TorchDispatchMode):
    """Runs longshard's operators on meta tensors, and counts the calls of torch in them that a GPU would work for."""

    count = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        if func.namespace == "longshard":
            with self:  # the meta device's own implementation would only make blank results
                return func.redispatch(torch.DispatchKeySet(torch.DispatchKey.CPU), *args, **kwargs or {})
        result = func(*args, **kwargs or {})
        if not (func.is_view or "empty" in func.name() or "_unsafe_view" in func.name()):
            self.count += any(
                torch.is_tensor(each) and each.is_meta and each.numel() > 0 for each in tree_leaves(result)
            )
        return result


def launched(call: Callable[[], object]) -> tuple[list[Launched], int]:
    """Return the launches of Triton kernels in a call on meta tensors, and the number of torch's."""
    with recording(90) as launches, _TorchLaunches() as others:
        call()
    return launches, others.count


def work_of(launch: Launched, keys_seen: int) -> Work:
    loops = _loops(launch.compile())
    if start := max((start for start in ITERATIONS if launch.name.startswith(start)), key=len, default=None):
        sizes = {"grid": launch.grid, "programs": prod(launch.grid), "keys_seen": keys_seen}
        return Work(launch, loops, ITERATIONS[start](SimpleNamespace(**launch.arguments | sizes)))
    if any(loop.operations for loop in loops):
        raise LookupError(f"{launch.name} has matmuls, so it needs an entry in ITERATIONS.")
    return Work(launch, loops, 0)


@cache
def _loops(compiled: Any) -> list[Loop]:
    return hot_loops(cuobjdump(compiled, "-sass"), compiled.metadata.num_warps)
