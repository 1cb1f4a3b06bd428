"""The private names of torch that this layer and `dsa` add to those below them. A test fails when one moves."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import is_fake
from torch.autograd.graph import _engine_run_backward
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.utils._python_dispatch import _disable_current_modes, _get_current_dispatch_mode_stack
from torch.utils.checkpoint import _CachedTorchDispatchMode, _CachingTorchDispatchMode


def saved_tensors_pack_hook() -> Callable[..., object] | None:
    """Return the pack hook of the innermost `saved_tensors_hooks`. A non-reentrant checkpoint sets one."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    return hooks[0] if hooks else None


def in_function_forward() -> bool:
    """Return whether this code runs in the forward of an `autograd.Function`, as under a reentrant checkpoint."""
    return not torch._C._is_fwd_grad_enabled()


def in_selective_checkpoint() -> bool:
    """Return whether this code runs under selective checkpointing, whose two passes must call the same operators."""
    modes = _get_current_dispatch_mode_stack()
    return any(isinstance(mode, _CachingTorchDispatchMode | _CachedTorchDispatchMode) for mode in modes)


def disable_dispatch_modes() -> AbstractContextManager[object]:
    """Hide a block from every `TorchDispatchMode`, such as selective checkpointing's or a FLOP counter."""
    return _disable_current_modes()


def hidden_from_selective_checkpoint() -> AbstractContextManager[object]:
    """Hide operators from selective checkpointing, which must see the same ones in forward and in recomputation."""
    return disable_dispatch_modes() if in_selective_checkpoint() else nullcontext()


def module_registries(module: nn.Module) -> tuple[dict[str, Any], ...]:
    """Return the dicts that hold a module's own buffers, parameters and children, in this order."""
    return module._buffers, module._parameters, module._modules


def module_hooks(module: nn.Module) -> list[Callable[..., object]]:
    """Return the hooks around a module's forward and backward: its own, and those for all modules."""
    own = (module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks)
    for_all = (
        nn.modules.module._global_forward_pre_hooks,
        nn.modules.module._global_forward_hooks,
        nn.modules.module._global_backward_pre_hooks,
        nn.modules.module._global_backward_hooks,
    )
    return [hook for table in (*own, *for_all) for hook in table.values()]


def output_hooks(module: nn.Module) -> list[Callable[..., object]]:
    """Return the hooks that see a module's output: its own forward hooks, and those for all modules."""
    return [*module._forward_hooks.values(), *nn.modules.module._global_forward_hooks.values()]


def run_backward(loss: Tensor) -> None:
    """Run `loss.backward()`, with any active `TorchFunctionMode` applied to what backward recomputes."""
    _engine_run_backward(
        (loss,), (torch.ones_like(loss),), False, False, (), allow_unreachable=True, accumulate_grad=True
    )


def has_values(tensor: Tensor) -> bool:
    """Return `False` for the meta and fake tensors with which a model is traced or planned."""
    return not tensor.is_meta and not is_fake(tensor)


def awaited(tensor: Tensor) -> Tensor:
    """Wait for the result of an asynchronous redistribute, which has no memory of its own until then."""
    return tensor.wait() if isinstance(tensor, AsyncCollectiveTensor) else tensor
