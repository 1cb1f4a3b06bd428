"""What the other layers use beyond the public names. It may change in any release."""

from .torch_private import hidden_from_selective_checkpoint, module_hooks, output_hooks, saved_tensors_pack_hook

__all__ = ["hidden_from_selective_checkpoint", "module_hooks", "output_hooks", "saved_tensors_pack_hook"]
