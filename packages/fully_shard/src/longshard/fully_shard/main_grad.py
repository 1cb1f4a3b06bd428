"""Gradients that accumulate in fp32 beside low-precision parameters, and the optimizer that applies them."""

from collections.abc import Callable, Iterable, Iterator
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from .tensors import cast_fp_tensor, local_part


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
    """Wraps an optimizer, so that it reads `main_grad` and updates fp32 master weights.

    A parameter narrower than fp32 gets a master copy: on the parameter itself, small updates would round to nothing.
    The wrapped optimizer sees only the masters. The wrapper shows the model's parameters, each with its master in its
    state, so schedulers and checkpoints take it like any other.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer
        self._masters: dict[Tensor, Tensor] = {}
        self._handed: list[dict[str, Any]] = []
        groups, optimizer.param_groups = optimizer.param_groups, []
        super().__init__(groups, optimizer.defaults)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        group, inner = self.param_groups[-1], self.optimizer
        for param in group["params"]:
            master = self._masters[param] = param if param.dtype.itemsize >= 4 else param.detach().float()
            if master is not param and param in inner.state:
                inner.state[master] = {
                    name: cast_fp_tensor(master.dtype, x) for name, x in inner.state.pop(param).items()
                }
        inner.add_param_group(group | {"params": [self._masters[param] for param in group["params"]]})
        self._handed.append(dict(inner.param_groups[-1]))
        self._show_state(param for param in group["params"] if self._masters[param] in inner.state)

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> float | None:  # type: ignore[override]
        """It uses the main gradients up: a `zero_grad` that cannot see them must not let them pile up over steps."""
        loss = None if closure is None else torch.enable_grad()(closure)()
        self._share_settings()
        own = {}
        for param, master in self._masters.items():
            if (gradient := get_gradient(param)) is None:
                continue
            if master is not param:
                # Where the two differ by more than rounding, the parameter was loaded or edited since the last step.
                wide, narrow = local_part(master), local_part(param)
                wide.copy_(wide.where(wide.to(narrow.dtype) == narrow, narrow))
            own[param], master.grad = master.grad, gradient.to(master.dtype)
            clear_main_grad(param, set_to_none=True)
        self.optimizer.step()
        for param, gradient in own.items():
            self._masters[param].grad = gradient
            if self._masters[param] is not param:
                param.copy_(self._masters[param])
        self._show_state(own)
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        super().zero_grad(set_to_none)
        for param in self._masters:
            clear_main_grad(param, set_to_none)

    def state_dict(self) -> dict[str, Any]:
        self._share_settings()
        return super().state_dict()

    @torch.no_grad()
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        # Through the wrapped optimizer: torch's would round the state to the parameters' dtype.
        state = {key: dict(entries) for key, entries in state_dict["state"].items()}
        masters = {key: entries.pop("master") for key, entries in state.items() if "master" in entries}
        self.optimizer.load_state_dict(state_dict | {"state": state})
        keys = (key for group in state_dict["param_groups"] for key in group["params"])
        loaded = {key: param for key, param in zip(keys, self._masters, strict=True) if key in state}
        for key, master in masters.items():
            self._masters[loaded[key]].copy_(master)
        for inner, group in zip(self.optimizer.param_groups, self.param_groups, strict=True):
            group.update(inner | {"params": group["params"]})
        self._handed = [dict(inner) for inner in self.optimizer.param_groups]
        self.state.clear()
        self._show_state(loaded.values())

    def _share_settings(self) -> None:
        """A scheduler may hold the wrapper or the wrapped optimizer, so a change to either goes to both."""
        for inner, group, handed in zip(self.optimizer.param_groups, self.param_groups, self._handed, strict=True):
            group.update({name: x for name, x in inner.items() if name != "params" and x is not handed.get(name)})
            inner.update(group | {"params": inner["params"]})
            handed.update(inner)

    def _show_state(self, params: Iterable[Tensor]) -> None:
        for param in params:
            master = self._masters[param]
            self.state[param] = self.optimizer.state.get(master, {}) | ({} if master is param else {"master": master})
