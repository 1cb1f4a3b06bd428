"""Every use of transformers' private names in this package."""

from collections.abc import Callable
from typing import cast

from torch import Tensor, nn
from transformers import PreTrainedConfig
from transformers.integrations import moe


def gate_of_grouped_experts(experts: nn.Module) -> Callable[[Tensor], Tensor] | None:
    """Return the experts' activation, if the module is only that between two grouped matmuls, or else `None`."""
    layout = [getattr(experts, name, None) for name in ("has_gate", "has_bias", "is_transposed")]
    if layout != [True, False, False] or getattr(experts, "has_post_expert_norm", False):
        return None
    is_transformers_forward = type(experts).forward.__code__.co_filename == moe.__file__
    kernel = cast(PreTrainedConfig, experts.config)._experts_implementation
    if not is_transformers_forward or kernel not in ("auto", "grouped_mm"):
        return None
    return cast(Callable[[Tensor], Tensor], experts._apply_gate)
