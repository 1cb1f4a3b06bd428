"""The private names of torch that this layer uses. The tests of the estimates fail when one moves."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

__all__ = ["READ_SCALAR", "TorchDispatchMode"]

READ_SCALAR = torch.ops.aten._local_scalar_dense.default
"""The operator behind `item()` and `bool()`."""
