"""The `triton_gather` backend: Triton's sparse attention without the masked kernels for short documents.

If those fail their first-use check, this is still far faster than plain torch.
"""

from copy import copy

from . import OPERATORS as _WITH_MASKS
from . import unsupported_keys_reason, unsupported_reason

__all__ = ["OPERATORS", "unsupported_keys_reason", "unsupported_reason"]

OPERATORS = copy(_WITH_MASKS)
OPERATORS.masks = False
