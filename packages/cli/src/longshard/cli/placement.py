"""Turn the flags that the commands share into a mesh and the options of `parallelize`."""

from datetime import timedelta
from typing import cast

import torch
from torch.distributed.device_mesh import DeviceMesh

from longshard.dtensor import init_mesh
from longshard.fully_shard import CPUOffloadPolicy, MixedPrecisionPolicy
from longshard.models.internal import QuantizedFormat
from longshard.train import ParallelOptions
from longshard.train.internal import BF16, default_precision

from .launch.rank import Launcher
from .lora import lora_config
from .options import ExportDtype, Precision
from .rank_options import RankOptions, StepOptions


def join_mesh(options: RankOptions, launcher: Launcher) -> DeviceMesh:
    """Start the process group, and return the mesh that the flags describe. Every rank calls this."""
    return init_mesh(
        dp_replicate=options.replicas,
        cp=options.cp,
        device_type=options.device and options.device.value,
        init_method=launcher.init_method,
        store=launcher.store,
        timeout=timedelta(seconds=options.timeout),
    )


def precision_policy(options: RankOptions, mesh: DeviceMesh) -> MixedPrecisionPolicy:
    """Return the policy of `--precision`, or the default of the mesh's device."""
    given = {Precision.BF16: BF16, Precision.FP32: MixedPrecisionPolicy()}
    return given[options.precision] if options.precision else default_precision(mesh.device_type, torch.float32)


def parallel_options(options: StepOptions, mesh: DeviceMesh) -> ParallelOptions:
    """Return the options of `parallelize` that the flags describe."""
    return ParallelOptions(
        mp_policy=precision_policy(options, mesh),
        offload_policy=CPUOffloadPolicy() if options.offload else None,
        activation_checkpointing=options.activation_checkpointing,
        offload_activations=options.offload_activations,
        refetch_keys=options.refetch_keys,
        compile=options.compile,
        ep=options.ep,
        lora=lora_config(options.lora_rank, options.lora_alpha, options.lora_targets),
    )


def export_dtype(flag: ExportDtype) -> torch.dtype | QuantizedFormat:
    """Return the `dtype` that the exports take for a flag's value."""
    plain = {ExportDtype.FP32: torch.float32, ExportDtype.BF16: torch.bfloat16}
    return plain.get(flag) or cast(QuantizedFormat, flag.value)


def compute_dtype(settings: ParallelOptions) -> torch.dtype:
    """Return the dtype that the model computes in under these options."""
    return torch.bfloat16 if settings.mp_policy == BF16 else torch.float32
