"""What the trainers that generate have in common: who makes the rollouts, from which weights, and how they resume."""

from collections.abc import Callable
from contextlib import closing, nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from transformers import PreTrainedModel
from typing_extensions import override

from longshard.dtensor import UserError, join_dims
from longshard.models.serving import check_servable
from longshard.train import gather_model, parallel_state
from longshard.train.internal import adapter_of, check_generation_attends_alike
from longshard.train.stages import Stage

from ..late_lora import prepared
from ..mixin import ParallelTrainerMixin
from ..settings import check_for_comparing, checked_model, refuse
from ..stage_callback import planned_stages
from .leader import Leader
from .server import SEND_WEIGHTS, ServerGeneration
from .trl_private import joined_lists, replaced_in_trainers
from .whole_copy import Record, WholeCopy

if TYPE_CHECKING:
    from peft import LoraConfig

_GATHER, _RECORDS = "gather the model", "longshard_records"
_SUBFOLDER = "longshard-rollouts"
_BATCH_SETTINGS = (
    "per_device_train_batch_size",
    "gradient_accumulation_steps",
    "steps_per_generation",
    "num_iterations",
    "num_generations",
)
_REFUSED = {
    "use_transformers_continuous_batching": "It would generate without the indexers. Leave it out, or use a server.",
    "cast_lm_head_to_fp32": "The head is sharded, and computes as the model does.",
}


class OnPolicyMixin(ParallelTrainerMixin):
    """Runs TRL's rollouts on the first rank of each CP group, which hands each micro-batch to the others.

    Args:
        model: What `load_pretrained` or `parallelize` returned.
        judges: TRL's second argument: the reward functions, or the teachers.
        args: The training arguments.
        *more: TRL's further arguments.
        peft_config: As for `SFTTrainer`.
        replay: Whether training makes the choices of keys and experts that a whole copy has made in generation.
        **kwargs: TRL's further keyword arguments.
    """

    _metrics: Any
    _step: int
    _buffered_inputs: list[dict[str, Any]] | None
    vllm_generation: ServerGeneration

    def __init__(
        self,
        model: nn.Module,
        judges: Any,
        args: Any,
        *more: Any,
        peft_config: "LoraConfig | None",
        replay: bool,
        **kwargs: Any,
    ) -> None:
        checked = checked_model(model)
        state = parallel_state(checked)
        self._replays, self._generates = replay, bool(args.use_vllm or kwargs.get("rollout_func") is None)
        check_for_comparing(type(self).__name__, checked, args, bool(peft_config or adapter_of(checked)))
        _check_generation(checked, args)
        if replay and self._generates and not args.use_vllm and "static" in (args.cache_implementation or ""):
            refuse(
                "A static cache_implementation", "Its choices cannot be recorded. Leave it out, or pass replay=False."
            )
        self._data_group = join_dims(state.mesh, "dp_replicate", "dp_shard").get_group()
        self._leader = Leader(state.mesh["cp"].get_group(), self._collective_steps())
        self._records: list[Record] = []
        """Those of the rows that the trainer works on now."""
        policy = prepared(checked, args, peft_config)
        with replaced_in_trainers(
            VLLMGeneration=partial(ServerGeneration, self._leader, self._data_group),
            create_model_from_path=partial(self._companion, policy),
        ):
            super().__init__(policy, judges, args, *more, **kwargs)
        for stage in planned_stages(self.callback_handler.callbacks) or [state.stage]:
            self._check_stage(stage)

    def _companion(self, policy: PreTrainedModel, name: str, **options: Any) -> nn.Module:
        """Return the reference or the teacher that TRL would load under this name."""
        raise NotImplementedError

    def _collective_steps(self) -> dict[str, Callable[..., Any]]:
        """Return the steps of a rollout for which the leader needs the other ranks."""
        return {
            _GATHER: lambda: gather_model(self.model, dtype=self._batch_model.autocast_dtype, keep=self._leader.leads),
            SEND_WEIGHTS: lambda: self.vllm_generation.send_weights(),
        }

    def _check_stage(self, stage: Stage) -> None:
        if stage is Stage.DENSE:
            raise UserError(
                f"{type(self).__name__} cannot run in stage dense, where its loss would train nothing. Warm the "
                "indexers up first, with SFTTrainer or `longshard train`, and load the result."
            )
        if self._generates:
            check_generation_attends_alike(self._parallel, stage)

    @override
    def _prepare_inputs(self, inputs: Any) -> dict[str, Any]:
        self._check_stage(self._parallel.stage)
        prepare = super()._prepare_inputs

        def lead() -> tuple[dict[str, Any], Any, int]:
            with replaced_in_trainers(
                gather=self.accelerator.gather,
                gather_object=partial(joined_lists, self._data_group),
                # It saves nothing without gradients, and would reset the settings on this rank alone.
                disable_gradient_checkpointing=lambda *_: nullcontext(),
            ):
                return dict(prepare(inputs)), self._metrics, self.state.num_input_tokens_seen

        batch, self._metrics, self.state.num_input_tokens_seen = self._leader.run(lead)
        self._records = batch.pop(_RECORDS, [])
        return dict(self._prepare_input(batch))

    def _generate(self, prompts: list[Any]) -> Any:
        copy = WholeCopy(partial(self._leader.together, _GATHER), self._replays)
        with closing(copy), replaced_in_trainers(unwrap_model_for_generation=lambda *_, **__: nullcontext(copy)):
            results = super()._generate(prompts)  # type: ignore[misc]
        self._records = copy.records_of([[*prompt, *answer] for prompt, answer in zip(*results[:2], strict=True)])
        return results

    def _generate_and_score_completions(self, inputs: list[Any]) -> dict[str, Any]:
        batch: dict[str, Any] = super()._generate_and_score_completions(inputs)  # type: ignore[misc]
        return batch | ({_RECORDS: self._records} if self._records else {})  # TRL shuffles them with the rows

    @property
    def _steps_per_rollout(self) -> int:
        """How many micro-batches train on one batch of answers."""
        return int(self.args.gradient_accumulation_steps)

    @override
    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        """Save the answers that later steps will train on. TRL would generate others when it resumes."""
        super()._save_optimizer_and_scheduler(output_dir)
        with self._together():
            if self._leader.leads:
                batches = self._buffered_inputs if self._step % self._steps_per_rollout else []
                (file := self._rollouts_in(output_dir)).parent.mkdir(exist_ok=True)
                torch.save({"step": self._step, "batches": batches}, file)

    @override
    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        super()._load_optimizer_and_scheduler(checkpoint)
        if checkpoint is None or self.args.ignore_data_skip:
            return
        # With other batches, there is no such file, and TRL generates anew.
        self._buffered_inputs = None
        if self._leader.leads and (file := self._rollouts_in(checkpoint)).exists():
            saved = torch.load(file, "cpu", weights_only=True)
            self._step, self._buffered_inputs = saved["step"], saved["batches"]

    def _rollouts_in(self, checkpoint: str) -> Path:
        group, args = self._data_group, self.args
        sizes = [getattr(args, name, 1) for name in _BATCH_SETTINGS]
        return Path(checkpoint, _SUBFOLDER, f"{group.rank()}-of-{group.size()}-{'x'.join(map(str, sizes))}.pt")


def _check_generation(model: PreTrainedModel, args: Any) -> None:
    for setting, reason in _REFUSED.items():
        if getattr(args, setting, False):
            refuse(setting, reason)
    if args.use_vllm and args.vllm_mode != "server":
        refuse(f"vllm_mode={args.vllm_mode!r}", 'It would run a converted model dense. Set vllm_mode="server".')
    if args.use_vllm and parallel_state(model).sizes.topk:
        check_servable(model.config, "vllm")
