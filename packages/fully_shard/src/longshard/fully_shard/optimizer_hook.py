"""The one hook that longshard puts on all optimizers of the process. They are the user's, so it cannot name them."""

from collections.abc import Callable

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

_ACTIONS: list[Callable[[Optimizer], None]] = []


def before_optimizer_steps(action: Callable[[Optimizer], None]) -> None:
    """From now on, call `action(optimizer)` before each step of any optimizer. Adding it again changes nothing."""
    if not _ACTIONS:
        register_optimizer_step_pre_hook(_run_actions)
    if action not in _ACTIONS:
        _ACTIONS.append(action)


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    """Return the parameters of all of an optimizer's groups."""
    return [param for group in optimizer.param_groups for param in group["params"]]


def _run_actions(optimizer: Optimizer, *_: object) -> None:
    for action in _ACTIONS:
        action(optimizer)
