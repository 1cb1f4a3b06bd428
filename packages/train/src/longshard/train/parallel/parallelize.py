"""The entry points that prepare a model for parallel training, and change its stage."""

import math
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar, cast

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from transformers import PreTrainedModel

from longshard.dtensor import UserError, join_dims
from longshard.fully_shard import CommFusionPolicy, MixedPrecisionPolicy, OffloadPolicy, check_policies
from longshard.models import model_types, require_indexers, spec_of
from longshard.models.registry import check_modules
from longshard.models.rms_norm import rms_norm
from longshard.models.rope import keep_frequencies_exact

from ..meshes import ParameterMeshes, check_ep, check_mesh
from ..stages import Stage
from . import fp32_sums
from .attention import ParallelAttention
from .causal_lm import ParallelForward
from .chunked import LayerForward
from .experts import replace_experts
from .foreign_trainers import refuse_foreign_trainers
from .freezing import Freezer
from .head import ParallelHead
from .lora import add_lora, adopt_adapter, check_adapter, upcast_trained
from .state import ATTRIBUTE, ParallelState, parallel_state
from .units import set_backward_prefetch, shard_parameters
from .upcast_matmuls import upcast_slow_matmuls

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
    offload_activations: bool = False,
    refetch_keys: bool = False,
    ep: int = 1,
    lora: "LoraConfig | None" = None,
) -> Model:
    """Make a transformers causal LM context-parallel and fully sharded, in place.

    Every rank must make this call. Parameters keep their names, and those that you freeze stay frozen in every stage.
    The others are held in at least fp32, and half-precision ones still compute in the dtype that they came in. Build
    the optimizer afterwards, from all of `model.parameters()`, and call the model as
    `model(**shard_batch(batch, mesh))`. To load a model that does not fit on one device, use `load_pretrained`.

    Args:
        model: A model of a registered type, with the same weights on every rank.
        mesh: The result of `longshard.dtensor.init_mesh`, with `tp=1`.
        stage: Which attention runs and what trains, as in `set_stage`. A model without indexers needs `"base"`.
        indexer_loss_weight: The weight of the indexer loss in the output's `loss`.
        mp_policy: The dtypes for compute and for gradient reduction. By default, fp32 weights compute in bf16 on an
            accelerator, and in fp32 on a CPU. With `apply_grad_on_fp32_main_grad`, the weights keep their dtype.
        offload_policy: `CPUOffloadPolicy()` keeps the parameter shards on the host. By default they are on the device.
        activation_checkpointing: Whether to recompute each layer in backward, instead of saving its activations.
        offload_activations: Whether to checkpoint the layers, and keep what they save in pinned host memory.
        refetch_keys: Whether to free the keys that a layer has fetched from other ranks after its forward, and fetch
            them again for its backward. It has no effect in a checkpointed layer.
        ep: The number of ranks that each layer's experts are split over. It must divide the number of experts, and the
            number of ranks in one replica.
        lora: peft's config for LoRA adapters. With one, only the adapters and any indexers that `convert` has added
            train.

    Returns:
        `model` itself, in training mode. Calling it now returns a `ParallelOutput`.

    Raises:
        UserError: If the model is already parallelized, its type or an option in its config is not supported, the stage
            needs indexers that it lacks, or the mesh or another argument is invalid.
    """
    if hasattr(model, "get_base_model"):
        raise UserError("Pass a PeftModel's get_base_model(), which holds its adapter, or a plain model and `lora`.")
    if not isinstance(model, PreTrainedModel):
        raise UserError(f"parallelize takes a transformers model ({', '.join(model_types())}), not {type(model)}.")
    if hasattr(model, ATTRIBUTE):
        raise UserError("This model is already parallelized. Use set_stage to change its stage.")
    spec = spec_of(model.config)
    sizes = spec.sizes(model.config)
    check_modules(model, model.config)
    if not 0 <= indexer_loss_weight < math.inf:
        raise UserError(f"indexer_loss_weight must be finite and not negative, not {indexer_loss_weight}.")
    offload_policy = offload_policy or OffloadPolicy()
    check_policies(mp_policy or MixedPrecisionPolicy(), offload_policy, CommFusionPolicy())
    check_mesh(mesh)
    check_ep(ep, sizes.experts, mesh)
    check_adapter(model)
    first_stage = _checked_stage(model, stage)

    if lora is None:
        adopt_adapter(model)
    else:
        add_lora(model, lora)
    upcast_trained(model)
    if activation_checkpointing or (offload_activations and not model.is_activation_checkpointing):
        model.activation_checkpointing_enable()
    group, meshes = join_dims(mesh).get_group(), ParameterMeshes.of(mesh, ep)
    state = ParallelState(
        mesh=mesh,
        group=group,
        spec=spec,
        sizes=sizes,
        dtype=spec.embedding(model).weight.dtype,
        stage=first_stage,
        indexer_loss_weight=indexer_loss_weight,
        refetch_keys=refetch_keys,
        freezer=Freezer(model),
        first_stage=first_stage,
        offload_activations=offload_activations,
        mp_policy=mp_policy,
        offload_policy=offload_policy,
        ep=ep,
    )
    forward = _replace_forwards(model, state, meshes.ep is not None)
    replace_experts(model, spec, mesh.device_type, meshes.ep)
    if mesh.device_type == "cpu":
        upcast_slow_matmuls(model)
    for rotary in spec.rotaries(model):
        keep_frequencies_exact(rotary, model.config)
    shard_parameters(model, spec, meshes, mp_policy, offload_policy)
    model.register_forward_pre_hook(forward.check_call, prepend=True, with_kwargs=True)
    spec.embedding(model).register_forward_hook(forward.detach_embedding)  # after FSDP's own
    setattr(model, ATTRIBUTE, state)
    refuse_foreign_trainers(model)
    vars(model).update(
        save_pretrained=partial(_save_pretrained, model), resize_token_embeddings=_resize_token_embeddings
    )
    _enter_stage(model, first_stage)
    model.train()  # `from_pretrained` leaves it in evaluation mode, where transformers silently checkpoints nothing
    return model


def set_stage(model: nn.Module, stage: str) -> None:
    """Choose which attention runs, and what trains.

    Every rank must make this call, between steps. The gradients of the parameters that it freezes are dropped.

    | Stage | Attention | What trains |
    |---|---|---|
    | `"base"` | Dense | Everything but the indexers |
    | `"dense"` | Dense | Only the indexers |
    | `"sparse"` | Top-k | Everything |
    | `"frozen"` | Top-k | Everything but the indexers |

    Args:
        model: A model from `parallelize` or `load_pretrained`.
        stage: The name of the stage.

    Raises:
        UserError: If the model is not parallelized, the stage is unknown or needs indexers that the model lacks, or
            you have frozen all that it would unfreeze since the stage before had frozen it.
    """
    state = parallel_state(model)
    _enter_stage(model, _checked_stage(cast(PreTrainedModel, model), stage))
    state.stage_was_set = True


def _enter_stage(model: nn.Module, stage: Stage) -> None:
    state = parallel_state(model)
    state.freezer.apply(stage)  # first, since it may refuse
    state.stage = stage
    set_backward_prefetch(model, state.spec, stage)


def _checked_stage(model: PreTrainedModel, name: str) -> Stage:
    if (stage := Stage(name)) is not Stage.BASE:
        require_indexers(model.config, stage)
    if not stage.trains_model and all(layer.indexer is None for layer in spec_of(model.config).layers(model)):
        raise UserError(f"Stage {stage} trains only the indexers, and no layer of this model has one.")
    return stage


def _replace_forwards(model: nn.Module, state: ParallelState, splits_experts: bool) -> ParallelForward:
    """Replace only `forward` methods. Modules and parameters stay, so hooks, wrappers and names work as before."""
    spec, forward = state.spec, ParallelForward(model, state)
    head, embedding = spec.head(model), spec.embedding(model)
    model.forward = forward
    vars(head)["forward"] = ParallelHead(head)
    if type(embedding).forward is nn.Embedding.forward:  # a subclass may scale its output
        vars(embedding)["forward"] = partial(fp32_sums.embedding, embedding)
    replacements = {spec.rms_norm_class or "": rms_norm, **spec.forwards}
    for module in model.modules():
        if (function := replacements.get(type(module).__name__)) is not None:
            vars(module).setdefault("forward", partial(function, module))  # another library may have put its own
    for number, layer in enumerate(spec.layers(model)):
        layer.module.forward = LayerForward(number, layer, state, splits_experts and layer.moe is not None)
        layer.attention.forward = ParallelAttention(number, layer, state)
        for module in layer.indexer.modules() if layer.indexer is not None else ():
            if isinstance(module, nn.LayerNorm):
                vars(module)["forward"] = partial(fp32_sums.layer_norm, module)
        for name in spec.paths.branch_starts:
            layer.module.get_submodule(name).register_forward_pre_hook(forward.detach_if_frozen)
    return forward


def _save_pretrained(model: PreTrainedModel, *args: Any, **kwargs: Any) -> None:
    """Call transformers' method if the caller has gathered the weights. On shards it would fail halfway."""
    if kwargs.get("state_dict") is None:
        raise UserError("The weights are sharded. Call longshard.train.export_pretrained(model, folder) on every rank.")
    type(model).save_pretrained(model, *args, **kwargs)


def _resize_token_embeddings(*_args: object, **_kwargs: object) -> NoReturn:
    raise UserError("The embedding is sharded. Resize it before parallelize.")
