"""`GRPOTrainer` and `RLOOTrainer`. Their losses and metrics are TRL's own code."""

import json
from collections.abc import Callable
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import trl
from torch import Tensor, nn
from transformers import PreTrainedModel
from typing_extensions import override

from longshard.dtensor import UserError
from longshard.train import parallel_state
from longshard.train.internal import ATTRIBUTE

from ..generation_batch import count_cp_groups
from ..mixin import ParallelTrainerMixin
from ..reference_model import ReferenceModel
from ..settings import checked_model
from .mixin import OnPolicyMixin
from .whole_copy import as_batch

if TYPE_CHECKING:
    from peft import LoraConfig

_SCORE = "score"


class _Reinforcing(OnPolicyMixin):
    """What GRPO and RLOO share: rewards for groups of answers, and log-probabilities beside a reference's."""

    ref_model: ReferenceModel | None
    temperature: float

    def __init__(
        self,
        model: nn.Module,
        reward_funcs: Any = None,
        args: Any = None,
        *more: Any,
        peft_config: "LoraConfig | None" = None,
        replay: bool = True,
        **kwargs: Any,
    ) -> None:
        if args is None:
            raise UserError(f"{type(self).__name__} needs args, whose use_cpu agrees with the mesh.")
        if any(
            hasattr(each, ATTRIBUTE) for each in (reward_funcs if isinstance(reward_funcs, list) else [reward_funcs])
        ):
            raise UserError("Only one rank of a CP group computes rewards, so a reward model must not be parallelized.")
        count_cp_groups(args, parallel_state(checked_model(model)))
        super().__init__(model, reward_funcs, args, *more, peft_config=peft_config, replay=replay, **kwargs)
        if not self._leader.leads:
            self.reward_funcs: list[Any] = []  # to free any reward models
        self._old_policy = self.accelerator.prepare_model(ReferenceModel(self.model))

    @override
    def _companion(self, policy: PreTrainedModel, name: str, **options: Any) -> nn.Module:
        return ReferenceModel(policy, keeps_weights=True)

    @override
    def _collective_steps(self) -> dict[str, Callable[..., Any]]:
        def score(is_reference: bool, **batch: Any) -> Any:
            return (self.ref_model if is_reference and self.ref_model else self._old_policy)(**batch)

        return super()._collective_steps() | {_SCORE: score}

    def _get_per_token_logps_and_entropies(self, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        # The reference is a fixed distribution, so it makes its own choices.
        records = iter(() if model is self.ref_model else self._records)

        def run(input_ids: Tensor, attention_mask: Tensor, **batch: Any) -> Any:
            """Take the model's place. TRL calls it on a few rows at a time, in their order."""
            batch |= as_batch(list(islice(records, len(input_ids))), input_ids, attention_mask)
            batch |= {"input_ids": input_ids, "attention_mask": attention_mask, "temperature": self.temperature}
            if model is self._batch_model or (model is self.model and torch.is_grad_enabled()):
                return self._batch_model(**batch)
            return self._leader.together(_SCORE, is_reference=model is self.ref_model, **batch)

        return super()._get_per_token_logps_and_entropies(run, *args, **kwargs)  # type: ignore[misc]

    @property
    @override
    def _steps_per_rollout(self) -> int:
        return int(self.args.steps_per_generation * self.args.num_iterations)


class GRPOTrainer(_Reinforcing, trl.GRPOTrainer):  # type: ignore[misc]
    """`trl.GRPOTrainer` for a parallelized model. `ParallelTrainerMixin` says what differs.

    The answers come from `rollout_func`, from TRL's vLLM server, or else from a whole copy of the model. Only the first
    rank of each CP group generates, and calls the tools, the environments and the reward functions. The reference is
    the model with the weights that it has now.

    Args:
        model: What `load_pretrained` or `parallelize` returned.
        reward_funcs: As in TRL.
        args: A `trl.GRPOConfig`. Its batch sizes count the rows of a CP group.
        *more: TRL's further arguments.
        peft_config: As for `SFTTrainer`.
        replay: Whether training makes the choices of keys and experts that the whole copy has made in generation.
        **kwargs: TRL's further keyword arguments.

    Raises:
        UserError: If the model is not parallelized, a setting cannot work with it, or generation would attend otherwise
            than training.
    """

    _compared_parents = ParallelTrainerMixin._compared_parents | {"trl.trainer.grpo_trainer"}

    @override
    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        super()._load_optimizer_and_scheduler(checkpoint)
        # TRL reads this in its own method, which would also read an optimizer that is not there.
        if checkpoint is not None and (file := Path(checkpoint, "entropy_ctrl_state.json")).exists():
            saved = json.loads(file.read_bytes())
            self.entropy_coef, self._last_world_entropy = saved["entropy_coef"], saved["last_world_entropy"]


class RLOOTrainer(_Reinforcing, trl.RLOOTrainer):  # type: ignore[misc]
    """`trl.RLOOTrainer` for a parallelized model. It differs from TRL's as `GRPOTrainer` does.

    Args:
        model: What `load_pretrained` or `parallelize` returned.
        reward_funcs: As in TRL.
        args: A `trl.RLOOConfig`. Its batch sizes count the rows of a CP group.
        *more: TRL's further arguments.
        peft_config: As for `SFTTrainer`.
        replay: As for `GRPOTrainer`.
        **kwargs: TRL's further keyword arguments.

    Raises:
        UserError: As `GRPOTrainer` does.
    """

    _compared_parents = ParallelTrainerMixin._compared_parents | {"trl.trainer.rloo_trainer"}
