"""Let backward begin at a tensor that a user's hook has seen or computed.

FSDP2 gathers a unit's parameters when backward reaches the unit's outputs. A loss that is made from a tensor inside the
unit does not pass through those, and its backward would read freed memory.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from weakref import WeakKeyDictionary, ref

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from longshard.collectives import in_backward
from longshard.dtensor.internal import tree_leaves

from .torch_private import forward_hook_tables

# The trackers hook all modules, to count operations and memory. They must not change what they measure.
_TRACKERS = ("torch.utils.module_tracker", "torch.distributed._tools.")
_KNOWN_HOOKS = ("longshard.", "torch.distributed.fsdp.", "transformers.", *_TRACKERS)
_WATCHERS: WeakKeyDictionary["HookWatcher", None] = WeakKeyDictionary()
"""Every unit's watcher. Unlike a set, it has the same order on all ranks, as the units' gathers must."""


def is_user_hook(hook: Callable[..., object]) -> bool:
    """Whether a hook comes from other code, and so may do anything with the tensors that it sees."""
    function = hook.func if isinstance(hook, partial) else hook
    return isinstance(hook, Watched) or not str(getattr(function, "__module__", "")).startswith(_KNOWN_HOOKS)


class Watched:
    """A user's callback, whose arguments and results begin the backward of the units that it is called in.

    A backward through a unit's outputs has begun it already. So nothing changes there, and a hook that only one rank
    has, for logging, adds no collective.
    """

    def __init__(self, callback: Callable[..., object]) -> None:
        self._callback = callback

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(self, *args: object) -> object:
        """Call the callback, and return its result."""
        if not torch.is_grad_enabled() or in_backward():
            return self._callback(*args)
        watch = _Watch([watcher for watcher in _WATCHERS if watcher.in_forward()])
        watch.add(_in_graph(args))
        with watch:  # an operation may read a gathered weight, and its backward comes before the arguments'
            result = self._callback(*args)
        watch.add(_in_graph([each() for each in watch.without_graph]))
        return result


class _Watch(TorchFunctionMode):
    def __init__(self, watchers: Sequence["HookWatcher"]) -> None:
        self._watchers = watchers
        self.without_graph: list[ref[Tensor]] = []
        """Results from under `no_grad`. Those that an autograd function returns join the graph afterwards."""

    def __torch_function__(
        self,
        func: Callable[..., object],
        _types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        # An operation that returns its input may hand back a tensor whose gradient comes after these units' backward.
        older = {tensor.grad_fn for tensor in _in_graph((args, kwargs))}
        result = func(*args, **(kwargs or {}))
        self.add([tensor for tensor in _in_graph(result) if tensor.grad_fn not in older])
        if not torch.is_grad_enabled():
            self.without_graph += [ref(each) for each in _tensors(result) if each.grad_fn is None]
        return result

    def add(self, tensors: Sequence[Tensor]) -> None:
        for tensor in tensors:
            tensor.register_hook(self._begin_backward)

    def _begin_backward(self, _gradient: Tensor) -> None:
        for watcher in self._watchers:
            watcher.begin_backward()


def _tensors(values: object) -> list[Tensor]:
    return [value for value in tree_leaves(values) if isinstance(value, Tensor)]


def _in_graph(values: object) -> list[Tensor]:
    return [tensor for tensor in _tensors(values) if tensor.grad_fn is not None]


class HookWatcher:
    """A unit's forward pre-hook, which has the user's hooks inside the unit `Watched`.

    Args:
        in_forward: Whether the unit is gathered for a forward now.
        begin_backward: Gathers the unit for backward, unless it is in forward or in backward.
    """

    def __init__(self, in_forward: Callable[[], bool], begin_backward: Callable[[], None]) -> None:
        self.in_forward, self.begin_backward = in_forward, begin_backward
        _WATCHERS[self] = None

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(self, unit: nn.Module, _args: object) -> None:
        """Look for hooks anew, because they come and go between calls."""
        if not torch.is_grad_enabled() or in_backward():
            return
        for table in (table for module in unit.modules() for table in forward_hook_tables(module)):
            for key, hook in table.items():
                if is_user_hook(hook) and not isinstance(hook, Watched):
                    table[key] = Watched(hook)  # in its place, so that its handle still removes it
