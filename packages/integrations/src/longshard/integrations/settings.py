"""Refuse the trainers' settings that cannot work with a parallelized model, each by its name."""

import os
from collections.abc import Collection
from typing import Any, NoReturn

from accelerate import Accelerator
from transformers import PreTrainedModel, Trainer, TrainingArguments

from longshard.dtensor import UserError
from longshard.train import ParallelState, parallel_state

_SHARDED = "longshard shards the model itself. Choose the mesh with init_mesh."
_ONE_PRECISION = "Evaluation computes in the same precision as training."
_COMPILE = "The model cannot be compiled as a whole. Pass compile=True to load_pretrained instead."
_REFUSED = {
    "deepspeed": _SHARDED,
    "fsdp": _SHARDED,
    "parallelism_config": _SHARDED,
    "fp16": "The loss scaler cannot check sharded gradients. Use bf16=True.",
    "fp16_full_eval": _ONE_PRECISION,
    "bf16_full_eval": _ONE_PRECISION,
    "torch_compile": _COMPILE,
    "use_liger_kernel": "longshard runs its own kernels, and its loss already holds no logits.",
    "neftune_noise_alpha": "The size of its noise depends on the padded length, which a rank does not see.",
    "auto_find_batch_size": "A rank that runs out of memory would leave the others waiting. Try `longshard plan`.",
    "save_on_each_node": "Every rank writes its own part of a checkpoint, to a file system that all share.",
    "enable_jit_checkpoint": "A signal reaches the ranks at different moments, and they must save together.",
    "activation_offloading": "Pass offload_activations=True to load_pretrained instead.",
}
_OPTIMIZERS = ("adamw_torch", "adamw_torch_fused", "adagrad", "rmsprop", "sgd")


def refuse(setting: str, reason: str) -> NoReturn:
    """Raise the `UserError` for a setting, with the reason or the remedy."""
    raise UserError(f"{setting} does not work with a parallelized model. {reason}")


def checked_model(model: Any, name: str = "model") -> PreTrainedModel:
    """Return the parallelized model that was passed as the argument `name`, without peft's wrapper.

    Raises:
        UserError: If it is not parallelized, or keeps its gradients where a trainer does not look.
    """
    inner: PreTrainedModel = model.get_base_model() if hasattr(model, "get_base_model") else model
    try:
        policy = parallel_state(inner).mp_policy
    except UserError as error:
        raise UserError(f"Pass {name}=longshard.train.load_pretrained(name, init_mesh(cp=...)). {error}") from None
    if getattr(policy, "apply_grad_on_fp32_main_grad", False):
        raise UserError("The trainers step on `.grad`, so leave apply_grad_on_fp32_main_grad out of the mp_policy.")
    return inner


def checked_companion(model: Any, name: str, trained: PreTrainedModel) -> PreTrainedModel:
    """Return the reference or the teacher that was passed as `name`, if it can run beside the trained model."""
    if (checked := checked_model(model, name)) is trained:
        raise UserError(f"{name} is the model itself. Load it a second time, with trainable=False.")
    if parallel_state(checked).mesh != parallel_state(trained).mesh:
        raise UserError(f"{name} is on another mesh than model. Load both with the same one.")
    return checked


def check_for_comparing(trainer: str, model: PreTrainedModel, args: TrainingArguments | None, has_lora: bool) -> None:
    """Refuse what cannot work in a trainer that judges answers against a reference, a reward or a teacher."""
    if getattr(args, "sync_ref_model", False) and has_lora:
        refuse("sync_ref_model with LoRA", "TRL does not implement it either.")
    if parallel_state(model).prediction_loss_weight:
        refuse(f"prediction_loss_weight in {trainer}", "Its loss would teach the model the rejected answers too.")


def check_parents(trainer: type, compared: Collection[str]) -> None:
    """Refuse the trainers of transformers and TRL outside the modules `compared`. A user's own classes pass.

    They call the model and the accelerator in ways of their own. One that generates would skip prompts.
    """
    for parent in trainer.__mro__:
        library = parent.__module__.partition(".")[0]
        if issubclass(parent, Trainer) and library in ("transformers", "trl") and parent.__module__ not in compared:
            refuse(
                f"{library}'s {parent.__name__}",
                "It could train something else than it does alone. longshard.integrations has Trainer, SFTTrainer, "
                "DPOTrainer, GRPOTrainer, RLOOTrainer and DistillationTrainer, which you may subclass.",
            )


def check_arguments(args: TrainingArguments, state: ParallelState) -> None:
    """Raise `UserError` if a training argument cannot work with the model."""
    for setting, reason in _REFUSED.items():
        if getattr(args, setting, None):
            refuse(setting, reason)
    if args.optim not in _OPTIMIZERS:
        name = getattr(args.optim, "value", args.optim)
        refuse(f"optim={name!r}", f"These optimizers take sharded parameters: {', '.join(_OPTIMIZERS)}.")
    if args.train_sampling_strategy == "batch_rebalance" and state.mesh["cp"].size() > 1:
        refuse("batch_rebalance", "It gives the ranks of a CP group different rows. Their tokens are balanced already.")
    if (template := getattr(args, "chat_template_path", None)) and not template.endswith((".jinja", ".j2")):
        refuse("chat_template_path with a model's name", "TRL would resize the sharded embedding. Name a .jinja file.")
    if "wandb" in (args.report_to or ()) and os.environ.get("WANDB_LOG_MODEL", "false").lower() != "false":
        refuse("WANDB_LOG_MODEL", "Its callback saves the model on one rank. Upload what save_model writes instead.")
    if args.push_to_hub and args.hub_strategy != "end" and state.spec.stores_indexers_apart and state.sizes.topk:
        refuse("push_to_hub during training", 'It would leave the folder indexer/ behind. Set hub_strategy="end".')
    weights = {state.router_loss_weight, getattr(args, "router_aux_loss_coef", None)} - {None}
    if len(weights) > 1:
        raise UserError("The model's router_loss_weight differs from router_aux_loss_coef. Leave one of them out.")


def check_accelerator(accelerator: Accelerator, state: ParallelState) -> None:
    """Raise `UserError` if accelerate's settings, which `accelerate launch` may have made, do not suit the model."""
    for setting in ("deepspeed_plugin", "fsdp_plugin", "megatron_lm_plugin", "parallelism_config"):
        if getattr(accelerator.state, setting, None):
            refuse(f"accelerate's {setting}", _SHARDED)
    if accelerator.mixed_precision not in ("no", "bf16"):
        refuse(f"mixed_precision={accelerator.mixed_precision!r}", "Use bf16.")
    if accelerator.state.dynamo_plugin.backend != "NO":
        refuse("accelerate's dynamo_backend", _COMPILE)
    if accelerator.dispatch_batches:
        refuse("dispatch_batches", "It gives the ranks of a CP group different rows.")
    if not accelerator.even_batches:
        refuse("even_batches=False", "Every rank must run the same number of batches.")
    if accelerator.num_processes != state.mesh.size():
        raise UserError(
            f"accelerate sees {accelerator.num_processes} rank(s), and the model's mesh has {state.mesh.size()}. "
            "Start the script with torchrun, set use_cpu=True for CPU ranks, and make the mesh from all ranks."
        )
    if accelerator.device.type != state.mesh.device_type:
        raise UserError(
            f"The trainer would run on {accelerator.device.type}, and the model's mesh is on {state.mesh.device_type}. "
            "Make use_cpu agree with the device_type of init_mesh."
        )
