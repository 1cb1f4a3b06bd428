"""Look into a stock model's indexers and routers, and make their choices for them."""

import inspect
import sys
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple, Self
from unittest import mock

import torch
from torch import Tensor, nn

from .outcome import Choices, routers


class Record(NamedTuple):
    """Of one indexer, for one document."""

    scores: Tensor
    """`[tokens, tokens]`, with gradients."""
    indices: Tensor
    probabilities: Tensor
    """Attention's, averaged over the heads: `[1, tokens, tokens]`."""


class IndexerTap:
    """Lets the stock indexers run with gradients, and records each call.

    With `choices`, the model takes those instead of its own, and the tap notes how far they are from its own. Two
    right programs choose differently at a near-tie, and all that follows would differ.
    """

    def __init__(self, model: nn.Module, dense: bool) -> None:
        self.records: list[Record] = []
        self.choices: Choices | None = None
        self.shortfall = 0.0
        """The most that a given key scores below one that was left out, in deviations of its query's scores."""
        self.routed = self.rerouted = 0
        """Tokens times layers, and how many of them were given other experts than the model would pick."""
        self._model, self._dense, self._undo = model, dense, ExitStack()
        self._source: Any = sys.modules[type(model).__module__]
        self._select = self._source.select_indexer_tokens

    def __enter__(self) -> Self:
        stable = partial(self._source.select_topk_indices, deterministic=True)
        patch = mock.patch.multiple(self._source, select_indexer_tokens=self._choose, select_topk_indices=stable)
        self._undo.enter_context(patch)
        for layer, module in enumerate(self._model.get_submodule("model.layers").children()):
            attention = module.get_submodule("self_attn")
            if isinstance(indexer := attention.indexer, nn.Module):
                self._undo.enter_context(mock.patch.object(indexer, "forward", partial(self._score, layer, indexer)))
                self._undo.enter_context(attention.register_forward_hook(self._record))
        for layer, router in routers(self._model).items():
            self._undo.enter_context(mock.patch.object(router, "forward", partial(self._route, layer, router)))
        return self

    def __exit__(self, *_: object) -> None:
        self._undo.close()

    def _score(self, layer: int, indexer: nn.Module, hidden_states: Tensor, q_resid: Tensor, **others: object) -> Any:
        self._layer = layer
        return inspect.unwrap(type(indexer).forward)(indexer, hidden_states.detach(), q_resid.detach(), **others)

    def _choose(self, scores: Tensor, mask: Tensor, budget: int, **_: object) -> Tensor:
        indices: Tensor = self._select(scores.detach(), mask, scores.shape[-1] if self._dense else budget)
        if self.choices and self.choices.keys:
            given = self.choices.keys[self._layer].to(indices)
            shortfall = _shortfall(scores.detach()[0], given, budget)
            self.shortfall = max(self.shortfall, shortfall)
            indices = given[None] if shortfall < torch.inf else indices
        self._pending = (scores[0], indices[0])
        return indices

    def _record(self, _attention: nn.Module, _inputs: object, outputs: tuple[Tensor, ...]) -> None:
        self.records.append(Record(*self._pending, outputs[1].detach().float().mean(1)))

    def _route(self, layer: int, router: nn.Module, hidden_states: Tensor) -> Any:
        route = partial(type(router).forward, router, hidden_states)
        logits, _, own = routing = route()
        if self.choices is None:
            return routing
        given = self.choices.experts[layer].to(own)
        self.routed += len(own)
        self.rerouted += int((given.sort().values != own.sort().values).any(1).sum())
        # The bias steers the choice and not the weights, so with one for each token the stock code does the rest.
        bias, router.e_score_correction_bias = (
            router.e_score_correction_bias,
            torch.zeros_like(logits).scatter(1, given, 9),
        )
        try:
            return route()
        finally:
            router.e_score_correction_bias = bias


def _shortfall(scores: Tensor, given: Tensor, budget: int) -> float:
    """Infinite unless every query has as many different, visible keys as it should."""
    tokens = len(scores)
    visible = torch.ones_like(scores, dtype=torch.bool).tril()
    slots = given.long().clamp(-1, tokens) + 1
    chosen = visible.new_zeros(tokens, tokens + 2).scatter(1, slots, True)[:, 1:-1] & visible
    counts = visible.sum(1)
    if not all(torch.equal(found.sum(1), counts.clamp_max(budget)) for found in (chosen, given >= 0)):
        return torch.inf
    gaps = scores.masked_fill(chosen | ~visible, -torch.inf).amax(1) - scores.masked_fill(~chosen, torch.inf).amin(1)
    centred = (scores - (scores * visible).sum(1, keepdim=True) / counts[:, None]) * visible
    deviations = (centred.square().sum(1) / counts).sqrt()
    # A query whose scores are nearly all alike must not magnify their rounding.
    return float((gaps.clamp_min(0) / deviations.clamp_min(deviations.mean() + 1e-30)).max())
