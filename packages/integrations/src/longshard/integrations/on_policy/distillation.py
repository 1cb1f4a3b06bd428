"""`DistillationTrainer`, whose teachers are sharded as its student is."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import trl
from torch import Tensor, nn
from transformers import PreTrainedModel
from typing_extensions import override

from longshard.dtensor import UserError
from longshard.models import read_config, spec_of
from longshard.models.internal import find_snapshot
from longshard.train import load_pretrained, parallel_state
from longshard.train.internal import IGNORED_LABEL

from ..mixin import ParallelTrainerMixin
from ..reference_model import ReferenceModel
from ..settings import checked_companion, checked_model, refuse
from .mixin import OnPolicyMixin
from .whole_copy import as_batch

if TYPE_CHECKING:
    from peft import LoraConfig


class DistillationTrainer(OnPolicyMixin, trl.DistillationTrainer):  # type: ignore[misc]
    """`trl.DistillationTrainer` for a parallelized model. `ParallelTrainerMixin` says what differs.

    The student answers as in `GRPOTrainer`. No rank holds the student's or the teacher's logits.

    Args:
        model: The student: what `load_pretrained` or `parallelize` returned.
        teacher_model: Another parallelized model on the same mesh, which attends as its own stage says. Or the name of
            a model to load so, which attends sparsely if it has indexers. Or, as in TRL, a dict of several of those.
        args: A `trl.DistillationConfig`. Its batch sizes count the rows of a CP group.
        *more: TRL's further arguments.
        peft_config: As for `SFTTrainer`.
        replay: As for `GRPOTrainer`. It applies to the student.
        **kwargs: TRL's further keyword arguments.

    Raises:
        UserError: If a model is not parallelized, a setting cannot work with it, or generation would attend otherwise
            than training.
    """

    _compared_parents = ParallelTrainerMixin._compared_parents | {"trl.trainer.distillation_trainer"}

    def __init__(
        self,
        model: nn.Module,
        teacher_model: nn.Module | str | Mapping[str, nn.Module | str] | None = None,
        args: trl.DistillationConfig | None = None,
        *more: Any,
        peft_config: "LoraConfig | None" = None,
        replay: bool = True,
        **kwargs: Any,
    ) -> None:
        if teacher_model is None or args is None:
            raise UserError("DistillationTrainer needs a teacher_model, and args whose use_cpu agrees with the mesh.")
        if parallel_state(checked_model(model)).router_loss_weight:
            refuse("router_loss_weight in DistillationTrainer", "TRL's loss has no such term. Use RoutingBiasCallback.")
        teachers = _wrapped(teacher_model, checked_model(model))
        super().__init__(model, teachers, args, *more, peft_config=peft_config, replay=replay, **kwargs)
        self._forward_redirection = _call_directly

    @override
    def _companion(self, policy: PreTrainedModel, name: str, **options: Any) -> nn.Module:
        if unknown := options.keys() - {"dtype", "revision", "device_map", "trust_remote_code"}:
            refuse(f"The teacher's option {min(unknown)}", "Load the teacher with load_pretrained, and pass that.")
        state, revision = parallel_state(policy), options.get("revision")
        config = read_config(find_snapshot(name, revision) or name)
        sizes = spec_of(config).sizes(config)
        teacher = load_pretrained(
            name,
            state.mesh,
            revision=revision,
            dtype=options["dtype"] if isinstance(options.get("dtype"), torch.dtype) else state.compute_dtype,
            trainable=False,
            stage="frozen" if sizes.topk else "base",
            offload_policy=state.offload_policy,
            ep=state.ep if sizes.experts and not sizes.experts % state.ep else 1,
        )
        return ReferenceModel(teacher)

    @override
    def _compute_loss(self, unwrapped_student: nn.Module, inputs: dict[str, Any], num_items_in_batch: Any) -> Any:
        """Return the loss, the sums of the entropy and of the tokens, and each teacher's divergence and tokens."""
        ids, mask = (torch.cat([inputs[f"prompt_{part}"], inputs[f"completion_{part}"]], 1) for part in ("ids", "mask"))
        learns = inputs["completion_mask"] * inputs.get("tool_mask", 1)
        labels = ids.masked_fill(nn.functional.pad(learns, (ids.shape[1] - learns.shape[1], 0)) == 0, IGNORED_LABEL)
        batch: dict[str, Any] = {"input_ids": ids, "images": inputs.get("images"), **as_batch(self._records, ids, mask)}
        sums: list[Tensor] = []
        # Every rank takes part in each teacher's pass, also without a row for it.
        for key, teacher in self.teacher_models.items():
            is_taught = mask.new_tensor([each == key for each in inputs.get("teacher_id", [None] * len(ids))])[:, None]
            out: Any = self._batch_model(
                **batch,
                labels=labels.masked_fill(is_taught == 0, IGNORED_LABEL),
                attention_mask=mask * is_taught,
                fused_lm_head=True,
                temperature=self.temperature,
                teacher=partial(teacher.teach, beta=self.beta),
            )
            sums.append(torch.stack([out.divergence.sum(), out.label_mask.sum(), out.entropy.detach().sum()]))
        divergences, tokens, entropies = torch.stack(sums, 1)
        loss = divergences.sum() / (learns.sum().clamp_min(1) if num_items_in_batch is None else num_items_in_batch)
        return loss, entropies.sum().detach(), learns.sum(), torch.stack([divergences, tokens]).detach()


def _wrapped(teacher: Any, student: PreTrainedModel) -> object:
    """Wrap the teachers that are loaded already, and leave the names of the others to TRL."""
    if isinstance(teacher, Mapping):
        return {key: _wrapped(each, student) for key, each in teacher.items()}
    if isinstance(teacher, str | Path):
        return str(teacher)
    return ReferenceModel(checked_companion(teacher, "teacher_model", student))


def _call_directly(_wrapper: nn.Module, _model: nn.Module, method: Callable[..., Any], *args: Any) -> Any:
    """Take the place of TRL's detour through a wrapper's `forward`, which only DDP and its FSDP need."""
    return method(*args)
