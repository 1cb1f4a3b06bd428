"""Record what a Hugging Face model's indexers and routers compute, and override their choices."""

import inspect
import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from longshard.moe.internal import ChosenExperts

from ..attention.indexer import Indexer
from ..attention.pool_indexer import PoolIndexer
from ..registry import spec_of
from .blocks import block_scores, token_scores, tokens_in
from .linear import plain_functions
from .outcome import Choices, ReferenceChoices, is_valid_selection
from .pools import attended_tokens, largest_in_pools, pool_scores

_PROBABILITIES = 2**25
"""The maximum number of attention probabilities in memory at once."""


class IndexerCall(NamedTuple):
    """One call of one indexer, for one document. Its keys are the document's tokens, pools or compressed entries.

    If it selects blocks, `scores` and `indices` have a row for each token and key head, and still refer to tokens.
    """

    scores: Tensor
    """The scores, `[tokens, keys]`, with their graph, and with -inf for the keys that a query cannot see."""
    indices: Tensor
    """The keys that attention used, `[tokens, top-k]`, with -1 in unused slots."""
    probabilities: Tensor
    """Attention's probabilities, averaged over the heads, `[1, tokens, keys]`. A window and a sink take the rest.
    For blocks it is `[key heads, tokens, keys]`, averaged over each key head's query heads. A pool has the largest of
    its tokens'."""


class IndexerRecorder:
    """A context in which a model's indexers run with gradients, and each of their calls is recorded.

    The model can be told to `follow` another program's choices. Two correct programs choose differently at a near-tie,
    and everything after it would differ.

    Args:
        model: A model with eager attention, which is then called on one document at a time.
        dense: Whether attention sees all visible keys, whatever the indexers score.
    """

    def __init__(self, model: PreTrainedModel, dense: bool) -> None:
        self.records: list[IndexerCall] = []
        self._given: Choices | None = None
        self._own = ReferenceChoices(Choices({}, {}), {})
        self._model, self._spec, self._dense, self._undo = model, spec_of(model.config), dense, ExitStack()
        self._sizes = self._spec.sizes(model.config)

    def __enter__(self) -> Self:
        layers = self._spec.layers(self._model)
        source = sys.modules[type(layers[0].attention).__module__]
        self._replace(source, "eager_attention_forward", partial(_in_blocks_of_queries, source.eager_attention_forward))
        for name, function in plain_functions(source).items():
            self._replace(source, name, function)
        if not self._spec.stores_indexers_apart:
            self._replace(
                source, "select_topk_indices", self._select_blocks if self._sizes.block_size else self._select
            )
        for number, layer in enumerate(layers):
            attention, indexer, moe = layer.attention, layer.indexer, layer.moe
            if isinstance(indexer, Indexer | PoolIndexer):
                mask = partial(self._mask_pools if self._sizes.pool_size else self._mask_attention, number, indexer)
                self._undo.enter_context(attention.register_forward_pre_hook(mask, with_kwargs=True))
            elif indexer is not None and self._sizes.block_size:
                score = partial(self._score_blocks, number, indexer)
                self._undo.enter_context(attention.register_forward_pre_hook(score, with_kwargs=True))
            elif indexer is not None:
                self._replace(indexer, "forward", partial(self._run_indexer, number, indexer))
            if indexer is not None:
                self._undo.enter_context(attention.register_forward_hook(self._record))
            if moe is not None:
                self._replace(moe.router, "forward", partial(self._route, number, moe.router))
        return self

    def __exit__(self, *_: object) -> None:
        self._undo.close()

    def follow(self, given: Choices) -> ReferenceChoices:
        """Make the model's next call use these choices. That call records its own choices in the returned object."""
        self._given, self._own = given, ReferenceChoices(Choices({}, {}), {})
        return self._own

    def _replace(self, owner: object, name: str, value: object) -> None:
        """Set an attribute until the context ends."""
        if name in vars(owner):
            self._undo.callback(setattr, owner, name, getattr(owner, name))
        else:
            self._undo.callback(delattr, owner, name)
        setattr(owner, name, value)

    def _run_indexer(self, layer: int, indexer: nn.Module, *args: Any, **kwargs: Any) -> Any:
        """Run one of transformers' indexers on detached inputs, and without its `no_grad`."""

        def run(*inputs: Any) -> Any:
            self._layer = layer
            named = {name: _detached(value) for name, value in kwargs.items()}
            return inspect.unwrap(type(indexer).forward)(indexer, *inputs, **named)

        # Without a checkpoint, every layer would save `[tokens, tokens]` logits for each head.
        return checkpoint(run, *map(_detached, args), use_reentrant=False)

    def _select(self, scores: Tensor, topk: int, **_: object) -> Tensor:
        """Replace transformers' `select_topk_indices`, whose caller has masked the keys that a query cannot see."""
        return self._choose(self._layer, scores[0], topk)[None]

    def _mask_attention(self, layer: int, indexer: Any, attention: Any, args: Any, kwargs: Any) -> Any:
        """Turn an added indexer's selection into attention's mask, in a pre-hook. transformers would not call it."""
        hidden = kwargs["hidden_states"].detach()
        scores = checkpoint(_index_scores, indexer, hidden, kwargs["position_embeddings"], use_reentrant=False)
        unseen = kwargs["attention_mask"][0, 0] != 0  # the future, and what lies before a sliding window
        indices = self._choose(layer, scores.masked_fill(unseen, -torch.inf), attention.config.index_topk)
        return args, kwargs | {"attention_mask": _mask_of(indices, hidden)[None, None]}

    def _mask_pools(self, layer: int, indexer: Any, attention: Any, args: Any, kwargs: Any) -> Any:
        """Do the same for an added indexer that selects pools."""
        hidden, size = kwargs["hidden_states"].detach(), self._sizes.pool_size
        scores = checkpoint(pool_scores, indexer, hidden, kwargs["position_embeddings"], use_reentrant=False)
        tokens = attended_tokens(self._choose(layer, scores, self._sizes.topk // size), size)
        return args, kwargs | {"attention_mask": _mask_of(tokens, hidden)[None, None]}

    def _score_blocks(self, layer: int, indexer: nn.Module, attention: Any, args: Any, kwargs: Any) -> Any:
        """Compute the scores for the loss, in a pre-hook. An added indexer's blocks also become attention's mask."""
        hidden, angles = kwargs["hidden_states"].detach(), kwargs["position_embeddings"]
        self._layer, self._token_scores = layer, checkpoint(token_scores, indexer, hidden, angles, use_reentrant=False)
        if not self._spec.stores_indexers_apart:
            return None
        sizes = self._sizes
        pooled = block_scores(self._token_scores.detach(), sizes)
        self._select_blocks(pooled.transpose(0, 1)[None], sizes.topk // sizes.block_size)
        mask = _mask_of(self._pending[1], hidden).unflatten(0, (-1, sizes.key_heads)).transpose(0, 1)
        return args, kwargs | {"attention_mask": mask.repeat_interleave(sizes.heads // sizes.key_heads, 0)[None]}

    def _select_blocks(self, scores: Tensor, count: int) -> Tensor:
        """Replace MiniMax-M3's `select_topk_indices`. The scores are `[1, key heads, tokens, blocks]`."""
        by_token = scores[0].transpose(0, 1)
        blocks = self._choose(self._layer, by_token.flatten(0, 1), count).reshape(*by_token.shape[:2], -1)
        self._pending = (self._token_scores.flatten(0, 1), tokens_in(blocks, self._sizes.block_size).flatten(0, 1))
        return blocks.transpose(0, 1)[None]

    def _choose(self, layer: int, scores: Tensor, topk: int) -> Tensor:
        best, order = scores.detach().sort(dim=1, descending=True, stable=True)
        indices = own = order.masked_fill(best == -torch.inf, -1)[:, : None if self._dense else topk]
        if self._given and self._given.keys:
            self._own.choices.keys[layer], self._own.scores[layer] = own.cpu(), scores.detach().cpu()
            given = self._given.keys[layer].to(own)
            indices = given if is_valid_selection(given, scores, topk) else own
        self._pending = (scores, indices)
        return indices

    def _record(self, _attention: nn.Module, _inputs: object, outputs: tuple[Tensor, ...]) -> None:
        scores, indices = self._pending
        groups = self._sizes.key_heads if self._sizes.block_size else 1
        means = outputs[1][0].detach().float().unflatten(0, (groups, -1)).mean(1)
        # Where there are entries, attention's columns are the tokens and then the entries.
        keys = largest_in_pools(means, size) if (size := self._sizes.pool_size) else means[..., -scores.shape[1] :]
        self.records.append(IndexerCall(scores, indices, keys))

    def _route(self, layer: int, router: nn.Module, *args: Any, **kwargs: Any) -> Any:
        route = partial(type(router).forward, router, *args, **kwargs)
        _, _, own = routing = route()
        if self._given is None:
            return routing
        self._own.choices.experts[layer] = own.cpu()
        with ChosenExperts(self._given.experts[layer].to(own), self._sizes.experts):
            return route()


def _index_scores(indexer: Indexer, hidden: Tensor, angles: tuple[Tensor, Tensor]) -> Tensor:
    """Compute the scores, `[tokens, tokens]`, by their definition."""
    (query, weights), key = indexer.query(hidden, angles), indexer.key(hidden, angles)
    logits = torch.einsum("sid,td->sit", query[0].to(weights.dtype), key[0, :, 0].to(weights.dtype))
    return torch.einsum("si,sit->st", weights[0], logits.relu())


def _mask_of(indices: Tensor, hidden: Tensor) -> Tensor:
    """Turn the rows of selected tokens, with -1 in unused slots, into the rows of an additive mask."""
    return hidden.new_full((len(indices), hidden.shape[1] + 1), -torch.inf).scatter(1, indices + 1, 0)[:, 1:]


def _detached(value: object) -> object:
    return value.detach() if isinstance(value, Tensor) else value


def _in_blocks_of_queries(
    eager: Callable[..., tuple[Tensor, Tensor]],
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor,
    **options: Any,
) -> tuple[Tensor, Tensor]:
    """Run transformers' attention on a few queries at a time. At full size, all at once would take 9 GiB a layer.

    A block leaves out the keys that the mask hides from all of its queries, which beside a window are most. The
    probabilities are averaged over the heads, or over those of each key head if the mask differs between them.
    """
    step = max(1, _PROBABILITIES // (query.shape[1] * key.shape[2]))
    if step >= query.shape[2]:
        return eager(module, query, key, value, mask, **options)

    def attend(queries: Tensor, rows: Tensor, seen: Tensor) -> tuple[Tensor, Tensor]:
        return eager(module, queries, key[:, :, seen], value[:, :, seen], rows[..., seen], **options)

    groups = key.shape[1] if mask.shape[1] > 1 else 1
    outputs, mean = [], torch.zeros_like(mask[:, :groups], dtype=torch.float32)
    for queries, rows, means in zip(query.split(step, 2), mask.split(step, 2), mean.split(step, 2), strict=True):
        seen = (rows > torch.finfo(rows.dtype).min).flatten(0, 2).any(0)
        output, probabilities = checkpoint(attend, queries, rows, seen, use_reentrant=False)
        outputs.append(output)
        means[..., seen] = probabilities.detach().unflatten(1, (groups, -1)).mean(2, dtype=torch.float32)
    return torch.cat(outputs, 1), mean
