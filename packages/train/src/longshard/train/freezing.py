"""Freeze the parameters that a stage does not train, and keep track of those that the user has frozen."""

import gc
from dataclasses import dataclass
from typing import Self
from weakref import WeakSet

from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from longshard.dtensor import UserError
from longshard.fully_shard.internal import before_optimizer_steps, parameters_of

from .stages import Stage

_WRITTEN = "longshard_requires_grad"
"""An attribute of a `_FrozenByStage` whose `requires_grad` the user has assigned since the last forward."""
_UNCHECKED: WeakSet["Freezer"] = WeakSet()
"""The freezers that have unfrozen parameters since their model's last optimizer step."""


class _FrozenByStage(DTensor):
    """A parameter that only the stage has frozen. It records writes to `requires_grad`, as `False` would not show."""

    __slots__ = ()

    @property
    def requires_grad(self) -> bool:
        return super().requires_grad

    @requires_grad.setter
    def requires_grad(self, mode: bool) -> None:
        self.requires_grad_(mode)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        vars(self)[_WRITTEN] = True
        Tensor.requires_grad_(self, requires_grad)
        return self


@dataclass
class _Flag:
    """Tracks whether one parameter may train."""

    # The parameter is found through its module, because wrappers change its name and FSDP replaces the object.
    module: nn.Module
    name: str
    path: str
    allowed: bool = True
    """False once the user has frozen it."""
    was_trainable: bool = True
    ever_trained: bool = False
    frozen_by_both: bool = False
    """Whether the user froze it while the stage had it frozen anyway, and no stage has wanted to train it since."""

    def read(self) -> None:
        """Take the user's last change to `requires_grad`, if there is one, as the user's wish."""
        parameter = self.parameter
        if vars(parameter).pop(_WRITTEN, False) or parameter.requires_grad != self.was_trainable:
            self.allowed = parameter.requires_grad
            self.frozen_by_both = not (self.allowed or self.was_trainable)

    @property
    def parameter(self) -> nn.Parameter:
        return self.module.get_parameter(self.name)


class Freezer:
    """Freezes what a stage does not train, and never unfreezes what the user has frozen."""

    def __init__(self, model: nn.Module) -> None:
        split_names = (name.rpartition(".") for name, _ in model.named_parameters())
        self._flags = [_Flag(model.get_submodule(path), name, path) for path, _, name in split_names]
        self._known = {
            (module, name) for module in model.modules() for name, _ in module.named_parameters(recurse=False)
        }
        self._unfrozen: list[_Flag] = []
        """The parameters that a change of stage has unfrozen, until an optimizer is known to hold them."""

    def ever_trainable(self) -> list[str]:
        """List the names of the parameters that have been trainable in any forward or stage so far."""
        return [f"{flag.path}.{flag.name}" for flag in self._flags if flag.ever_trained]

    def unsharded_parameters(self, model: nn.Module) -> list[str]:
        """List the names of the trainable parameters that were added after `parallelize`, and so are not sharded."""
        return [
            f"{path}.{name}"
            for path, module in model.named_modules()
            for name, parameter in module.named_parameters(recurse=False)
            if parameter.requires_grad and (module, name) not in self._known and not isinstance(parameter, DTensor)
        ]

    def trained_in_half_precision(self) -> list[str]:
        """List the names of the trainable parameters that have no fp32 master weights."""
        return [f"{f.path}.{f.name}" for f in self._flags if f.was_trainable and f.parameter.itemsize < 4]

    def apply(self, stage: Stage) -> None:
        """Enter a stage, and drop the gradients of what it freezes. If it raises `UserError`, nothing has changed."""
        frozen_before = [flag for flag in self._flags if not flag.parameter.requires_grad]
        self._check_that_something_unfreezes(stage)
        for parameter in self.hold(stage):
            parameter.grad = None  # an optimizer would go on applying it
            if hasattr(parameter, "main_grad"):
                parameter.main_grad = None
        self._unfrozen = [flag for flag in self._unfrozen + frozen_before if flag.was_trainable]
        if self._unfrozen:
            _UNCHECKED.add(self)
            before_optimizer_steps(_check_unfrozen)

    def _check_that_something_unfreezes(self, stage: Stage) -> None:
        """Code that saves and restores all flags writes `False` too. The new stage would then silently train less."""
        for flag in self._flags:
            flag.read()
        waiting = [flag for flag in self._flags if not flag.was_trainable and stage.trains(flag.path)]
        frozen = [flag for flag in waiting if flag.frozen_by_both]
        if frozen and not any(flag.allowed for flag in waiting):
            raise UserError(
                f"Stage {stage} would unfreeze {len(frozen)} parameters, such as {frozen[0].path}.{frozen[0].name}, "
                "but requires_grad was set to False on all of them while an earlier stage had them frozen. If that "
                "only restored saved flags, call requires_grad_(True) on them first. If they should stay frozen, "
                "freeze them before parallelize, or after this set_stage."
            )
        for flag in frozen:
            flag.frozen_by_both = False

    def hold(self, stage: Stage) -> list[nn.Parameter]:
        """Set each `requires_grad` as the stage and the user want it, and return the frozen parameters."""
        frozen = []
        for flag in self._flags:
            parameter = flag.parameter
            flag.read()
            flag.was_trainable = flag.allowed and stage.trains(flag.path)
            flag.ever_trained |= flag.was_trainable
            Tensor.requires_grad_(parameter, flag.was_trainable)
            kind: type = _FrozenByStage if flag.allowed and not flag.was_trainable else DTensor
            if isinstance(parameter, DTensor) and type(parameter) is not kind:
                parameter.__class__ = kind
            if not flag.was_trainable:
                frozen.append(parameter)
        return frozen

    def check_optimizer(self, optimizer: Optimizer) -> None:
        """Before a step of this model's optimizer, raise `UserError` if no optimizer holds what a stage unfroze."""
        held = set(parameters_of(optimizer))
        if held.isdisjoint(flag.parameter for flag in self._flags):
            return
        unfrozen = {flag.parameter: flag for flag in self._unfrozen if flag.was_trainable}
        if unfrozen and held.isdisjoint(unfrozen) and _all_optimized_parameters().isdisjoint(unfrozen):
            first = next(iter(unfrozen.values()))
            raise UserError(
                f"set_stage has unfrozen {len(unfrozen)} parameters, such as {first.path}.{first.name}, and no "
                "optimizer holds them, so they would never change. Make the optimizer from all of "
                "model.parameters(), whether they require a gradient or not, or make a new one after set_stage."
            )
        self._unfrozen = []
        _UNCHECKED.discard(self)


def _check_unfrozen(optimizer: Optimizer) -> None:
    for freezer in list(_UNCHECKED):
        freezer.check_optimizer(optimizer)


def _all_optimized_parameters() -> set[Tensor]:
    """Find the parameters of every optimizer. Another one may step later, and torch keeps no list of them."""
    optimizers = (each for each in gc.get_objects() if issubclass(type(each), Optimizer))
    return {parameter for each in optimizers if "param_groups" in vars(each) for parameter in parameters_of(each)}
