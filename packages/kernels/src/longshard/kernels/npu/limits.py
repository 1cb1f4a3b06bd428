"""The limits of the vendor's kernels, and the calls that keep to them."""

from torch import Tensor

from ..segmented import calls
from ..segmented.calls import Call, Limits

MAX_SEGMENTS, MAX_KEYS, MAX_LOSS_QUERIES, MAX_INDEXER_KEYS = 256, 128 * 1024, 8 * 1024, 8 * 1024**2
LOWER_RIGHT = 3
"""The vendor's `sparse_mode` for its causal mask."""


def causal_calls(ranges: Tensor, max_queries: int | None = None) -> list[Call]:
    """Plan the calls of the indexer or of a sparse kernel, from ranges on the host."""
    return calls.causal_calls(ranges, Limits(MAX_SEGMENTS, min(max_queries or MAX_KEYS, MAX_KEYS), MAX_KEYS))


def dense_calls(ranges: Tensor, max_keys: int) -> list[Call]:
    """Plan the calls of a dense kernel, with at most `max_keys` keys each, from ranges on the host."""
    max_keys = min(max_keys, MAX_KEYS)
    return calls.dense_calls(ranges, Limits(MAX_SEGMENTS, max_keys, max_keys))
