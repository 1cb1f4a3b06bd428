"""A parallelized model as the trainers expect to call it: with a whole batch, and with results in the batch's shape."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.modeling_outputs import CausalLMOutput
from transformers.utils.generic import ModelOutput
from typing_extensions import override

from longshard.dtensor import UserError
from longshard.train import ParallelOutput, Teacher, parallel_state, shard_batch, unshard
from longshard.train.internal import IGNORED_LABEL, STATISTICS, MicroBatch, router_loss_weight

from .padding import unmask_last_label


@dataclass
class TokenOutput(ModelOutput):
    """The fields that TRL reads from its fused head. All but the losses are `[rows, columns - 1, ...]`."""

    loss: Tensor | None = None
    log_probs: Tensor | None = None
    label_mask: Tensor | None = None
    entropy: Tensor | None = None
    mean_logits: Tensor | None = None
    log_sum_sq_probs: Tensor | None = None
    is_top1: Tensor | None = None
    aux_loss: Tensor | None = None
    score_log_probs: Tensor | None = None
    divergence: Tensor | None = None

    @property
    def logits(self) -> NoReturn:
        """Raises `UserError`, which says how to get the logits."""
        raise UserError(
            "A call with labels does not hold the logits. Compute your loss from `log_probs`, which is "
            "[rows, columns - 1], or call model(**inputs, output_logits=True) and give each rank all of them."
        )

    @override
    def __getitem__(self, key: Any) -> Any:
        return self.logits if key == "logits" else super().__getitem__(key)  # type: ignore[no-untyped-call]

    @override
    def get(self, key: Any, default: Any = None) -> Any:
        return self.logits if key == "logits" else super().get(key, default)  # type: ignore[no-untyped-call]


class OwnLoss(NamedTuple):
    """A loss that the trainers do not know, for one call. It is a mean over the tokens of all data ranks."""

    name: str
    weight: float
    mean: Tensor
    tokens: int


class BatchModel(nn.Module):
    """Wraps a parallelized model, as DDP wraps a plain one. Attributes that it lacks are the model's.

    Args:
        module: The parallelized model.

    Attributes:
        bf16: Whether the trainer asks for bf16. A model that would compute in fp32 then runs under autocast.
        always_logits: Whether a call with labels returns the logits too, as `compute_metrics` needs.
        own_losses: The indexer's and the prediction layer's, of the calls so far. The trainer takes them out.
        counts_all_labels: Whether `num_items_in_batch` counts the labels of all data ranks, whose losses then add up.
    """

    module: PreTrainedModel

    def __init__(self, module: PreTrainedModel) -> None:
        super().__init__()
        self.module = module
        self.bf16 = self.always_logits = self.counts_all_labels = False
        self.own_losses: list[OwnLoss] = []

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(super().__getattr__("module"), name)

    @property
    def autocast_dtype(self) -> torch.dtype | None:
        """The dtype that the trainer wants the model to compute in, if it would not do so by itself."""
        return torch.bfloat16 if self.bf16 and parallel_state(self.module).compute_dtype == torch.float32 else None

    def precision(self) -> AbstractContextManager[object]:
        """Return the context in which the model computes as the trainer wants it to."""
        dtype = self.autocast_dtype
        return torch.autocast(parallel_state(self.module).mesh.device_type, dtype) if dtype else nullcontext()

    # Not `forward`, which TRL replaces on a reference model.
    def __call__(
        self,
        input_ids: Tensor | None = None,
        *,
        fused_lm_head: bool = False,
        num_items_in_batch: Tensor | int | None = None,
        output_logits: bool = False,
        output_router_logits: bool | None = None,
        temperature: float | Tensor = 1.0,
        teacher: Callable[[MicroBatch], Teacher] | None = None,
        **batch: Any,
    ) -> TokenOutput | CausalLMOutput:
        """Shard a batch, run the model, and gather its per-token results. Every rank makes the call.

        Args:
            input_ids: `[rows, columns]`, the same on all ranks of a CP group.
            fused_lm_head: TRL's switch for the statistics of the logits, in place of the logits.
            num_items_in_batch: What the summed cross-entropy is divided by. The default is this batch's labels.
            output_logits: Whether to return the logits although there are labels.
            output_router_logits: Whether to compute the routers' loss. The default is the model's own setting.
            temperature: What the logits are divided by: a number, or `[rows, columns]`.
            teacher: Runs a teacher on the sharded batch. The output then has the `divergence` from it.
            **batch: The batch's other keys, as for `shard_batch`.

        Returns:
            The loss of this CP group's batch, with the logits or with the per-token results.
        """
        state = parallel_state(self.module)
        batch = {name: value for name, value in batch.items() if name not in ("use_cache", "return_dict")}
        batch |= {"input_ids": input_ids, "temperature": temperature if isinstance(temperature, Tensor) else None}
        micro = shard_batch(unmask_last_label(batch), state.mesh)
        if state.prediction_loss_weight and torch.is_grad_enabled() and "labels" not in micro:
            raise UserError(
                "The prediction layer trains only in a call with labels, which label_smoothing_factor and "
                "compute_loss_func take out. Leave those out, or load the model without prediction_loss_weight."
            )
        with_logits = "labels" not in micro or output_logits or (self.always_logits and not fused_lm_head)
        taught = teacher(micro) if teacher else None
        with self.precision():
            out: ParallelOutput = self.module(
                **{"temperature": temperature, **micro},
                teacher=taught,
                output_entropy=fused_lm_head and "labels" in micro,
                output_logits=with_logits,
                output_statistics=fused_lm_head,
                output_router_logits=output_router_logits,
            )
        tokens = micro["shard"].totals.tokens
        if state.stage.trains_indexers and out.indexer_loss is not None:
            self.own_losses.append(OwnLoss("indexer_loss", state.indexer_loss_weight, out.indexer_loss, tokens))
        if out.prediction_loss is not None:
            self.own_losses.append(
                OwnLoss("prediction_loss", state.prediction_loss_weight, out.prediction_loss, tokens)
            )

        results = _per_token_results(out, micro) if "labels" in micro else {}
        if results:
            labels = results["label_mask"].sum() if num_items_in_batch is None else num_items_in_batch
            results["loss"] = -results["log_probs"].sum() / torch.as_tensor(labels).clamp_min(1)
        if out.aux_loss is not None:
            # Every data rank has the whole loss, but only its own tokens' gradient. The trainer averages over them.
            data_ranks, constant = state.mesh.size() // state.mesh["cp"].size(), out.aux_loss.detach()
            results["aux_loss"] = constant + (out.aux_loss - constant) * data_ranks
            if "loss" in results:
                weight = router_loss_weight(self.module, state, output_router_logits) or 0.0
                shares = data_ranks if self.counts_all_labels and num_items_in_batch is not None else 1
                results["loss"] = results["loss"] + weight / shares * results["aux_loss"]
        if out.logits is not None:
            logits = unshard(out.logits.to(torch.promote_types(out.logits.dtype, torch.float32)), micro)
            output = CausalLMOutput(loss=results.get("loss"), logits=logits)
            vars(output).update(results)  # not as keys, all of which a trainer takes for predictions
            return output
        return TokenOutput(**results)


def _per_token_results(out: ParallelOutput, micro: MicroBatch) -> dict[str, Tensor]:
    """Gather the per-token fields. The last column predicts nothing, and TRL leaves it out."""
    # Each of these is gathered by itself, so that backward skips those that the loss does not use.
    apart = {
        name: unshard(out[name], micro)[:, :-1] for name in ("entropy", "score_log_probs", "divergence") if name in out
    }
    own = {name: out[name] for name in ("log_probs", *STATISTICS) if name in out and name not in apart}
    own["label_mask"] = micro["labels"] != IGNORED_LABEL
    dtype = torch.promote_types(own["log_probs"].dtype, torch.float32)
    gathered = unshard(torch.stack([tensor.to(dtype) for tensor in own.values()], -1), micro)[:, :-1]
    results = {name: column.detach() for name, column in zip(own, gathered.unbind(-1), strict=True)}
    switches = {name: results[name].bool() for name in ("label_mask", "is_top1") if name in results}
    return results | switches | apart | {"log_probs": gathered[..., 0]}
