"""What a user may have done to a decoder layer that limits how it runs: hooks, and a checkpoint with options."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn
from torch.utils.checkpoint import checkpoint

from longshard.context_parallel.internal import module_hooks
from longshard.fully_shard.internal import is_user_hook
from longshard.models.internal import checkpoint_function, is_checkpointed

DEFAULT_CHECKPOINT = partial(checkpoint, use_reentrant=False)


def has_user_hook(layer: nn.Module) -> bool:
    """Whether a module inside the layer has a hook of the user's, its own or a global one."""
    return any(is_user_hook(hook) for module in list(layer.modules())[1:] for hook in module_hooks(module))


def is_opaque(layer: nn.Module) -> bool:
    """Whether the layer's checkpoint is selective or unknown. Both of its passes must then run the same code."""
    if not is_checkpointed(layer):
        return False
    function = checkpoint_function(layer)
    return not isinstance(function, partial) or "context_fn" in function.keywords


def checkpoint_of(layer: nn.Module) -> Callable[..., Any]:
    """Return the executor's checkpoint for a layer. It has the user's options, but is never reentrant."""
    function = checkpoint_function(layer) if is_checkpointed(layer) and not is_opaque(layer) else DEFAULT_CHECKPOINT
    is_default = (
        isinstance(function, partial) and function.func is checkpoint and set(function.keywords) <= {"use_reentrant"}
    )
    return DEFAULT_CHECKPOINT if is_default else partial(function, use_reentrant=False)
