"""Gradients that accumulate in fp32 beside low-precision parameters, and the optimizer that applies them."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .optimizer_hook import before_optimizer_steps, parameters_of
from .tensors import cast_fp_tensor, local_part


def get_gradient(param: Tensor) -> Tensor | None:
    """Return `param.main_grad` if there is one, and otherwise `param.grad`."""
    main: Tensor | None = getattr(param, "main_grad", None)
    return param.grad if main is None else main


def set_main_grad(param: Tensor, gradient: Tensor | None) -> None:
    """Set the attribute `main_grad`, which `Tensor` does not declare."""
    param.main_grad = gradient  # type: ignore[attr-defined]


def clear_main_grad(param: Tensor, set_to_none: bool) -> None:
    """Set `main_grad` to `None` or to zeros, if the parameter has one."""
    if (main := getattr(param, "main_grad", None)) is not None:
        set_main_grad(param, None if set_to_none else main.zero_())


def use_main_grads(module: nn.Module) -> None:
    """Make the module's `zero_grad` clear `main_grad`, and make optimizers that would miss it raise."""
    before_optimizer_steps(_refuse_plain_optimizer)

    def zero_grad(set_to_none: bool = True) -> None:
        type(module).zero_grad(module, set_to_none)
        for param in module.parameters():
            clear_main_grad(param, set_to_none)

    module.zero_grad = zero_grad  # type: ignore[method-assign]


def _refuse_plain_optimizer(optimizer: Optimizer) -> None:
    if not isinstance(optimizer, MainGradOptimizer) and any(
        param.grad is None and get_gradient(param) is not None for param in parameters_of(optimizer)
    ):
        raise RuntimeError(
            f"The gradients are in main_grad, where {type(optimizer).__name__} does not look, so it would change "
            "nothing. Wrap it: MainGradOptimizer(optimizer)."
        )


class MainGradOptimizer(Optimizer):
    """Wraps an optimizer, so that it reads `main_grad` and updates fp32 master weights.

    Each parameter with fewer than 32 bits gets an fp32 master copy, because small updates to the parameter itself would
    be rounded away. The wrapped optimizer sees only the masters. The wrapper exposes the model's parameters, each with
    its master as `"master"` in its state, so schedulers and checkpoints treat it like any other optimizer.

    Args:
        optimizer: An optimizer over the model's parameters, made after `fully_shard`. Step only the wrapper from now
            on.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer
        self._masters: dict[Tensor, Tensor] = {}
        self._last_settings: list[dict[str, Any]] = []
        groups, optimizer.param_groups = optimizer.param_groups, []
        super().__init__(groups, optimizer.defaults)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add parameters to both optimizers, and make their master weights.

        Args:
            param_group: A dict with `"params"` and any options, as for `torch.optim.Optimizer`.
        """
        super().add_param_group(param_group)
        group, inner = self.param_groups[-1], self.optimizer
        for param in group["params"]:
            master = self._masters[param] = param if param.dtype.itemsize >= 4 else param.detach().float()
            if master is not param and param in inner.state:
                inner.state[master] = {
                    name: cast_fp_tensor(master.dtype, x) for name, x in inner.state.pop(param).items()
                }
        inner.add_param_group(group | {"params": [self._masters[param] for param in group["params"]]})
        self._last_settings.append(dict(inner.param_groups[-1]))
        self._expose_state(param for param in group["params"] if self._masters[param] in inner.state)

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> float | None:  # type: ignore[override]
        """Update the master weights, and copy them into the parameters.

        It also clears `main_grad`. Otherwise, gradients would pile up under a `zero_grad` that does not know of it.

        Args:
            closure: A function that computes the loss and its gradients. It is called once, before the update.

        Returns:
            The closure's loss, or `None` without a closure.
        """
        loss = None if closure is None else torch.enable_grad()(closure)()
        self._sync_settings()
        previous_grads = {}
        for param, master in self._masters.items():
            if (gradient := get_gradient(param)) is None:
                continue
            if master is not param:
                # Where the two differ by more than rounding, the parameter was loaded or edited since the last step.
                master_shard, param_shard = local_part(master), local_part(param)
                master_shard.copy_(master_shard.where(master_shard.to(param_shard.dtype) == param_shard, param_shard))
            previous_grads[param], master.grad = master.grad, gradient.to(master.dtype)
            clear_main_grad(param, set_to_none=True)
        self.optimizer.step()
        for param, gradient in previous_grads.items():
            self._masters[param].grad = gradient
            if self._masters[param] is not param:
                param.copy_(self._masters[param])
        self._expose_state(previous_grads)
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clear both `.grad` and `main_grad`.

        Args:
            set_to_none: Whether to free the gradients, instead of filling them with zeros.
        """
        super().zero_grad(set_to_none)
        for param in self._masters:
            clear_main_grad(param, set_to_none)

    def state_dict(self) -> dict[str, Any]:
        """Get the optimizer's state.

        Returns:
            The wrapped optimizer's state and options in torch's format, with the master weights under `"master"`.
        """
        self._sync_settings()
        return super().state_dict()

    @torch.no_grad()
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore the optimizer's state and the master weights.

        Args:
            state_dict: A result of `state_dict`.
        """
        # Load through the wrapped optimizer, because the base class would downcast the state to the parameters' dtype.
        state = {key: dict(entries) for key, entries in state_dict["state"].items()}
        masters = {key: entries.pop("master") for key, entries in state.items() if "master" in entries}
        self.optimizer.load_state_dict(state_dict | {"state": state})
        keys = (key for group in state_dict["param_groups"] for key in group["params"])
        loaded = {key: param for key, param in zip(keys, self._masters, strict=True) if key in state}
        for key, master in masters.items():
            self._masters[loaded[key]].copy_(master)
        for inner, group in zip(self.optimizer.param_groups, self.param_groups, strict=True):
            group.update(inner | {"params": group["params"]})
        self._last_settings = [dict(inner) for inner in self.optimizer.param_groups]
        self.state.clear()
        self._expose_state(loaded.values())

    def _sync_settings(self) -> None:
        """Copy changed options, such as the learning rate, both ways. A scheduler may hold either optimizer."""
        for inner, group, last_settings in zip(
            self.optimizer.param_groups, self.param_groups, self._last_settings, strict=True
        ):
            group.update(
                {name: x for name, x in inner.items() if name != "params" and x is not last_settings.get(name)}
            )
            inner.update(group | {"params": inner["params"]})
            last_settings.update(inner)

    def _expose_state(self, params: Iterable[Tensor]) -> None:
        for param in params:
            master = self._masters[param]
            self.state[param] = self.optimizer.state.get(master, {}) | ({} if master is param else {"master": master})
