"""The options of `parallelize` and `load_pretrained`."""

import math
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any

import torch

from longshard.dtensor import UserError
from longshard.fully_shard import CommFusionPolicy, MixedPrecisionPolicy, OffloadPolicy, check_policies

if TYPE_CHECKING:
    from peft import LoraConfig

BF16 = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)


def default_precision(device_type: str, weights: torch.dtype) -> MixedPrecisionPolicy:
    """Choose the default policy. On an accelerator, fp32 weights are master weights, and the compute is in bf16."""
    return BF16 if device_type != "cpu" and weights == torch.float32 else MixedPrecisionPolicy()


@dataclass(eq=False, kw_only=True)
class ParallelOptions:
    """How a model is trained. Pass these as keywords to `parallelize` or `load_pretrained`.

    Attributes:
        stage: Which attention runs and what trains, as in `set_stage`. A model without indexers needs `"base"`.
        indexer_loss_weight: The weight of the indexer loss in the output's `loss`.
        router_loss_weight: The weight of the routers' load-balancing loss in `loss`. As in transformers, the default is
            the config's `router_aux_loss_coef` if `output_router_logits` is on, and otherwise there is no such loss.
        router_loss_per_layer: Whether that loss balances each layer by itself, as Switch Transformer's does.
            transformers' pools all layers, and so lets an expert idle in one layer if another layer uses its number.
        prediction_loss_weight: The weight of the loss of the layer for multi-token prediction. Above 0,
            `load_pretrained` loads that layer, and it trains with the model. DeepSeek-V3 ended its training with 0.1.
        mp_policy: The dtypes for compute and for gradient reduction. By default, fp32 weights compute in bf16 on an
            accelerator, and in fp32 on a CPU. With `apply_grad_on_fp32_main_grad`, the weights keep their dtype.
        offload_policy: `CPUOffloadPolicy()` keeps the parameter shards on the host. By default they are on the device.
        activation_checkpointing: Whether to recompute each layer in backward, instead of saving its activations.
        offload_activations: Whether to checkpoint the layers, and keep what they save in pinned host memory.
        refetch_keys: Whether to free the keys that a layer has fetched from other ranks after its forward, and fetch
            them again for its backward. It has no effect in a checkpointed layer.
        compile: Whether to compile the parts of each layer that treat every token alone, once for all lengths.
        ep: The number of ranks that each layer's experts are split over. It must divide the number of experts, and the
            number of ranks in one replica.
        lora: peft's config for LoRA adapters. With one, only the adapters and any indexers that `convert` has added
            train.
    """

    stage: str = "sparse"
    indexer_loss_weight: float = 1.0
    router_loss_weight: float | None = None
    router_loss_per_layer: bool = False
    prediction_loss_weight: float = 0.0
    mp_policy: MixedPrecisionPolicy | None = None
    offload_policy: OffloadPolicy | None = None
    activation_checkpointing: bool = False
    offload_activations: bool = False
    refetch_keys: bool = False
    compile: bool = False
    ep: int = 1
    lora: "LoraConfig | None" = None

    def __post_init__(self) -> None:
        for name in ("indexer_loss_weight", "router_loss_weight", "prediction_loss_weight"):
            if not 0 <= (weight := getattr(self, name) or 0) < math.inf:
                raise UserError(f"{name} must be finite and not negative, not {weight}.")
        mp_policy, offload_policy = self.mp_policy or MixedPrecisionPolicy(), self.offload_policy or OffloadPolicy()
        check_policies(mp_policy, offload_policy, CommFusionPolicy())

    def keywords(self) -> dict[str, Any]:
        """Return the options as keyword arguments for `parallelize`."""
        return {field.name: getattr(self, field.name) for field in fields(ParallelOptions)}
