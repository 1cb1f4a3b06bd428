"""Parameter sharding on FSDP2, with exact gradients."""

from longshard.dtensor import get_device_handle, get_group_local_rank

from .clipping import clip_grad_norm_
from .grad_ready import grad_ready_stream, set_grad_reduce_handle, wait_grad_handle
from .main_grad import MainGradOptimizer
from .mesh_info import DataParallelMeshInfo, DDPMeshInfo, FSDPMeshInfo, HSDPMeshInfo
from .policies import CommFusionPolicy, CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, check_policies, offloads
from .shard import fully_shard
from .source_layout import SourceShardMetaInfo
from .tensors import apply_to_tensors, cast_fp_tensor, load_into_param, local_part

__all__ = [
    "CPUOffloadPolicy",
    "CommFusionPolicy",
    "DDPMeshInfo",
    "DataParallelMeshInfo",
    "FSDPMeshInfo",
    "HSDPMeshInfo",
    "MainGradOptimizer",
    "MixedPrecisionPolicy",
    "OffloadPolicy",
    "SourceShardMetaInfo",
    "apply_to_tensors",
    "cast_fp_tensor",
    "check_policies",
    "clip_grad_norm_",
    "fully_shard",
    "get_device_handle",
    "get_group_local_rank",
    "grad_ready_stream",
    "load_into_param",
    "local_part",
    "offloads",
    "set_grad_reduce_handle",
    "wait_grad_handle",
]
