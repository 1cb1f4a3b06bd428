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


def _steps_of_segments(a: SimpleNamespace, rows_per_entry: int) -> float:
    """A segment's last step is half empty on average."""
    return float(len(a.entries) * rows_per_entry / a.ROWS + a.programs / 2)


ITERATIONS: dict[str, Callable[[SimpleNamespace], float]] = {
    "sparse_": lambda a: a.programs * ceil(min(a.width, a.keys_seen) / a.KEYS),
    "index_scores": lambda a: a.grid[0] * a.width / a.KEYS,
    "index_gradients": lambda a: a.programs * a.width / a.KEYS,
    "block_": lambda a: _steps_of_segments(a, a.GROUP),
    "block_target": lambda a: _steps_of_segments(a, a.HEADS),
    "block_divergence": lambda a: _steps_of_segments(a, 1),
    "block_scores": lambda a: a.grid[0] * a.keys_seen / a.KEYS,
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
    bytes_moved = 0
    """Each call reads its arguments and writes its results once, and a sort once for each byte of its keys."""

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        if func.namespace == "longshard":
            with self:  # the meta device's own implementation would only make blank results
                return func.redispatch(torch.DispatchKeySet(torch.DispatchKey.CPU), *args, **kwargs or {})
        result = func(*args, **kwargs or {})
        if not (func.is_view or "empty" in func.name() or "_unsafe_view" in func.name()):
            self.count += _device_bytes(result) > 0
            if func is torch.ops.aten.sort.stable:
                self.bytes_moved += 2 * args[0].itemsize * _device_bytes(result)
            else:
                self.bytes_moved += _device_bytes([result, () if "new_" in func.name() else args])
        return result


def _device_bytes(values: object) -> int:
    return sum(each.nbytes for each in tree_leaves(values) if torch.is_tensor(each) and each.is_meta)


def launched(call: Callable[[], object]) -> tuple[list[Launched], _TorchLaunches]:
    """Return the launches of Triton kernels in a call on meta tensors, and the counts of torch's."""
    with recording(90) as launches, _TorchLaunches() as others:
        call()
    return launches, others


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
