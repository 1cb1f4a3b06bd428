"""Every use of transformers' private names in this package."""

from collections.abc import Callable
from typing import cast

from torch import Tensor, nn
from transformers import PreTrainedConfig
from transformers.integrations import moe


def gate_of_experts(experts: nn.Module) -> Callable[[Tensor], Tensor] | None:
    """Return the experts' activation, if the module is only that between two matmuls, or else `None`."""
    layout = [getattr(experts, name, None) for name in ("has_gate", "has_bias", "is_transposed")]
    if layout != [True, False, False] or getattr(experts, "has_post_expert_norm", False):
        return None
    is_transformers_forward = type(experts).forward.__code__.co_filename == moe.__file__
    return cast(Callable[[Tensor], Tensor], experts._apply_gate) if is_transformers_forward else None


def asks_for_grouped_matmuls(experts: nn.Module) -> bool:
    """Whether the config of transformers' experts leaves them their default implementation."""
    return cast(PreTrainedConfig, experts.config)._experts_implementation in ("auto", "grouped_mm")
