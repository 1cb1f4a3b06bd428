"""The `forward` of a parallelized model: transformers' decoder on this rank's tokens, and losses over all ranks."""

from contextlib import nullcontext
from dataclasses import fields
from functools import partial
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from transformers import PreTrainedConfig

from longshard.dtensor import UserError
from longshard.kernels import fast_cpu_products
from longshard.models.internal import (
    ROUTER_LOSS_SWITCH,
    SCORE_HEAD,
    check_length,
    check_loss_function,
    prediction_layer_of,
)
from longshard.moe import LoadCounter

from ..batches.agreement import StepTotals
from ..batches.documents import IGNORED_LABEL
from ..batches.sharding import BatchShard
from ..layers.attention_kinds import Attention
from ..layers.forward import LayerForward
from ..layers.forward_pass import ForwardPass, SelectionCallback, SelectionObserver
from ..layers.replay import Replay
from ..state import ParallelState, parallel_state
from .foreign_trainers import TRAINERS
from .output import ParallelOutput
from .routing import router_loss_of, router_loss_weight
from .scoring import Scoring
from .units import optimizer_has_masters

_FOR_SCORING = {field.name for field in fields(Scoring)}
_ARGUMENTS = _FOR_SCORING | {"input_ids", "position_ids", "shard", "labels", "attention", "observer", "on_selection"}
_ARGUMENTS |= {"output_logits", "output_hidden_states", ROUTER_LOSS_SWITCH, "replay", "return_dict"}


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

    def check_call(self, _module: nn.Module, _args: object, kwargs: dict[str, Any]) -> None:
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
        _scoring(kwargs).check(shard.real[None].shape, vocabulary, has_labels=kwargs.get("labels") is not None)
        if (attention := kwargs.get("attention")) is not None:
            _check_attention(attention, self._state)
        if shard.choices and kwargs.get("replay", True):
            self._replay(shard).check(self._state.stage if attention is None else Attention(attention).stage)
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
        output_hidden_states: bool = False,
        output_router_logits: bool | None = None,
        replay: bool = True,
        attention: Attention | str | None = None,
        observer: SelectionObserver | None = None,
        on_selection: SelectionCallback | None = None,
        **others: object,
    ) -> ParallelOutput:
        """Run the model on this rank's tokens. `check_call` has already checked the arguments."""
        state, head, scoring = self._state, self._state.spec.head(self._model), _scoring(others)
        attention = Attention(attention) if attention else None
        layers = [(each.layer, each.parts is not None) for each in self._layers]
        replayed = self._replay(shard) if shard.choices and replay else None
        forward_pass = ForwardPass(shard, state, layers, attention, observer, on_selection, replayed)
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
            results = {"last_hidden_state": hidden[:1].clone()} if output_hidden_states else {}
            if (score := getattr(self._model, SCORE_HEAD, None)) is not None:
                results["scores"] = score(hidden[:1]).to(torch.promote_types(hidden.dtype, torch.float32), copy=True)
            hidden = scoring.tempered(hidden)
            if output_logits or (labels is None and not results):
                results["logits"] = head(hidden if next_ids is None else hidden[:1])
            per_token = {}
            if targets is not None:
                # Only an evaluation may make the host wait to find the labels.
                rows = (targets[0] != IGNORED_LABEL).nonzero()[:, 0] if attention else shard.labelled_rows(targets)
                per_token = scoring(head, hidden, targets, rows)

        results |= self._losses(per_token, indexer_sum, shard.totals)
        loss = results["lm_loss"] + state.indexer_loss_weight * results["indexer_loss"]
        if next_ids is not None:
            loss = loss + state.prediction_loss_weight * results["prediction_loss"]
        if router_weight is not None:
            results["aux_loss"] = shard.share * router_loss
            loss = loss + router_weight * results["aux_loss"]
        results |= {name: each[:1].clone() for name, each in per_token.items()}  # FSDP2 needs outputs that are no views
        return ParallelOutput(loss, expert_load=self._total_load(counts, shard), **results)

    def _replay(self, shard: BatchShard) -> Replay:
        layers = [each.layer for each in self._layers[: self._state.sizes.layers]]  # no prediction layer generates
        return Replay(shard, self._state, layers)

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

    def _losses(self, per_token: dict[str, Tensor], indexer_sum: Tensor, totals: StepTotals) -> dict[str, Tensor]:
        """Average the head's results and the indexers' loss over the step, under the names of the output's fields."""
        lm_sum, *predicted = -per_token["log_probs"].sum(1) if per_token else [torch.zeros_like(indexer_sum)]
        sums = {"lm_loss": (lm_sum, totals.labels), "indexer_loss": (indexer_sum, totals.tokens)}
        if predicted:
            sums["prediction_loss"] = predicted[0], totals.second_labels
            if "is_top1" in per_token:
                sums["prediction_accuracy"] = per_token["is_top1"][1].sum(), totals.second_labels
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


def _scoring(arguments: dict[str, Any]) -> Scoring:
    return Scoring(**{name: value for name, value in arguments.items() if name in _FOR_SCORING and value is not None})
