"""Let the first rank of a CP group do some work alone, and call in the others for the steps that need all ranks."""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

import torch.distributed as dist
from torch import Tensor

from longshard.collectives import gather_objects
from longshard.collectives.internal import timeout_of
from longshard.dtensor.internal import tree_map_only

Result = TypeVar("Result")

_DONE, _FAILED = "done", "failed"
_NOTHING: tuple[str, Any] = ("", None)


class Leader:
    """Generation, tools and rewards need not be deterministic, so only one rank of a CP group may run them.

    Args:
        group: The CP group.
        steps: The collective functions that the work may call, by their names. Their arguments must be picklable.
    """

    def __init__(self, group: dist.ProcessGroup, steps: Mapping[str, Callable[..., Any]]) -> None:
        self._group, self._steps = group, steps
        self.leads = group.rank() == 0
        self._others_wait, self._sending = False, threading.Lock()

    def run(self, work: Callable[[], Result]) -> Result:
        """Call `work` on the first rank, and return its result on all. The others get its tensors on the host."""
        if self._group.size() == 1:
            return work()
        if not self.leads:
            return self._follow()  # type: ignore[no-any-return]
        self._others_wait = True
        try:
            with self._heartbeat():
                result = work()
        except Exception as error:
            if self._others_wait:  # otherwise a step has failed, in which they are too
                self._send(_FAILED, repr(error))
            raise
        self._send(_DONE, result)
        return result

    def together(self, step: str, **arguments: Any) -> Any:
        """Run a step on all the group's ranks. Outside of `run`, each of them must make this call itself."""
        if others_waited := self._others_wait:
            self._send(step, arguments)
        result = self._steps[step](**arguments)
        self._others_wait = others_waited
        return result

    @contextmanager
    def _heartbeat(self) -> Iterator[None]:
        """Keep the others from timing out. A rollout may take longer than any collective should."""
        stopped, seconds = threading.Event(), timeout_of(self._group).total_seconds() / 4

        def beat() -> None:
            while not stopped.wait(seconds):
                with self._sending:
                    if self._others_wait:
                        gather_objects(self._group, _NOTHING)

        (thread := threading.Thread(target=beat, daemon=True)).start()
        try:
            yield
        finally:
            stopped.set()
            thread.join()

    def _follow(self) -> Any:
        while True:
            step, content = gather_objects(self._group, _NOTHING)[0]
            if step == _DONE:
                return content
            if step == _FAILED:
                raise RuntimeError(f"The rollout has failed on the first rank of this CP group: {content}")
            if step:
                self._steps[step](**content)

    def _send(self, step: str, content: object) -> None:
        """End the others' wait with a step to run, or with the work's result."""
        # A view would be pickled with all of its storage.
        content = tree_map_only(Tensor, lambda each: each.to("cpu", copy=True), content)
        with self._sending:
            self._others_wait = False
            gather_objects(self._group, (step, content))
