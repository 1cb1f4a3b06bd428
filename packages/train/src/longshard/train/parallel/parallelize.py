"""The entry points that prepare a model for parallel training, and change its stage."""

from dataclasses import replace
from functools import partial
from types import MethodType
from typing import Any, NoReturn, TypeVar, cast

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from transformers import PreTrainedModel

from longshard.dtensor import UserError, join_dims
from longshard.fully_shard import OffloadPolicy
from longshard.models import model_types, require_indexers, spec_of
from longshard.models.internal import (
    check_modules,
    keep_frequencies_exact,
    note_added_heads,
    prediction_layer_of,
    rms_norm,
)

from ..freezing import Freezer
from ..lora.adding import add_lora, adopt_adapter, check_adapter, upcast_trained
from ..meshes import ParameterMeshes, check_ep, check_mesh
from ..modules import fp32_sums
from ..modules.head import ParallelHead
from ..modules.upcast_matmuls import upcast_slow_matmuls
from ..options import ParallelOptions
from ..stages import Stage
from ..state import ATTRIBUTE, ParallelState, parallel_state
from .causal_lm import ParallelForward
from .experts import replace_experts
from .foreign_trainers import refuse_foreign_trainers
from .routing import check_router_loss
from .units import set_backward_prefetch, shard_parameters

Model = TypeVar("Model", bound=nn.Module)


def parallelize(model: Model, mesh: DeviceMesh, **options: Any) -> Model:
    """Make a transformers causal LM context-parallel and fully sharded, in place.

    Every rank must make this call. Parameters keep their names, and those that you freeze stay frozen in every stage.
    The others are held in at least fp32, and half-precision ones still compute in the dtype that they came in. Build
    the optimizer afterwards, from all of `model.parameters()`, and call the model as
    `model(**shard_batch(batch, mesh))`. To load a model that does not fit on one device, use `load_pretrained`.

    Args:
        model: A model of a registered type, with the same weights on every rank.
        mesh: The result of `longshard.dtensor.init_mesh`, with `tp=1`.
        **options: The fields of `ParallelOptions`, such as `stage`, `activation_checkpointing`, `ep` and `lora`.

    Returns:
        `model` itself, in training mode. Calling it now returns a `ParallelOutput`.

    Raises:
        UserError: If the model is already parallelized, its type or an option in its config is not supported, the stage
            needs indexers that it lacks, or the mesh or another argument is invalid.
    """
    given = ParallelOptions(**options)
    adapt(model, mesh, given)
    distribute(cast(PreTrainedModel, model), mesh, given)
    return model


def adapt(model: nn.Module, mesh: DeviceMesh, given: ParallelOptions) -> None:
    """Do the first half of `parallelize`: make every check, and add the adapter. It does not communicate."""
    if hasattr(model, "get_base_model"):
        raise UserError("Pass a PeftModel's get_base_model(), which holds its adapter, or a plain model and `lora`.")
    if not isinstance(model, PreTrainedModel):
        raise UserError(f"parallelize takes a transformers model ({', '.join(model_types())}), not {type(model)}.")
    if hasattr(model, ATTRIBUTE):
        raise UserError("This model is already parallelized. Use set_stage to change its stage.")
    check_modules(model, model.config)
    check_mesh(mesh)
    check_ep(given.ep, spec_of(model.config).sizes(model.config).experts, mesh)
    check_adapter(model)
    if given.router_loss_weight:
        check_router_loss(model.config, "router_loss_weight")
    if given.prediction_loss_weight and prediction_layer_of(model) is None:
        raise UserError(
            "transformers does not load the layer for multi-token prediction. Pass prediction_loss_weight to "
            "load_pretrained instead."
        )
    _checked_stage(model, given.stage)

    note_added_heads(model, spec_of(model.config).head(model))
    if given.lora is None:
        adopt_adapter(model)
    else:
        add_lora(model, given.lora)
    upcast_trained(model)


def distribute(model: PreTrainedModel, mesh: DeviceMesh, given: ParallelOptions) -> None:
    """Do the second half of `parallelize`: replace the `forward` methods, and shard the parameters."""
    spec, first_stage = spec_of(model.config), Stage(given.stage)
    if given.activation_checkpointing or (given.offload_activations and not model.is_activation_checkpointing):
        model.activation_checkpointing_enable()
    group, meshes = join_dims(mesh).get_group(), ParameterMeshes.of(mesh, given.ep)
    state = ParallelState(
        **replace(given, stage=first_stage).keywords(),
        mesh=mesh,
        group=group,
        spec=spec,
        sizes=spec.sizes(model.config),
        dtype=spec.embedding(model).weight.dtype,
        freezer=Freezer(model),
        first_stage=first_stage,
    )
    forward = _replace_forwards(model, state)
    replace_experts(model, spec, mesh.device_type, meshes.ep)
    if mesh.device_type == "cpu":
        upcast_slow_matmuls(model)
    for rotary in spec.rotaries(model):
        keep_frequencies_exact(rotary, model.config)
    for layer in spec.layers(model) if given.compile else ():
        layer.module.compile()
    shard_parameters(model, spec, meshes, given.mp_policy, given.offload_policy or OffloadPolicy())
    model.register_forward_pre_hook(forward.check_call, prepend=True, with_kwargs=True)
    spec.embedding(model).register_forward_hook(forward.detach_embedding)  # after FSDP's own
    setattr(model, ATTRIBUTE, state)
    refuse_foreign_trainers(model)
    vars(model).update(
        save_pretrained=partial(_save_pretrained, model), resize_token_embeddings=_resize_token_embeddings
    )
    _enter_stage(model, first_stage)
    model.train()  # `from_pretrained` leaves it in evaluation mode, where transformers silently checkpoints nothing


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


def _replace_forwards(model: nn.Module, state: ParallelState) -> ParallelForward:
    """Replace only `forward` methods. Modules and parameters stay, so hooks, wrappers and names work as before."""
    spec, forward = state.spec, ParallelForward(model, state)
    head, embedding = spec.head(model), spec.embedding(model)
    model.forward = forward
    vars(head)["forward"] = ParallelHead(head)
    if type(embedding).forward is nn.Embedding.forward:  # a subclass may scale its output
        vars(embedding)["forward"] = partial(fp32_sums.embedding, embedding)
    # Compiled layers share a graph only if these are methods: torch.compile tells partials apart by their identity.
    replacements = {spec.rms_norm_class or "": rms_norm, **spec.forwards}
    for module in model.modules():
        if (function := replacements.get(type(module).__name__)) is not None:
            vars(module).setdefault("forward", MethodType(function, module))  # another library may have put its own
    for layer in spec.layers(model):
        for module in layer.indexer.modules() if layer.indexer is not None else ():
            if isinstance(module, nn.LayerNorm):
                vars(module)["forward"] = MethodType(fp32_sums.layer_norm, module)
    return forward


def _save_pretrained(model: PreTrainedModel, *args: Any, **kwargs: Any) -> None:
    """Call transformers' method if the caller has gathered the weights. On shards it would fail halfway."""
    if kwargs.get("state_dict") is None:
        raise UserError("The weights are sharded. Call longshard.train.export_pretrained(model, folder) on every rank.")
    type(model).save_pretrained(model, *args, **kwargs)


def _resize_token_embeddings(*_args: object, **_kwargs: object) -> NoReturn:
    raise UserError("The embedding is sharded. Resize it before parallelize.")
