"""What the other layers use beyond the public names. It may change in any release."""

from .fsdp2 import call_as_one
from .host_store import HostStore
from .main_grad import get_gradient
from .optimizer_hook import before_optimizer_steps, parameters_of
from .torch_private import sharded_like
from .user_hooks import Watched, is_user_hook

__all__ = [
    "HostStore",
    "Watched",
    "before_optimizer_steps",
    "call_as_one",
    "get_gradient",
    "is_user_hook",
    "parameters_of",
    "sharded_like",
]
