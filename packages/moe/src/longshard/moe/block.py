"""`MoE`, the submodules of one mixture of experts."""

import inspect
from collections.abc import Callable, Mapping
from functools import cache
from types import MappingProxyType
from typing import NamedTuple, cast

from torch import Tensor, nn

RouterResults = tuple[Tensor, Tensor, Tensor]
"""A router's logits, `[tokens, experts]`, and the weights and indices of the chosen experts, `[tokens, k]`."""


class MoE(NamedTuple):
    """The submodules of one mixture of experts.

    Attributes:
        block: The whole mixture of experts, which takes the place of the layer's MLP.
        router: The module that chooses each token's experts.
        experts: The module that holds all the routed experts.
        shared: The shared experts, which every token goes through, or `None`.
        routed_scale: The factor that the block applies to the routed experts' output, if its router does not.
        shared_gate: The projection whose sigmoid multiplies the shared experts' output, or `None`.
        adapters: peft's wrappers of `experts`, by the name of the parameter that each adapts.
    """

    block: nn.Module
    router: nn.Module
    experts: nn.Module
    shared: nn.Module | None
    routed_scale: float = 1.0
    shared_gate: nn.Module | None = None
    adapters: Mapping[str, nn.Module] = MappingProxyType({})

    def route(self, hidden: Tensor, *args: object, **kwargs: object) -> RouterResults:
        """Call the router with the arguments that the block was called with.

        Args:
            hidden: The block's input, `[B, S, hidden size]`.
            *args: The block's other positional arguments.
            **kwargs: The block's keyword arguments. Only those in the router's signature are passed on, such as the
                token ids for a hash router.

        Returns:
            The logits `[B * S, experts]`, and the weights and the indices of the chosen experts, each `[B * S, experts
            per token]`. The weights include `routed_scale`.
        """
        accepted = _parameter_names(type(unwrapped(self.router)).forward)
        results = self.router(hidden, *args, **{name: value for name, value in kwargs.items() if name in accepted})
        logits, weights, chosen = cast(RouterResults, results)
        return logits, weights if self.routed_scale == 1 else weights * self.routed_scale, chosen

    def shared_output(self, hidden: Tensor) -> Tensor | None:
        """Run the shared experts and their gate.

        Args:
            hidden: The block's input, `[B, S, hidden size]`.

        Returns:
            What the block adds to the routed experts' output, or `None` without shared experts.
        """
        if self.shared is None:
            return None
        output: Tensor = self.shared(hidden)
        return output if self.shared_gate is None else self.shared_gate(hidden).sigmoid() * output

    def set_expert_count(self, count: int) -> None:
        """Tell the experts' module how many experts its parameters hold after they were split over ranks.

        Args:
            count: The number of experts on this rank. They are numbered from 0.
        """
        vars(self.experts)["num_experts"] = count


def unwrapped(module: nn.Module) -> nn.Module:
    """Return the module inside any of peft's wrappers."""
    return unwrapped(inner) if (inner := getattr(module, "base_layer", None)) is not None else module


def adapters_of(module: nn.Module) -> dict[str, nn.Module]:
    """Return peft's wrappers around a module, by the name of the parameter that each adapts."""
    return {cast(str, each.parameter_name): each for each in module.modules() if hasattr(each, "parameter_name")}


@cache
def _parameter_names(function: Callable[..., object]) -> set[str]:
    return set(inspect.signature(function).parameters)
