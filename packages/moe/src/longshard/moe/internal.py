"""What the other layers use beyond the public names. It may change in any release."""

from .block import adapters_of, unwrapped
from .grouped import GroupedExperts, adapter_factors, adapter_weights, needs_own_matmuls
from .replay import ChosenExperts, choosing
from .transformers_private import gate_of_experts

__all__ = [
    "ChosenExperts",
    "GroupedExperts",
    "adapter_factors",
    "adapter_weights",
    "adapters_of",
    "choosing",
    "gate_of_experts",
    "needs_own_matmuls",
    "unwrapped",
]
