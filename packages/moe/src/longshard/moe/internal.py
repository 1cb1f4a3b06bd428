"""What the other layers use beyond the public names. It may change in any release."""

from .transformers_private import gate_of_grouped_experts

__all__ = ["gate_of_grouped_experts"]
