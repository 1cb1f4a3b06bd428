"""Run a user's module for a measurement, without randomness and without leaving a trace."""

import copy
import random
import sys
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.overrides import TorchFunctionMode

from longshard.dtensor import SequenceLayout

from ..calls.arguments import with_items
from ..calls.heads import HeadShard
from ..torch_private import disable_dispatch_modes, module_registries, saved_tensors_pack_hook

_SHARED = (ModuleType, DeviceMesh, SequenceLayout, HeadShard)
_MODULE_INTERNALS = frozenset(vars(nn.Module())) - {"training"}
_DROPOUT = ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout")
_CONSTANT_DRAWS = {
    **dict.fromkeys(["rand", "rand_like", "uniform"], 0.999),
    **dict.fromkeys(["randn", "randn_like", "normal"], 0.0),
    "bernoulli": 1.0,
}


def map_leaves(function: Callable[[Any], Any], value: Any, depth: int = 4) -> Any:
    """Copy containers and plain objects, such as a key-value cache, and apply `function` to everything else in them."""
    if isinstance(value, (Tensor, *_SHARED)) or callable(value) or depth == 0:
        return function(value)
    if isinstance(value, list | tuple):
        return with_items(value, [map_leaves(function, item, depth - 1) for item in value])
    if isinstance(value, dict):
        copied = copy.copy(value)
        for key, item in value.items():
            copied[key] = map_leaves(function, item, depth - 1)
        return copied
    if isinstance(value, set | deque):
        return copy.copy(value)
    # A copy of an object that owns a resource, such as a file, would release it.
    if hasattr(value, "__del__") or not getattr(value, "__dict__", None):
        return function(value)
    try:
        copied = copy.copy(value)
    except (TypeError, RuntimeError):  # a process group or a lock, for example
        return function(value)
    if copied is not value:
        vars(copied).update(map_leaves(function, vars(value), depth))
    return copied


def fresh_copy(leaf: Any) -> Any:
    """Copy a tensor or a generator, so that the module may change it. A tensor keeps `requires_grad`, not its graph."""
    if isinstance(leaf, torch.Generator):
        return leaf.clone_state()
    if isinstance(leaf, Tensor) and not isinstance(leaf, nn.Parameter):
        return leaf.detach().requires_grad_().clone() if leaf.requires_grad else leaf.clone()
    return leaf


@contextmanager
def isolated(module: nn.Module, device: torch.device) -> Iterator[None]:
    """Restore the random state, and the module's attributes, buffers, parameters and gradients, when the block ends.

    The block is also hidden from an enclosing activation checkpoint, which would expect it again in backward.
    """
    with ExitStack() as stack:
        stack.enter_context(disable_dispatch_modes())
        if saved_tensors_pack_hook():
            stack.enter_context(saved_tensors_hooks(lambda tensor: tensor.detach(), lambda tensor: tensor))
        stack.enter_context(torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type))
        stack.callback(random.setstate, random.getstate())
        if numpy := sys.modules.get("numpy"):
            stack.callback(numpy.random.set_state, numpy.random.get_state())
        stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        torch.set_autocast_cache_enabled(False)
        # If it were compiled for a second length, the module would get slower code with dynamic shapes.
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        for parameter in module.parameters():
            stack.callback(setattr, parameter, "grad", parameter.grad)
            parameter.grad = None
            values = parameter.data.to_local() if isinstance(parameter.data, DTensor) else parameter.data
            stack.callback(_restore_values, values, values.clone())
        for submodule in list(module.modules()):
            stack.enter_context(_copied_state(submodule))
        yield


def vary_constant_parameters(module: nn.Module) -> None:
    """Give different values to parameters that are constant. Call it only inside `isolated`.

    Sinks that start at zero, or gains that start at one, would hide a module that gives a head another head's value.
    """
    if any(isinstance(inner, FSDPModule) for inner in module.modules() if inner is not module):
        return  # An inner FSDP unit may gather its parameters again for one run, and not for the other.
    for values in (parameter.data for parameter in module.parameters()):
        writable = type(values) is Tensor and values.is_contiguous() and not values.is_inference()
        if writable and values.is_floating_point() and values.numel() > 1 and (values == values.flatten()[0]).all():
            values += torch.arange(values.numel(), device=values.device).sin().abs().view_as(values).to(values)


def _restore_values(values: Tensor, saved: Tensor) -> None:
    """Undo a module's in-place change to a parameter, unless FSDP has freed the gathered parameter since."""
    if type(values) is Tensor and not values.is_meta and values.untyped_storage().size() and not values.equal(saved):
        values.copy_(saved)


@contextmanager
def _copied_state(module: nn.Module) -> Iterator[None]:
    attributes, state = dict(vars(module)), vars(module)
    buffers = module_registries(module)[0]
    originals = dict(buffers)
    registries = [(registry, set(registry)) for registry in module_registries(module)]
    for name, value in attributes.items():
        # FSDP keeps its state under names that start with two underscores.
        if name not in _MODULE_INTERNALS and not name.startswith("__"):
            state[name] = map_leaves(fresh_copy, value, depth=3)
    buffers.update({name: fresh_copy(buffer) for name, buffer in originals.items()})
    try:
        yield
    finally:
        for registry, names in registries:
            for name in registry.keys() - names:
                del registry[name]
        buffers.update(originals)
        state.clear()
        state.update(attributes)


class WithoutDropout(TorchFunctionMode):
    """Turns dropout off and makes torch's random draws constant, without changing a module's training mode.

    A seed would not be enough, because a shard and the whole sequence draw different numbers of values.

    Args:
        causal: `False` also turns off `is_causal` in torch's attention.
    """

    def __init__(self, *, causal: bool = True) -> None:
        super().__init__()
        self._causal = causal
        self.min_float_bytes = 4
        """The item size of the smallest floating-point dtype of any result so far, and at most 4."""

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", "").removesuffix(".default").removesuffix("_"), kwargs or {}
        if name in _DROPOUT:
            return args[0] if args else kwargs["input"]
        if name == "scaled_dot_product_attention":
            args, kwargs = ((*args[:4], 0.0, *args[5:]), kwargs) if args[4:] else (args, kwargs | {"dropout_p": 0.0})
            if not self._causal:
                args, kwargs = args[:5], kwargs | {"is_causal": False}
        result = func(*args, **kwargs)
        if isinstance(result, Tensor):
            if result.is_floating_point():
                self.min_float_bytes = min(self.min_float_bytes, result.element_size())
            if name in _CONSTANT_DRAWS:
                result.detach().fill_(_CONSTANT_DRAWS[name])
        return result
