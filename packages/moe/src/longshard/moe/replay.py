"""Make a router choose given experts. It still computes their weights itself, and so still learns."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from longshard.context_parallel.internal import hidden_from_selective_checkpoint

_TOP_K = (torch.topk, Tensor.topk)


class ChosenExperts(TorchFunctionMode):
    """A context in which a router's `topk` finds given experts. A hash router calls none, and follows its table.

    Args:
        chosen: `[tokens, experts per token]`. A token whose row is -1 keeps the router's own choice.
        experts: The number of experts, which tells that `topk` from one among groups of experts.
    """

    def __init__(self, chosen: Tensor, experts: int) -> None:
        super().__init__()
        self._chosen, self._experts = chosen, experts

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        is_top_k = func in _TOP_K and args and args[0].shape[-1] == self._experts
        if is_top_k and result.indices.shape == self._chosen.shape:
            # The writes go through `data`, which leaves the version counters alone, since autograd has saved these
            # tensors.
            with hidden_from_selective_checkpoint():
                result.indices.data.copy_(torch.where(self._chosen < 0, result.indices, self._chosen))
                result.values.data.copy_(args[0].data.gather(-1, result.indices))
        return result


@contextmanager
def choosing(router: nn.Module, chosen: Tensor, experts: int) -> Iterator[None]:
    """Make a router run under `ChosenExperts` until the context ends. Nothing else does, not even its hooks."""
    replaced, forward = vars(router).get("forward"), router.forward

    def route(*args: Any, **kwargs: Any) -> Any:
        with ChosenExperts(chosen, experts):
            return forward(*args, **kwargs)

    vars(router)["forward"] = route
    try:
        yield
    finally:
        del vars(router)["forward"]
        vars(router).update({} if replaced is None else {"forward": replaced})
