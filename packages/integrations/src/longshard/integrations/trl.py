"""TRL's trainers for a parallelized model. Their losses and metrics are TRL's own code, run on per-token results."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

import datasets
import trl
from torch import nn
from transformers import TrainingArguments
from typing_extensions import override

from longshard.dtensor import UserError
from longshard.models.internal import packings_in
from longshard.train.internal import adapter_of
from longshard.train.stages import Stage

from .generation_batch import note_given_batch_size
from .late_lora import prepared
from .mixin import ParallelTrainerMixin
from .reference_model import ReferenceModel
from .settings import check_for_comparing, checked_companion, checked_model, refuse
from .stage_callback import planned_stages

if TYPE_CHECKING:
    from peft import LoraConfig

    from .on_policy import DistillationTrainer, GRPOTrainer, RLOOTrainer

__all__ = ["DPOTrainer", "DistillationTrainer", "GRPOTrainer", "RLOOTrainer", "SFTTrainer"]

note_given_batch_size(trl.GRPOConfig, trl.RLOOConfig)


def __getattr__(name: str) -> Any:
    """Import the trainers that generate only when they are used, since TRL's import vLLM if that is installed."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__package__}.on_policy"), name)


class SFTTrainer(ParallelTrainerMixin, trl.SFTTrainer):  # type: ignore[misc]
    """`trl.SFTTrainer` for a parallelized model. `ParallelTrainerMixin` says what differs.

    Args:
        model: What `load_pretrained` or `parallelize` returned.
        args: The training arguments.
        *more: TRL's further arguments.
        peft_config: Train an adapter with these settings. `trainer.model` is then a new model, and `model` refuses all
            further use. Hooks and compiled layers do not carry over. `load_pretrained(lora=...)` needs no new model.
        **kwargs: TRL's further keyword arguments.

    Raises:
        UserError: If the model is not parallelized, or a setting cannot work with it.
    """

    def __init__(
        self,
        model: nn.Module,
        args: TrainingArguments | None = None,
        *more: Any,
        peft_config: "LoraConfig | None" = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(prepared(model, args, peft_config), args, *more, **kwargs)


class DPOTrainer(ParallelTrainerMixin, trl.DPOTrainer):  # type: ignore[misc]
    """`trl.DPOTrainer` for a parallelized model. `ParallelTrainerMixin` says what differs.

    Args:
        model: What `load_pretrained` or `parallelize` returned.
        ref_model: Another parallelized model on the same mesh. By default the reference is `model` with the weights
            that it has now, for which the trainer keeps a sharded copy of those that train.
        args: The training arguments.
        *more: TRL's further arguments.
        peft_config: As for `SFTTrainer`.
        **kwargs: TRL's further keyword arguments.

    Raises:
        UserError: If a model is not parallelized, or a setting cannot work with it.
    """

    _compared_parents = ParallelTrainerMixin._compared_parents | {"trl.trainer.dpo_trainer"}

    def __init__(
        self,
        model: nn.Module,
        ref_model: nn.Module | None = None,
        args: trl.DPOConfig | None = None,
        *more: Any,
        peft_config: "LoraConfig | None" = None,
        **kwargs: Any,
    ) -> None:
        check_for_comparing("DPOTrainer", checked_model(model), args, bool(peft_config or adapter_of(model)))
        if ref_model is checked_model(model):
            raise UserError("ref_model is the model itself. Leave it out, and the model's first weights serve.")
        given = None if ref_model is None else checked_companion(ref_model, "ref_model", checked_model(model))
        if given is not None and args and args.sync_ref_model and packings_in(given):
            refuse("sync_ref_model with a quantized ref_model", "Load that with keep_quantized=False.")
        policy = prepared(model, args, peft_config)
        # With the log-probabilities computed ahead, TRL keeps no reference for a full fine-tuning either.
        keeps_none = bool(given is None and args and args.precompute_ref_log_probs and not adapter_of(policy))
        if given is not None:
            self._reference = ReferenceModel(given)
        else:
            self._reference = ReferenceModel(policy, keeps_weights=not keeps_none)
        super().__init__(policy, self._reference, args, *more, **kwargs)
        if keeps_none:
            self.ref_model = None
        self._loaded_in = self._parallel.stage
        for stage in planned_stages(self.callback_handler.callbacks):
            self._check_stage(stage)

    def _check_stage(self, stage: Stage) -> None:
        if stage is Stage.DENSE:
            raise UserError(
                "DPO cannot run in stage dense, since its reference would keep the indexers from before the warm-up. "
                "Warm them up first, with SFTTrainer or `longshard train`, and load the result."
            )
        if self.precompute_ref_logps and stage.attends_sparsely != self._loaded_in.attends_sparsely:
            raise UserError(
                f"precompute_ref_log_probs has used the attention of stage {self._loaded_in}, and stage {stage} has "
                "another. Load the model in the stage that it trains in, or leave the setting out."
            )

    @override
    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        self._check_stage(self._parallel.stage)
        return super().training_step(*args, **kwargs)

    @override
    def compute_ref_log_probs(self, model: nn.Module, inputs: dict[str, Any]) -> Any:
        return super().compute_ref_log_probs(self._reference, inputs)

    @override
    def _precompute_ref_logps(self, dataset: Any, name: str, batch_size: int) -> Any:
        # TRL's first rank writes the results beside the data set. For one in memory, that is a folder of its own.
        on_disk = getattr(dataset, "cache_files", None) and datasets.is_caching_enabled()
        self.accelerator.all_ranks_are_main = not on_disk
        try:
            return super()._precompute_ref_logps(dataset, name, batch_size)
        finally:
            self.accelerator.all_ranks_are_main = False
