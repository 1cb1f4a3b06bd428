"""`parallelize` and `set_stage`."""

import math
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar, cast

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from transformers import PreTrainedModel

from longshard.fully_shard import CommFusionPolicy, MixedPrecisionPolicy, OffloadPolicy, check_policies

from ..meshes import ParameterMeshes, check_ep, check_mesh
from ..stages import Stage
from . import stock, wide_sums
from .attention import ParallelAttention
from .causal_lm import ParallelForward
from .experts import ParallelMoE, keep_own_experts
from .families import FAMILIES, family_of
from .head import ParallelHead
from .lora import add_lora, check_adapter, widen_adapters
from .rope import keep_frequencies_exact
from .units import shard_parameters

if TYPE_CHECKING:
    from peft import LoraConfig

Model = TypeVar("Model", bound=nn.Module)


def parallelize(
    model: Model,
    mesh: DeviceMesh,
    *,
    stage: str = "sparse",
    indexer_loss_weight: float = 1.0,
    mp_policy: MixedPrecisionPolicy | None = None,
    offload_policy: OffloadPolicy | None = None,
    activation_checkpointing: bool = False,
    refetch_keys: bool = False,
    ep: int = 1,
    lora: "LoraConfig | None" = None,
) -> Model:
    """Make a stock DeepSeek-V3.2 or GLM-5 causal LM context-parallel and fully sharded, in place.

    Every rank passes a model with the same weights. Parameters keep their names and dtypes, and those that you freeze
    stay frozen in every stage. Without an `mp_policy`, fp32 weights compute in bf16 on an accelerator. The model is put
    in training mode. Build the optimizer afterwards, and call the model with the result of `shard_batch`.
    """
    if hasattr(model, "get_base_model"):
        raise ValueError("Pass a PeftModel's get_base_model(), which holds its adapter, or a stock model and `lora`.")
    if not isinstance(model, PreTrainedModel):
        raise ValueError(f"parallelize takes a transformers model of type {' or '.join(FAMILIES)}, not {type(model)}.")
    family = family_of(model.config)
    if not hasattr(model, "lm_head"):
        raise ValueError(f"{type(model).__name__} has no language-model head. Load it with AutoModelForCausalLM.")
    if not isinstance(model.lm_head, nn.Linear) or model.lm_head.bias is not None:
        raise ValueError("lm_head must be a plain linear layer without a bias. Leave it out of adapters and wrappers.")
    if 2 * model.get_buffer("model.rotary_emb.inv_freq").numel() != model.config.qk_rope_head_dim:
        raise ValueError(
            "RoPE must turn all of qk_rope_head_dim, as the stock model needs. Drop partial_rotary_factor."
        )
    if isinstance(model.forward, ParallelForward):
        raise ValueError("This model is already parallelized. Use set_stage to change its stage.")
    if not 0 <= indexer_loss_weight < math.inf:
        raise ValueError(f"indexer_loss_weight must be finite and not negative, not {indexer_loss_weight}.")
    offload_policy = offload_policy or OffloadPolicy()
    check_policies(mp_policy or MixedPrecisionPolicy(), offload_policy, CommFusionPolicy())
    check_mesh(mesh)
    check_ep(ep, model.config.n_routed_experts, mesh)
    check_adapter(model)
    first_stage = Stage(stage)

    if lora is not None:
        add_lora(model, lora)
    widen_adapters(model)
    if activation_checkpointing:
        model.activation_checkpointing_enable()
    causal_lm = cast(stock.CausalLM, model)
    forward = causal_lm.forward = ParallelForward(causal_lm, mesh, first_stage, indexer_loss_weight, refetch_keys)
    causal_lm.lm_head.forward = ParallelHead(causal_lm.lm_head)
    causal_lm.model.embed_tokens.forward = partial(wide_sums.embedding, causal_lm.model.embed_tokens)
    for layer in causal_lm.model.layers:
        layer.self_attn.forward = ParallelAttention(layer.self_attn, family, model.config.index_topk)
        if (indexer := layer.self_attn.indexer) is not None:
            indexer.k_norm.forward = partial(wide_sums.layer_norm, indexer.k_norm)
        layer.input_layernorm.register_forward_pre_hook(forward.detach_if_frozen)
        layer.post_attention_layernorm.register_forward_pre_hook(forward.detach_if_frozen)
    meshes = ParameterMeshes.of(mesh, ep)
    if meshes.ep is not None:
        for moe in stock.moes(causal_lm):
            keep_own_experts(moe.experts, meshes.ep)
            moe.forward = ParallelMoE(moe, meshes.ep)
    keep_frequencies_exact(causal_lm.model.rotary_emb, model.config)
    shard_parameters(causal_lm, meshes, mp_policy, offload_policy)
    model.register_forward_pre_hook(forward.check_call, prepend=True, with_kwargs=True)
    vars(model).update(
        save_pretrained=partial(_save_pretrained, model), resize_token_embeddings=_resize_token_embeddings
    )
    set_stage(model, stage)
    model.train()  # `from_pretrained` leaves it in evaluation mode, where transformers silently checkpoints nothing
    return model


def set_stage(model: nn.Module, stage: str) -> None:
    """Choose the attention and what trains: `"base"`, `"dense"`, `"sparse"` or `"frozen"`. Call it between steps."""
    forward = model.forward
    if not isinstance(forward, ParallelForward):
        raise ValueError("set_stage takes a model that went through parallelize.")
    forward.stage = Stage(stage)
    forward.freezer.apply(forward.stage)


def _save_pretrained(model: PreTrainedModel, *args: Any, **kwargs: Any) -> None:
    """The stock method, for a caller that has gathered the weights. With shards it fails halfway."""
    if kwargs.get("state_dict") is None:
        raise ValueError(
            "The weights are sharded. Call longshard.train.export_pretrained(model, folder) on every rank."
        )
    type(model).save_pretrained(model, *args, **kwargs)


def _resize_token_embeddings(*_args: object, **_kwargs: object) -> NoReturn:
    raise ValueError("The embedding is sharded. Resize it on the stock model, before parallelize.")
