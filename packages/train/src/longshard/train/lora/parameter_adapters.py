"""The `forward` of peft's wrappers of single parameters, which `target_parameters` makes.

peft's own would replace the parameter by the merged weight, which for the experts is as large as all of them.
"""

from functools import partial
from typing import Any

from torch import nn
from torch.func import functional_call

from longshard.moe import MoE
from longshard.moe.internal import adapter_weights, adapters_of


def replace_parameter_adapters(moe: MoE) -> None:
    """Leave the experts' adapters to `GroupedExperts`, and merge a router's at each call."""
    for wrapper in moe.adapters.values():
        vars(wrapper)["forward"] = partial(_passed_on, wrapper)
    for wrapper in adapters_of(moe.router).values():
        vars(wrapper)["forward"] = partial(_merged, wrapper)


def _passed_on(wrapper: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return wrapper.get_submodule("base_layer")(*args, **kwargs)


def _merged(wrapper: Any, *args: Any, **kwargs: Any) -> Any:
    if wrapper.disable_adapters:
        return _passed_on(wrapper, *args, **kwargs)
    weight, (down, up), (scaling,) = wrapper.get_param(), adapter_weights(wrapper), wrapper.scaling.values()
    merged = weight + (scaling * up @ down).to(weight.dtype)
    return functional_call(wrapper.base_layer, {wrapper.parameter_name: merged}, args, kwargs)
