"""The `forward` of attention in one process. With few new tokens, it reads only the cached keys that they select."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary
from transformers import Cache, DynamicCache, PreTrainedConfig, PreTrainedModel
from typing_extensions import override

from longshard.dsa import (
    AttentionSteps,
    BlockQueries,
    GroupedQueries,
    IndexOperands,
    PooledQueries,
    Queries,
    Selector,
    SoftmaxStats,
)
from longshard.dsa.internal import Fetch, Indexing, SeenKeys, SoftmaxMixer, Tape
from longshard.dtensor import UserError, to_device

from ..attention.latent import LatentAttention
from ..registry import spec_of
from ..rope import Angles, TokenAngles
from ..sizes import Sizes, topk_of
from ..spec import ModelSpec
from .kv_cache import append, append_with_index_key
from .pools import pooled_keys


class _Visible(NamedTuple):
    """Which of the cached keys each query sees."""

    ranges: Tensor
    """The keys `[start, end)`, as `[S, 2]` or `[B, S, 2]`. They count the keys in `order`."""
    order: Tensor | None
    """A permutation `[B, T]` that moves padding to the end, or `None` if no padding lies between two keys."""


_SPARSE_PROMPT = 2
"""Up to this multiple of top-k, a prompt's queries select most of what they see, and expanded heads are cheaper."""
_OnSelection = Callable[[Tensor | None, int], None]
"""Gets a layer's selected rows of the cache, which it may overwrite before attention, and the cache's length."""
_READ_MASKS = WeakTensorKeyDictionary()
"""The `_Visible` of each mask in use. The first layer reads a mask, and the later ones look it up here."""
_TOKEN_ANGLES = WeakTensorKeyDictionary()
"""The `TokenAngles` of each step in progress, by its cosines, so that all layers share their matrix."""


def use_added_indexers(model: PreTrainedModel) -> None:
    """Make each layer that has an added indexer attend to the keys that it selects."""
    spec, config = spec_of(model.config), model.config
    sizes, layers = spec.sizes(config), spec.layers(model)
    indexed = [number for number, layer in enumerate(layers) if layer.indexer is not None]
    for number in indexed:
        attention = layers[number].attention
        attention.forward = partial(
            _attend_with_added_indexer, spec, sizes, attention, number, number == indexed[0], config
        )


def _attend_with_added_indexer(
    spec: ModelSpec,
    sizes: Sizes,
    module: nn.Module,
    number: int,
    is_first: bool,
    config: PreTrainedConfig,
    hidden_states: Tensor,
    position_embeddings: Angles,
    attention_mask: Tensor | None = None,
    cache: Cache | None = None,
    on_selection: _OnSelection | None = None,
    **_unused: object,
) -> tuple[Tensor, None]:
    """Replace the `forward` of the grouped-query attention in layer `number` with the steps that training runs."""
    # For one token on a CPU, the time goes into starting small operations, so this takes a way with fewer of them.
    is_small = hidden_states.shape[1] == 1 and hidden_states.is_cpu and not torch.compiler.is_compiling()
    angles = _token_angles(position_embeddings) if is_small else position_embeddings

    def append_keys(steps: AttentionSteps) -> tuple[Sequence[Tensor], Tensor]:
        tensors = [*steps.keys(), steps.index_key()]
        *keys, index_key = tensors if cache is None else append_with_index_key(cache, number, *tensors)
        return keys, index_key

    source = _CachedKeys(append_keys, attention_mask, is_first, hidden_states.shape[1], sizes.pool_size)
    own = spec.make_selector(sizes if sizes.topk == topk_of(config) else sizes.with_indexers(config))
    selector = _CacheSelector(own, source, is_small and attention_mask is None, on_selection)
    return _attend(spec.attention(module, hidden_states, angles), source, selector)[0], None


def attend_to_cached_latents(
    module: nn.Module, number: int, config: PreTrainedConfig, *args: Any, **kwargs: Any
) -> Any:
    """Replace the `forward` of transformers' latent attention, which expands and masks all the cached keys.

    A short prompt, one with gradients, and any cache but the default one still take transformers' own `forward`.
    Its indexer always selects.
    """
    cache: Any = kwargs.get("cache")
    hidden: Any = kwargs.get("hidden_states")
    generates = (
        type(cache) is DynamicCache and not args and not kwargs.get("output_attentions", config.output_attentions)
    )
    # An adapter may add a bias, or differ between the rows, and so cannot be absorbed into the queries.
    absorbs = isinstance(module.kv_b_proj, nn.Linear)
    if not (generates and absorbs and _gains(hidden.shape[1], cache.get_seq_length(number), topk_of(config))):
        return type(module).forward(module, *args, **kwargs)
    spec = spec_of(config)  # not an argument, since a model that held it could not be pickled
    steps = spec.attention(module, hidden, kwargs["position_embeddings"])
    assert isinstance(steps, LatentAttention)

    def append_keys(steps: AttentionSteps) -> tuple[Sequence[Tensor], None]:
        latent, rope_key = (key.transpose(1, 2) for key in steps.keys())  # noqa: SIM118
        return [key.transpose(1, 2) for key in append(cache, number, latent, rope_key)], None

    def select() -> Any:
        earlier = kwargs.pop(spec.shared_topk_argument or "", None)
        kwargs.pop("position_ids", None)
        has_indexer = isinstance(module.indexer, nn.Module)
        return cast(nn.Module, module.indexer)(q_resid=steps.query_latent, **kwargs) if has_indexer else earlier

    source = _CachedKeys(append_keys, None, False, hidden.shape[1], ends_with_new=True)
    output, indices = _attend(steps, source, _ModuleSelector(select))
    return (output, None, cast(Tensor, indices)[:, :, 0]) if spec.shared_topk_argument else (output, None)


def _gains(new: int, cached: int, topk: int) -> bool:
    """Return whether new tokens should read only the latents that they select."""
    return new * topk < cached or (cached + new > _SPARSE_PROMPT * topk and not torch.is_grad_enabled())


def _attend(steps: AttentionSteps, source: "_CachedKeys", selector: Selector) -> tuple[Tensor, Tensor | None]:
    mixer = SoftmaxMixer(source=source, selector=selector, selects=True, attend=source.attend)
    (output,) = mixer.mix([steps], [slice(None)], Tape())
    return output, mixer.choices


class _Ready(NamedTuple):
    tensors: Sequence[Tensor]

    def wait(self) -> Sequence[Tensor]:
        return self.tensors


class _CachedKeys:
    """The `KeySource` of generation. `append` adds the new tokens to the cache, and returns all keys and index keys."""

    key_ranges: Tensor

    def __init__(
        self,
        append: Callable[[AttentionSteps], tuple[Sequence[Tensor], Tensor | None]],
        mask: Tensor | None,
        is_first: bool,
        new: int,
        pool_size: int = 0,
        *,
        ends_with_new: bool = False,
    ) -> None:
        self._append, self._mask, self._is_first, self._new = append, mask, is_first, new
        self._pool_size, self._ends_with_new = pool_size, ends_with_new
        self.tokens = 0
        """How many the cache holds, after `fetch`."""
        self.fills_all_slots = False
        """Whether the selection is known to have no -1."""

    def fetch(self, steps: AttentionSteps, indexing: Indexing) -> Fetch:
        keys, index_key = self._append(steps)
        self.tokens = keys[0].shape[1]
        # Without a mask, SDPA lets a single query see every key, and several begin at the first key.
        earlier = self.tokens - self._new if self._ends_with_new or self._new == 1 else 0
        self.key_ranges, self._order = _visible(self._mask, self._is_first, self._new, earlier)
        if index_key is not None and self._order is not None:
            index_key = _rows(index_key, self._order)
        if index_key is not None and self._pool_size:
            index_key = pooled_keys(steps, index_key, self.key_ranges, self._pool_size)
        return Fetch(_Ready(keys), None if index_key is None else _Ready([index_key]))

    def seen_by(self, queries: slice) -> SeenKeys:
        raise NotImplementedError("Generation does not run in chunks.")

    def attend(
        self, queries: Queries, keys: Sequence[Tensor], indices: Tensor | None, ranges: Tensor, *_: bool, **__: bool
    ) -> tuple[Tensor, SoftmaxStats | None]:
        if isinstance(queries, PooledQueries):
            indices, queries = queries.tokens(indices, ranges), queries.queries
        order, block_size = self._order, queries.block_size if isinstance(queries, BlockQueries) else 1
        if indices is None or self._new * indices.shape[3] * block_size >= keys[0].shape[1]:
            keys = keys if order is None else [_rows(key, order) for key in keys]
            return queries.attend(keys, indices, ranges, check_indices=False)
        if isinstance(queries, BlockQueries):
            return _attend_to_blocks(queries, keys, indices, ranges, order), None
        if order is not None:
            indices = order.gather(1, indices.flatten(1).clamp_min(0)).view_as(indices).masked_fill_(indices < 0, -1)
        return _attend_to_selected(queries, keys, indices, all_used=self.fills_all_slots), None


class _CacheSelector(Selector):
    """Runs the model's selector only past top-k keys. One unmasked token takes a way that starts sooner."""

    def __init__(
        self, selector: Selector, source: _CachedKeys, is_one_token: bool, on_selection: _OnSelection | None
    ) -> None:
        super().__init__(selector.topk)
        self._selector, self._source, self.block_size = selector, source, selector.block_size
        self._takes_shortcut = is_one_token and type(selector) is Selector
        self._on_selection = on_selection

    @override
    def select(self, index: IndexOperands | None, key_ranges: Tensor) -> Tensor | None:
        assert index is not None
        rows = self._select(index, key_ranges)
        if self._on_selection is not None:
            self._on_selection(rows, self._source.tokens)
        return rows

    def _select(self, index: IndexOperands, key_ranges: Tensor) -> Tensor | None:
        if self._source.tokens <= self.topk:
            return None
        if self._takes_shortcut and (rows := _best_rows(index.query, index.weights, index.key, self.topk)) is not None:
            self._source.fills_all_slots = True
            return rows
        return self._selector.select(index, key_ranges)


class _ModuleSelector(Selector):
    """Selects with transformers' own indexer, which keeps its keys in the cache itself."""

    uses_indexer = False

    def __init__(self, select: Callable[[], Tensor]) -> None:
        self._select = select

    @override
    def select(self, index: IndexOperands | None, key_ranges: Tensor) -> Tensor:
        return self._select()[:, :, None]


def _token_angles(angles: Angles) -> TokenAngles:
    cos, sin = angles
    if (shared := _TOKEN_ANGLES.get(cos)) is None:
        shared = _TOKEN_ANGLES[cos] = TokenAngles((cos.clone(), sin))  # the key itself would keep its entry alive
    return cast(TokenAngles, shared)


def _best_rows(query: Tensor, weights: Tensor, key: Tensor, topk: int) -> Tensor | None:
    """Select among all keys for one query, as `lightning_indexer` would.

    Returns:
        The rows, `[B, 1, 1, topk]`, or `None` if the last place is tied. Only the kernel breaks ties as training does.
    """
    # With the keys on the left, the product reads them as they lie, which is over twice as fast.
    dots = torch.bmm(key.squeeze(2).to(weights.dtype), query.squeeze(1).to(weights.dtype).mT)
    scores, rows = torch.bmm(dots.relu_(), weights.mT).mT.topk(topk + 1)
    is_tied = any(last == next_best for ((last, next_best),) in scores[..., topk - 1 :].tolist())
    return None if is_tied else rows[:, None, :, :topk]


def _attend_to_selected(queries: Queries, keys: Sequence[Tensor], indices: Tensor, *, all_used: bool = False) -> Tensor:
    """Copy each query's selected rows out of the cache, and attend to them. The kernels would copy the whole cache."""
    batch, new, _, topk = indices.shape
    rows = indices.flatten(1) if all_used else indices.flatten(1).clamp_min(0)
    # Under autocast, transformers has cached a prompt's keys in fp32.
    selected = [_rows(key, rows).to(cast(Any, queries).query.dtype) for key in keys]
    if type(queries) is GroupedQueries:  # torch's own kernel starts sooner, which matters more here than its rate
        key, value = (each.reshape(batch * new, topk, *each.shape[2:]).transpose(1, 2) for each in selected)
        query = queries.query.reshape(batch * new, key.shape[1], -1, key.shape[3])
        mask = None if all_used else indices.reshape(batch * new, 1, 1, topk) >= 0
        heads = nn.functional.scaled_dot_product_attention(query, key, value, mask, scale=queries.scale)
        return heads.reshape(batch, new, -1, value.shape[3])
    slots = torch.arange(new * topk, dtype=torch.int32, device=indices.device).view(1, new, 1, topk)
    ranges = topk * (torch.arange(new)[:, None] + torch.arange(2))
    return queries.attend(selected, slots.where(indices >= 0, -1), ranges, check_indices=False)[0]


def _attend_to_blocks(
    queries: BlockQueries, keys: Sequence[Tensor], starts: Tensor, ranges: Tensor, order: Tensor | None
) -> Tensor:
    """Copy each key head's selected blocks out of the cache, and attend to them."""
    (batch, new, groups, _), device = starts.shape, starts.device
    rows = starts[..., None] + torch.arange(queries.block_size, device=device)
    ends = to_device(ranges, device)[..., 1].reshape(-1, new, 1, 1, 1)
    used = ((starts[..., None] >= 0) & (rows < ends)).flatten(3)
    rows = rows.flatten(3) * used
    if order is not None:
        rows = order.gather(1, rows.flatten(1)).view_as(rows)
    places = torch.arange(batch, device=device)[:, None, None, None], rows, torch.arange(groups, device=device)[:, None]
    key, value = (each[places].flatten(0, 1) for each in keys)
    query = queries.query.reshape(batch * new, groups, -1, key.shape[3])
    mask = used.flatten(0, 1)[:, :, None]
    heads = nn.functional.scaled_dot_product_attention(query, key, value, mask, scale=queries.scale)
    return heads.reshape(batch, new, -1, value.shape[3])


def _rows(tensor: Tensor, rows: Tensor) -> Tensor:
    """Take the rows `[B, n]` of a tensor `[B, T, heads, width]`."""
    if rows.shape[0] == 1:  # this copies whole rows, and indexing single elements
        return tensor.squeeze(0).index_select(0, rows.squeeze(0)).unsqueeze(0)
    return tensor[torch.arange(len(rows), device=rows.device)[:, None], rows]


def _visible(mask: Tensor | None, is_first: bool, queries: int, earlier: int) -> _Visible:
    if mask is None:
        if queries == 1:
            return _Visible(torch.tensor([[0, earlier + 1]]), None)
        ends = torch.arange(earlier + 1, earlier + queries + 1)
        return _Visible(torch.stack([torch.zeros_like(ends), ends], 1), None)
    if is_first or mask not in _READ_MASKS:
        _READ_MASKS[mask] = _read_mask(mask)
    visible: _Visible = _READ_MASKS[mask]
    return visible


def _read_mask(mask: Tensor) -> _Visible:
    if mask.ndim != 4 or mask.shape[1] != 1:
        raise UserError("Top-k attention takes one mask for all heads, as the sdpa implementation makes it.")
    visible = mask[:, 0] if mask.dtype == torch.bool else mask[:, 0] == 0
    if (ranges := _runs(visible)) is not None:
        return _Visible(ranges, None)
    order = visible.any(1).argsort(dim=1, descending=True, stable=True)
    if (ranges := _runs(visible.take_along_dim(order[:, None], 2))) is None:
        raise UserError("Under top-k attention, each query must see one run of keys, apart from padding.")
    return _Visible(ranges, order)


def _runs(visible: Tensor) -> Tensor | None:
    """Turn a mask `[B, S, T]` into ranges `[B, S, 2]`, or return `None` if a query's keys are not one unbroken run."""
    starts, counts = visible.view(torch.uint8).argmax(2), visible.sum(2, dtype=torch.int32)
    rows, ends = torch.arange(visible.shape[2], device=visible.device), starts + counts
    is_run = torch.equal(visible, (starts[..., None] <= rows) & (rows < ends[..., None]))
    return torch.stack([starts, ends], 2) if is_run else None
