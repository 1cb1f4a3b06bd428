"""Gradients that accumulate in fp32 beside low-precision parameters, and the optimizer that applies them."""

from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from .tensors import local_part


def get_gradient(param: Tensor) -> Tensor | None:
    """`param.main_grad` if there is one, else `param.grad`."""
    main: Tensor | None = getattr(param, "main_grad", None)
    return param.grad if main is None else main


def set_main_grad(param: Tensor, gradient: Tensor | None) -> None:
    param.main_grad = gradient  # type: ignore[attr-defined]


def clear_main_grad(param: Tensor, set_to_none: bool) -> None:
    if (main := getattr(param, "main_grad", None)) is not None:
        set_main_grad(param, None if set_to_none else main.zero_())


def use_main_grads(module: nn.Module) -> None:
    """Close the two ways in which torch's own calls would silently miss `main_grad`."""
    _refuse_plain_optimizers()

    def zero_grad(set_to_none: bool = True) -> None:
        type(module).zero_grad(module, set_to_none)
        for param in module.parameters():
            clear_main_grad(param, set_to_none)

    module.zero_grad = zero_grad  # type: ignore[method-assign]


@cache
def _refuse_plain_optimizers() -> None:
    def check(optimizer: Optimizer, *_: object) -> None:
        if not isinstance(optimizer, MainGradOptimizer) and any(
            param.grad is None and get_gradient(param) is not None for param in _parameters(optimizer)
        ):
            raise RuntimeError(
                f"The gradients are in main_grad, where {type(optimizer).__name__} does not look, so it would change "
                "nothing. Wrap it: MainGradOptimizer(optimizer)."
            )

    register_optimizer_step_pre_hook(check)


def _parameters(optimizer: Optimizer) -> Iterator[Tensor]:
    return (param for group in optimizer.param_groups for param in group["params"])


class MainGradOptimizer(Optimizer):
    """Wraps an optimizer that has not stepped yet, so that it reads `main_grad` and updates fp32 master weights.

    A parameter narrower than fp32 gets a master copy: on the parameter itself, small updates would round to nothing.
    Learning-rate schedulers take the wrapper, and its state dict includes the masters.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        if optimizer.state:
            raise ValueError("Wrap the optimizer before its first step, and load its state through the wrapper.")
        self.optimizer = optimizer
        self._masters: dict[Tensor, Tensor] = {}
        groups, optimizer.param_groups = optimizer.param_groups, []
        super().__init__(groups, optimizer.defaults)
        self._mirror()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        params = param_group["params"]
        params = [params] if isinstance(params, Tensor) else list(params)
        for param in params:
            self._masters[param] = param if param.dtype.itemsize >= 4 else param.detach().float()
        self.optimizer.add_param_group(param_group | {"params": [self._masters[param] for param in params]})
        self._mirror()

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> float | None:  # type: ignore[override]
        loss = None if closure is None else torch.enable_grad()(closure)()
        trained = {param: gradient for param in self._masters if (gradient := get_gradient(param)) is not None}
        own = {param: param.grad for param in trained}
        for param, gradient in trained.items():
            master = self._masters[param]
            if master is not param:
                # Where the two differ by more than rounding, the parameter was loaded or edited since the last step.
                wide, narrow = local_part(master), local_part(param)
                wide.copy_(wide.where(wide.to(narrow.dtype) == narrow, narrow))
            master.grad = gradient.to(master.dtype)
        self.optimizer.step()
        for param, gradient_before in own.items():
            master = self._masters[param]
            master.grad = gradient_before if master is param else None
            if master is not param:
                param.copy_(master)
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        for param in self._masters:
            clear_main_grad(param, set_to_none)
            if param.grad is not None:
                param.grad = None if set_to_none else param.grad.zero_()

    def state_dict(self) -> dict[str, Any]:
        return self.optimizer.state_dict() | {"masters": self._copies()}

    @torch.no_grad()
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.optimizer.load_state_dict({name: state_dict[name] for name in ("state", "param_groups")})
        for number, master in self._copies().items():
            master.copy_(state_dict["masters"][number])
        self._mirror()

    def _copies(self) -> dict[int, Tensor]:
        return {number: master for number, (param, master) in enumerate(self._masters.items()) if master is not param}

    def _mirror(self) -> None:
        self.param_groups, self.state = self.optimizer.param_groups, self.optimizer.state
