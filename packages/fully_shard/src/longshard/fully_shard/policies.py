"""The options of `fully_shard`."""

from dataclasses import dataclass

import torch
from torch.distributed import fsdp

from longshard.dtensor import UserError


@dataclass(frozen=True)
class MixedPrecisionPolicy:
    """Sets the dtypes in which a unit computes and reduces. Its sharded parameters keep their own dtype.

    Raises:
        UserError: If `apply_grad_on_fp32_main_grad` is combined with a `reduce_dtype` other than fp32.
    """

    param_dtype: torch.dtype | None = None
    """The dtype of the gathered parameters, and therefore of forward and backward. `None` means no cast."""
    reduce_dtype: torch.dtype | None = None
    """The dtype in which gradients are reduced. By default it is `param_dtype`."""
    output_dtype: torch.dtype | None = None
    """The dtype to which the unit's floating-point outputs are cast. `None` means no cast."""
    cast_forward_inputs: bool = True
    """Whether floating-point inputs are cast to `param_dtype`."""
    apply_grad_on_fp32_main_grad: bool = False
    """Whether to reduce and accumulate gradients in fp32, in `param.main_grad`. `.grad` then stays `None`.

    Step with `MainGradOptimizer`, and clip with this package's `clip_grad_norm_`.
    """

    def __post_init__(self) -> None:
        if self.apply_grad_on_fp32_main_grad and self.reduce_dtype not in (None, torch.float32):
            raise UserError(f"The main gradient is reduced in fp32. Leave reduce_dtype out, not {self.reduce_dtype}.")


@dataclass(frozen=True)
class OffloadPolicy:
    """The default policy, under which nothing is offloaded."""


@dataclass(frozen=True)
class CPUOffloadPolicy(OffloadPolicy):
    """Sharded parameters and their gradients stay on the host, and so does the optimizer's work."""

    pin_memory: bool = True
    """Whether to use pinned memory, so that the copies overlap with compute. It is ignored on a CPU mesh."""


@dataclass(frozen=True)
class CommFusionPolicy:
    """Sets how the gradients of `replicate_params` are all-reduced. A unit's sharded parameters are always fused.

    Raises:
        UserError: If `comm_fusion_zero_copy` is set without `enable_comm_fusion`.
    """

    enable_comm_fusion: bool = False
    """Whether to all-reduce a unit's gradients in buckets of 32 MiB, instead of one by one."""
    comm_fusion_zero_copy: bool = False
    """Whether the gradients are views of their bucket, instead of copies."""

    def __post_init__(self) -> None:
        if self.comm_fusion_zero_copy and not self.enable_comm_fusion:
            raise UserError("comm_fusion_zero_copy makes gradients views of a bucket, so it needs enable_comm_fusion.")


def offloads(policy: object) -> bool:
    """Tell whether an offload policy keeps parameters on the host.

    Args:
        policy: An offload policy of this package or of torch.

    Returns:
        Whether it is a `CPUOffloadPolicy`.
    """
    return isinstance(policy, CPUOffloadPolicy | fsdp.CPUOffloadPolicy)


def check_policies(precision: object, offload: object, fusion: object) -> None:
    """Check the types of `fully_shard`'s policies. `True`, or a class, would otherwise act as the default.

    Args:
        precision: A `MixedPrecisionPolicy` of this package or of torch.
        offload: An `OffloadPolicy` of this package or of torch.
        fusion: A `CommFusionPolicy`.

    Raises:
        UserError: If one of them is not an instance of its class.
    """
    for name, policy, kinds in (
        ("mp_policy", precision, (MixedPrecisionPolicy, fsdp.MixedPrecisionPolicy)),
        ("offload_policy", offload, (OffloadPolicy, fsdp.OffloadPolicy)),
        ("comm_fusion_policy", fusion, (CommFusionPolicy,)),
    ):
        if not isinstance(policy, kinds):
            raise UserError(f"{name} must be an instance of {kinds[0].__name__}, not {policy!r}.")
