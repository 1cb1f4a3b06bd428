"""Let the first rank of a CP group do some work alone, and call in the others for the steps that need all ranks."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch.distributed as dist
from torch import Tensor

from longshard.collectives import gather_objects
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
        self._others_wait = False

    def run(self, work: Callable[[], Result]) -> Result:
        """Call `work` on the first rank, and return its result on all. The others get its tensors on the host."""
        if self._group.size() == 1:
            return work()
        if not self.leads:
            return self._follow()  # type: ignore[no-any-return]
        self._others_wait = True
        try:
            result = work()
        except Exception as error:
            if self._others_wait:  # otherwise a step has failed, in which they are too
                self._send(_FAILED, repr(error))
            raise
        finally:
            self._others_wait = False
        self._send(_DONE, result)
        return result

    def together(self, step: str, **arguments: Any) -> Any:
        """Run a step on all the group's ranks. Outside of `run`, each of them must make this call itself."""
        if others_waited := self._others_wait:
            self._send(step, arguments)
        self._others_wait = False
        result = self._steps[step](**arguments)
        self._others_wait = others_waited
        return result

    def _follow(self) -> Any:
        while True:
            step, content = gather_objects(self._group, _NOTHING)[0]
            if step == _DONE:
                return content
            if step == _FAILED:
                raise RuntimeError(f"The rollout has failed on the first rank of this CP group: {content}")
            self._steps[step](**content)

    def _send(self, step: str, content: object) -> None:
        # A view would be pickled with all of its storage.
        gather_objects(self._group, (step, tree_map_only(Tensor, lambda each: each.to("cpu", copy=True), content)))
