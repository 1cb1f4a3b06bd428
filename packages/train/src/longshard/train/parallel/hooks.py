"""Tell a user's module hooks from those of longshard and the libraries that it drives."""

from collections.abc import Callable
from functools import partial

_KNOWN_HOOKS = ("longshard.", "torch.distributed.fsdp.", "transformers.")


def is_user_hook(hook: Callable[..., object]) -> bool:
    """Whether a hook comes from other code, and so may do anything with the tensors that it sees."""
    function = hook.func if isinstance(hook, partial) else hook
    return not str(getattr(function, "__module__", "")).startswith(_KNOWN_HOOKS)
