"""The `forward` of a parallelized model: transformers' decoder on this rank's tokens, and losses over all ranks."""

import math
from dataclasses import dataclass
from functools import partial
from numbers import Real
from typing import cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from transformers import PreTrainedConfig
from transformers.utils.generic import ModelOutput

from longshard.dtensor import UserError
from longshard.kernels import fast_cpu_products
from longshard.models.internal import check_length, check_loss_function
from longshard.moe import LoadCounter

from ..batches.documents import IGNORED_LABEL
from ..batches.sharding import BatchShard
from ..layers.attention_kinds import Attention
from ..layers.forward import LayerForward
from ..layers.forward_pass import ForwardPass, SelectionCallback, SelectionObserver
from ..modules.logit_statistics import STATISTICS
from ..state import ParallelState, parallel_state
from .foreign_trainers import TRAINERS
from .units import optimizer_has_masters

_ARGUMENTS = (
    *("input_ids", "position_ids", "shard", "labels"),
    *("output_logits", "output_statistics", "temperature", "attention", "observer", "on_selection", "return_dict"),
)


@dataclass
class ParallelOutput(ModelOutput):
    """What a parallelized model returns. `n` is the number of this rank's tokens.

    The losses have the same value on every rank. Those of a micro-batch are its share of the step's losses.
    The last four fields need labels and `output_statistics=True`. They have no gradient, and are 0 without a label.

    Attributes:
        loss: `lm_loss + indexer_loss_weight * indexer_loss`.
        logits: `[1, n, vocabulary]`, if the batch has no labels or with `output_logits=True`.
        lm_loss: The cross-entropy, averaged over the step's labelled tokens.
        indexer_loss: The indexers' losses, summed over the layers and averaged over the step's tokens. It is 0 in a
            stage that does not train the indexers.
        log_probs: `[1, n]`, if the batch has labels: the log-probability of the label that each token predicts, and 0
            where there is none.
        expert_load: int64 `[MoE layers, experts]`: how many of this micro-batch's tokens chose each expert, on all
            ranks together.
        entropy: `[1, n]`: the entropy of each token's predicted distribution.
        mean_logits: `[1, n]`: the mean of each token's logits.
        log_sum_sq_probs: `[1, n]`: the logarithm of the sum of each token's squared probabilities.
        is_top1: `[1, n]`: 1 where the label is the most likely token, and otherwise 0.
    """

    loss: Tensor | None = None
    logits: Tensor | None = None
    lm_loss: Tensor | None = None
    indexer_loss: Tensor | None = None
    log_probs: Tensor | None = None
    expert_load: Tensor | None = None
    entropy: Tensor | None = None
    mean_logits: Tensor | None = None
    log_sum_sq_probs: Tensor | None = None
    is_top1: Tensor | None = None


class ParallelForward:
    """The model's `forward`, and the hooks that go with it."""

    def __init__(self, model: nn.Module, state: ParallelState) -> None:
        self._model = model
        self._state = state
        self._load = LoadCounter(state.spec.moes(model), state.sizes.experts)
        self._layers = [LayerForward(*each, state.spec) for each in enumerate(state.spec.layers(model))]

    def detach_embedding(self, _module: nn.Module, _args: object, output: Tensor) -> Tensor:
        """Detach a frozen embedding's output. Checkpointing makes it require a gradient, so FSDP would gather it."""
        return output if self._state.stage.trains_model else output.detach().requires_grad_(output.requires_grad)

    def check_call(self, _module: nn.Module, _args: object, kwargs: dict[str, object]) -> None:
        """Check a call's arguments. This runs before FSDP's pre-hook, or an error would leave the weights gathered."""
        parallel_state(self._model)  # raises if a trainer has replaced this model
        shard = kwargs.get("shard")
        if not isinstance(shard, BatchShard):
            raise UserError(
                "A parallelized model takes model(**shard_batch(batch, mesh)). "
                f"To train it with a trainer, use {TRAINERS}. "
                "To generate text, load the exported model with longshard.models.from_pretrained."
            )
        if shard.mesh != self._state.mesh:
            raise UserError("The batch was sharded for another mesh than the model. Give both the same one.")
        if shard.totals.largest_id >= (vocabulary := self._state.sizes.vocabulary):
            raise UserError(
                f"The batch holds token id {shard.totals.largest_id}, but the model has only {vocabulary}. "
                "Use the model's own tokenizer."
            )
        if shard.totals.has_gaps and any(each.layer.pattern or each.layer.is_linear for each in self._layers):
            raise UserError(
                "attention_mask hides a token in the middle of a document. transformers counts it in this model's "
                "windows or states, and longshard drops it. Take it out of the batch, and pad only around documents."
            )
        config = cast(PreTrainedConfig, self._model.config)
        check_length(config, shard.totals.largest_position + 1)
        self._state.sizes = self._state.sizes.with_indexers(config)  # the user may have changed top-k
        given = [name for name, value in kwargs.items() if value is not None and value is not False]
        if refused := [name for name in given if name not in _ARGUMENTS]:
            raise UserError(f"A parallelized model does not take {', '.join(refused)}.")
        if kwargs.get("return_dict") is False:
            raise UserError("A parallelized model returns named fields, not a tuple. Leave out return_dict=False.")
        check_loss_function(self._model)
        if not (isinstance(temperature := kwargs.get("temperature", 1), Real) and 0 < float(temperature) < math.inf):
            raise UserError(f"temperature must be a positive number, not {temperature!r}.")
        if (attention := kwargs.get("attention")) is not None:
            _check_attention(attention, self._state)
        if torch.is_grad_enabled():
            if self._state.mesh.size() > 1 and (added := self._state.freezer.unsharded_parameters(self._model)):
                raise UserError(
                    f"{added[0]} was added after parallelize, so each rank would train it on its own tokens alone. "
                    "Add it before. For an adapter, pass `lora` to parallelize or load_pretrained."
                )
            # peft's `disable_adapter` unfreezes parameters. Those outside the stage would then get zeros, and decay.
            self._state.freezer.hold(self._state.stage)
            rounded = self._state.freezer.trained_in_half_precision()
            if rounded and not optimizer_has_masters(self._state.mp_policy):
                raise UserError(
                    f"{rounded[0]} was frozen before parallelize, so it is held in half precision, where most updates "
                    "would be rounded away. To unfreeze it later, freeze it after parallelize, or load in fp32."
                )

    def __call__(
        self,
        input_ids: Tensor,
        *,
        position_ids: Tensor,
        shard: BatchShard,
        labels: Tensor | None = None,
        output_logits: bool = False,
        output_statistics: bool = False,
        temperature: float = 1.0,
        attention: Attention | str | None = None,
        observer: SelectionObserver | None = None,
        on_selection: SelectionCallback | None = None,
        **_turned_off: object,
    ) -> ParallelOutput:
        """Run the model on this rank's tokens. `check_call` has already checked the arguments."""
        state, spec = self._state, self._state.spec
        attention = Attention(attention) if attention else None
        layers = [(each.layer, each.parts is not None) for each in self._layers]
        forward_pass = ForwardPass(shard, state, layers, attention, observer, on_selection)
        decoder, head = spec.decoder(self._model), spec.head(self._model)
        with self._load.counting(shard.real) as counts, fast_cpu_products(self._state.mesh.device_type):
            decoded = decoder(
                input_ids,
                attention_mask=spec.unused_mask(),
                position_ids=position_ids,
                use_cache=False,
                return_dict=True,
                forward_pass=forward_pass,
            )
            hidden, indexer_sum = forward_pass.collect_losses(decoded.last_hidden_state)
            hidden = hidden if self._state.stage.trains_model else hidden.detach()
            hidden = hidden if temperature == 1 else hidden / temperature
            logits = head(hidden) if output_logits or labels is None else None
            score = partial(_score_labelled, head) if attention else head
            per_token = None if labels is None else score(hidden, labels, output_statistics)

        log_probs = None if per_token is None else per_token[..., 0].clone()  # FSDP2 needs outputs that are no views
        statistics = () if per_token is None else per_token.detach().unbind(-1)[1:]
        lm_sum = torch.zeros_like(indexer_sum) if log_probs is None else -log_probs.sum()
        lm_sum, indexer_sum = self._sum_over_ranks(torch.stack([lm_sum, indexer_sum]))
        lm_loss, indexer_loss = lm_sum / max(1, shard.totals.labels), indexer_sum / max(1, shard.totals.tokens)
        load = torch.stack(counts) if counts else shard.real.new_zeros(0, self._state.sizes.experts)
        if counts:
            dist.all_reduce(load, group=self._state.group)
        loss = lm_loss + self._state.indexer_loss_weight * indexer_loss
        return ParallelOutput(
            loss, logits, lm_loss, indexer_loss, log_probs, load, **dict(zip(STATISTICS, statistics, strict=False))
        )

    def _sum_over_ranks(self, local: Tensor) -> Tensor:
        """Return the sum over all ranks, with only this rank's gradient, because FSDP adds up the ranks' gradients."""
        total = local.detach().clone()
        dist.all_reduce(total, group=self._state.group)
        return total + (local - local.detach())


def _check_attention(attention: object, state: ParallelState) -> None:
    if attention not in list(Attention):
        raise UserError(f"attention must be one of {', '.join(Attention)}, not {attention!r}.")
    if torch.is_grad_enabled():
        raise UserError("attention is for evaluation, under torch.no_grad(). To train with another, call set_stage.")
    if attention != Attention.DENSE and not state.sizes.topk:
        raise UserError(f"This model has no indexers, and so no top-k for attention={str(attention)!r}.")


def _score_labelled(head: nn.Module, hidden: Tensor, labels: Tensor, statistics: bool) -> Tensor:
    """Run the head on the labelled tokens alone. Finding them makes the host wait, which training must not."""
    rows = (labels[0] != IGNORED_LABEL).nonzero()[:, 0]
    found: Tensor = head(hidden[:, rows], labels[:, rows], statistics)
    return found.new_zeros(*labels.shape, found.shape[2]).index_copy_(1, rows, found)
