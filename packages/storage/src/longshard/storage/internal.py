"""What the other layers use beyond the public names. It may change in any release."""

from .tensors.quantization import E4M3, FP4, FP4_BLOCK, Scaling, fp8_block, quantization_settings

__all__ = ["E4M3", "FP4", "FP4_BLOCK", "Scaling", "fp8_block", "quantization_settings"]
