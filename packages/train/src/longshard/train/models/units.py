"""Which parameters FSDP gathers together, and in which dtype."""

from collections import Counter
from dataclasses import replace

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from longshard.fully_shard import MixedPrecisionPolicy, OffloadPolicy, fully_shard

from . import stock

KEPT_WIDE = ("mlp.gate", "indexer.weights_proj")
"""The router and the indexer's head weights make discrete choices, so no policy narrows them."""

BF16 = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)


def default_precision(device_type: str, weights: torch.dtype) -> MixedPrecisionPolicy:
    """On an accelerator, fp32 weights serve as masters, and the compute is in bf16."""
    return BF16 if device_type != "cpu" and weights == torch.float32 else MixedPrecisionPolicy()


def shard_parameters(
    model: stock.CausalLM, mesh: DeviceMesh, policy: MixedPrecisionPolicy | None, offload: OffloadPolicy
) -> None:
    """One unit a layer and one for the rest, apart from modules that need another dtype than their neighbours."""
    policy = policy or default_precision(mesh.device_type, model.lm_head.weight.dtype)
    # Hidden states leave the embedding in the compute dtype, and rotary angles follow them.
    inner = replace(policy, output_dtype=None, cast_forward_inputs=False)
    wide = replace(inner, param_dtype=None, reduce_dtype=None)

    def shard(module: nn.Module, policy: MixedPrecisionPolicy) -> None:
        fully_shard(module, mesh=mesh, mp_policy=policy, offload_policy=offload, gradient_reduction="sum")

    for unit in [*model.model.layers, model]:
        usual = _commonest_dtype(unit)
        for name, module in reversed(list(unit.named_modules())):
            dtypes = {p.dtype for p in module.parameters(recurse=False) if not isinstance(p, DTensor)}
            if dtypes and name.endswith(KEPT_WIDE) and policy.param_dtype is not None:
                shard(module, wide)
            elif dtypes - {usual}:  # FSDP2 takes one dtype a unit
                shard(module, inner)
        shard(unit, replace(inner, output_dtype=policy.output_dtype) if unit is model else inner)


def _commonest_dtype(unit: nn.Module) -> torch.dtype:
    return Counter(p.dtype for p in unit.parameters() if not isinstance(p, DTensor)).most_common(1)[0][0]
