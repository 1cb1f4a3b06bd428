"""Let backward begin at a tensor that a user's module hook has seen.

FSDP2 gathers a unit's parameters when backward reaches the unit's outputs. A loss that is made from a tensor inside the
unit does not pass through those, and its backward would read freed memory.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from longshard.collectives import in_backward
from longshard.dtensor.internal import tree_leaves

from .torch_private import forward_hooks

# The trackers hook all modules, to count operations and memory. They must not change what they measure.
_TRACKERS = ("torch.utils.module_tracker", "torch.distributed._tools.")
_KNOWN_HOOKS = ("longshard.", "torch.distributed.fsdp.", "transformers.", *_TRACKERS)


def is_user_hook(hook: Callable[..., object]) -> bool:
    """Whether a hook comes from other code, and so may do anything with the tensors that it sees."""
    function = hook.func if isinstance(hook, partial) else hook
    return not str(getattr(function, "__module__", "")).startswith(_KNOWN_HOOKS)


class HookWatcher:
    """A unit's forward pre-hook, which makes the inputs and outputs of its hooked modules begin its backward.

    A backward through the unit's outputs has begun it already. So nothing changes there, and a hook that only one rank
    has, for logging, adds no collective.

    Args:
        begin_backward: Gathers the unit for backward, unless it is in forward or in backward.
    """

    def __init__(self, begin_backward: Callable[[], None]) -> None:
        self._begin_backward = begin_backward
        self._hooked: list[nn.Module] = []
        self._handles: list[RemovableHandle] = []

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(self, unit: nn.Module, _args: object) -> None:
        """Watch the modules that have a user's hook now, and no others."""
        if not torch.is_grad_enabled() or in_backward():
            return
        hooked = [module for module in unit.modules() if any(map(is_user_hook, forward_hooks(module)))]
        if hooked == self._hooked:
            return
        for handle in self._handles:
            handle.remove()
        self._hooked = hooked
        self._handles = [module.register_forward_hook(self._watch_outputs, prepend=True) for module in hooked]
        # The unit's own inputs are left out, because their gradients come after its backward.
        if inner := [module for module in hooked if module is not unit]:
            self._handles += [
                module.register_forward_pre_hook(self._watch_inputs, prepend=True, with_kwargs=True) for module in inner
            ]
            self._handles += [
                module.register_forward_pre_hook(self._gather_for_recomputation, prepend=True)
                for module in list(unit.modules())[1:]
            ]

    def _watch_inputs(self, _module: nn.Module, args: object, kwargs: object) -> None:
        self._watch((args, kwargs))

    def _watch_outputs(self, _module: nn.Module, _args: object, output: object) -> None:
        self._watch(output)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _watch(self, values: object) -> None:
        for value in () if in_backward() else tree_leaves(values):
            if isinstance(value, Tensor) and value.grad_fn is not None:
                value.register_hook(lambda _: self._begin_backward())

    def _gather_for_recomputation(self, _module: nn.Module, _args: object) -> None:
        """What a hook computes inside a checkpoint is recomputed before backward reaches any watched tensor."""
        if not torch.compiler.is_compiling() and in_backward():
            self._begin_backward()
