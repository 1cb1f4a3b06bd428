"""The options of `fully_shard`."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class MixedPrecisionPolicy:
    """The dtypes that a unit computes and reduces in. Its sharded parameters keep their own."""

    param_dtype: torch.dtype | None = None
    """Of the gathered parameters, and so of forward and backward."""
    reduce_dtype: torch.dtype | None = None
    """Of the gradient reduction; by default `param_dtype`."""
    output_dtype: torch.dtype | None = None
    """Of the unit's floating-point outputs."""
    cast_forward_inputs: bool = True
    """Whether floating-point inputs are cast to `param_dtype`."""
