"""Append to transformers' caches without copying what they hold, and keep the indexers' keys in them."""

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary
from transformers import Cache, DynamicCache, DynamicLayer

from longshard.dtensor import UserError

_SPARE_SHARE, _MIN_SPARE = 1 / 8, 64
"""A full buffer grows by this share of its tokens, and at least by this many."""
_BUFFERS = WeakTensorKeyDictionary()
"""Maps a cached tensor to the longer buffer that it begins. Only the newest such tensor is listed, so an older one that
someone has kept is never overwritten."""


def append(cache: Cache, number: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """Do what `cache.update` does. transformers' default cache copies itself for every token, and here grows in place.

    Args:
        cache: Any of transformers' caches.
        number: The layer's index.
        keys: The new tokens' keys, `[B, heads, S, width]`.
        values: Their values, in the same layout.

    Returns:
        The keys and the values of all tokens so far.
    """
    layer = cache.layers[number] if type(cache) is DynamicCache and number < len(cache.layers) else None
    concatenates = isinstance(layer, DynamicLayer) and type(layer).update is DynamicLayer.update
    if not concatenates or cache.offloading or torch.is_grad_enabled() or not cache.get_seq_length(number):
        return cache.update(keys, values, number)
    assert isinstance(layer, DynamicLayer) and layer.keys is not None and layer.values is not None  # noqa: PT018
    layer.keys, layer.values = _grown(layer.keys, keys), _grown(layer.values, values)
    return layer.keys, layer.values


def _grown(cached: Tensor, new: Tensor) -> Tensor:
    start = cached.shape[2]
    stop, buffer = start + new.shape[2], _BUFFERS.pop(cached, None)
    if buffer is None or buffer.shape[2] < stop:
        capacity = stop + max(_MIN_SPARE, int(stop * _SPARE_SHARE))
        with torch.inference_mode(False):  # or a later call outside that mode could not write to it
            buffer = torch.empty(*cached.shape[:2], capacity, cached.shape[3], dtype=cached.dtype, device=cached.device)
        buffer.narrow(2, 0, start).copy_(cached)
    buffer.narrow(2, start, stop - start).copy_(new)
    grown: Tensor = buffer.narrow(2, 0, stop)
    _BUFFERS[grown] = buffer
    return grown


def append_with_index_key(cache: Cache, number: int, key: Tensor, value: Tensor, index_key: Tensor) -> list[Tensor]:
    """Add a grouped-query layer's new tokens, each `[B, S, heads, width]`, and return the three tensors of all tokens.

    The indexer's key is stored as extra heads, first among the keys and then among the values. So every kind of cache
    reorders, crops and copies it with them, and the caller needs no special cache class.
    """
    (groups, width), index_dim = key.shape[2:], index_key.shape[3]
    cached_keys = getattr(cache.layers[number], "keys", None) if number < len(cache.layers) else None
    if cached_keys is not None and cached_keys.shape[1:2] == (groups,):
        raise UserError(
            "This cache has no room for the indexers' keys. Let the model allocate and fill it: do not pass a dense "
            "model's cache, or prefill_chunk_size together with a static one."
        )
    # A static cache needs as many heads of values as of keys.
    extra = nn.functional.pad(index_key, (0, -index_dim % (2 * width))).view(*key.shape[:2], 2, -1, width).unbind(2)
    new = (torch.cat(pair, 2).transpose(1, 2) for pair in zip((key, value), extra, strict=True))
    key, value = (each.transpose(1, 2) for each in append(cache, number, *new))
    index_key = key[:, :, groups:]
    if index_dim > width:
        index_key = torch.cat([index_key, value[:, :, groups:]], 2).flatten(2)[:, :, None]
    return [key[:, :, :groups], value[:, :, :groups], index_key[..., :index_dim]]
