"""The `forward` of a parallelized model: transformers' decoder on this rank's tokens, and losses over all ranks."""

import math
from contextlib import nullcontext
from functools import partial
from numbers import Real
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from transformers import PreTrainedConfig

from longshard.dtensor import UserError
from longshard.kernels import fast_cpu_products
from longshard.models.internal import check_length, check_loss_function, prediction_layer_of
from longshard.moe import LoadCounter

from ..batches.agreement import StepTotals
from ..batches.documents import IGNORED_LABEL
from ..batches.sharding import BatchShard
from ..layers.attention_kinds import Attention
from ..layers.forward import LayerForward
from ..layers.forward_pass import ForwardPass, SelectionCallback, SelectionObserver
from ..modules.logit_statistics import STATISTICS
from ..state import ParallelState, parallel_state
from .foreign_trainers import TRAINERS
from .output import ParallelOutput
from .routing import router_loss_of, router_loss_weight
from .units import optimizer_has_masters

_ARGUMENTS = (
    *("input_ids", "position_ids", "shard", "labels", "output_router_logits"),
    *("output_logits", "output_statistics", "temperature", "attention", "observer", "on_selection", "return_dict"),
)


class ParallelForward:
    """The model's `forward`, and the hooks that go with it."""

    def __init__(self, model: nn.Module, state: ParallelState) -> None:
        self._model = model
        self._state = state
        self._load = LoadCounter(state.spec.moes(model), state.sizes.experts)
        is_on = router_loss_weight(model, state, None) is not None
        self._router_loss = router_loss_of(model, state) if is_on else None
        """It is made when a call first needs it, since its hooks cost a little."""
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
        output_router_logits: bool | None = None,
        temperature: float = 1.0,
        attention: Attention | str | None = None,
        observer: SelectionObserver | None = None,
        on_selection: SelectionCallback | None = None,
        **_turned_off: object,
    ) -> ParallelOutput:
        """Run the model on this rank's tokens. `check_call` has already checked the arguments."""
        state, head = self._state, self._state.spec.head(self._model)
        attention = Attention(attention) if attention else None
        layers = [(each.layer, each.parts is not None) for each in self._layers]
        forward_pass = ForwardPass(shard, state, layers, attention, observer, on_selection)
        targets, next_ids = labels, None
        if state.prediction_loss_weight and labels is not None and attention is None and observer is None:
            next_ids, second_targets = shard.lookahead()
            targets = torch.cat([labels, second_targets])
        router_weight = router_loss_weight(self._model, state, output_router_logits)
        if router_weight is not None and self._router_loss is None:
            self._router_loss = router_loss_of(self._model, state)
        with self._load.counting(shard.real) as counts, fast_cpu_products(state.mesh.device_type):
            # A rank that has a filler has no other token.
            with self._router_loss.measuring(shard.real.min()) if self._router_loss else nullcontext():
                hidden = self._hidden_states(input_ids, next_ids, position_ids, forward_pass)
            hidden, indexer_sum = forward_pass.collect_losses(hidden)
            if self._router_loss:
                hidden, router_loss = self._router_loss.attach(hidden)
            hidden = hidden if state.stage.trains_model else hidden.detach()
            hidden = hidden if temperature == 1 else hidden / temperature
            logits = head(hidden if next_ids is None else hidden[:1]) if output_logits or labels is None else None
            score = partial(_score_labelled, head) if attention else head
            per_token = None if targets is None else score(hidden, targets, output_statistics)

        results = self._losses(per_token, indexer_sum, shard.totals)
        loss = results["lm_loss"] + state.indexer_loss_weight * results["indexer_loss"]
        if next_ids is not None:
            loss = loss + state.prediction_loss_weight * results["prediction_loss"]
        if router_weight is not None:
            results["aux_loss"] = shard.share * router_loss
            loss = loss + router_weight * results["aux_loss"]
        if per_token is not None:
            results["log_probs"] = per_token[:1, :, 0].clone()  # FSDP2 needs outputs that are no views
            results |= zip(STATISTICS, per_token.detach()[:1].unbind(-1)[1:], strict=False)
        return ParallelOutput(loss, logits, expert_load=self._total_load(counts, shard), **results)

    def _hidden_states(
        self, input_ids: Tensor, next_ids: Tensor | None, position_ids: Tensor, forward_pass: ForwardPass
    ) -> Tensor:
        """Return the decoder's output, `[1, n, hidden]`. With `next_ids`, the prediction layer's is a second row."""
        spec = self._state.spec
        decode = partial(
            spec.decoder(self._model),
            input_ids,
            attention_mask=spec.unused_mask(),
            position_ids=position_ids,
            use_cache=False,
            return_dict=True,
            output_router_logits=False,
            forward_pass=forward_pass,
        )
        if next_ids is None or (prediction := prediction_layer_of(self._model)) is None:
            return cast(Tensor, decode().last_hidden_state)
        # They are looked up first, so that backward comes to them last, and does not hold the embedding all along.
        embeddings, calls = spec.embedding(self._model)(next_ids), list[Any]()
        last_layer = self._layers[-2].layer.module
        with last_layer.register_forward_hook(lambda *call: calls.append(call), with_kwargs=True):
            hidden = decode().last_hidden_state
        _, (_, *args), kwargs, output = calls.pop()
        (predicted,) = prediction(
            hidden, output[0] if isinstance(output, tuple) else output, embeddings, *args, **kwargs
        )
        return torch.cat([hidden, predicted.to(hidden.dtype)])

    def _losses(self, per_token: Tensor | None, indexer_sum: Tensor, totals: StepTotals) -> dict[str, Tensor]:
        """Average the head's results and the indexers' loss over the step, under the names of the output's fields."""
        lm_sum = torch.zeros_like(indexer_sum) if per_token is None else -per_token[0, :, 0].sum()
        sums = {"lm_loss": (lm_sum, totals.labels), "indexer_loss": (indexer_sum, totals.tokens)}
        if per_token is not None and len(per_token) == 2:
            columns = dict(zip(("log_probs", *STATISTICS), per_token[1].sum(0), strict=False))
            sums["prediction_loss"] = -columns["log_probs"], totals.second_labels
            if "is_top1" in columns:
                sums["prediction_accuracy"] = columns["is_top1"].detach(), totals.second_labels
        found = self._sum_over_ranks(torch.stack([own for own, _ in sums.values()]))
        return {name: total / max(1, count) for (name, (_, count)), total in zip(sums.items(), found, strict=True)}

    def _total_load(self, counts: list[Tensor], shard: BatchShard) -> Tensor:
        """Add up the ranks' counts. A prediction layer that has not run gets zeros."""
        load = shard.real.new_zeros(sum(each.layer.moe is not None for each in self._layers), self._state.sizes.experts)
        if counts:
            load[: len(counts)] = torch.stack(counts)
            dist.all_reduce(load, group=self._state.group)
        return load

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
