"""Pool the cached rows of an added indexer into its keys."""

from typing import Any

import torch
from torch import Tensor

from longshard.dtensor import UserError, to_device


def pooled_keys(steps: Any, rows: Tensor, ranges: Tensor, size: int) -> Tensor:
    """Return the index key that `PoolSelector` takes, `[B, T // size, 1, width]`.

    Args:
        steps: The steps of attention's call, which have `pool_index`.
        rows: What `index_key` has returned for each cached token, `[B, T, 1, W]`.
        ranges: The tokens `[start, end)` that each query sees, `[S, 2]` or `[B, S, 2]`.
        size: The tokens in a pool.
    """
    (batch, tokens), count = rows.shape[:2], rows.shape[1] // size
    if ranges.ndim == 3:  # the pools count from the first token after a row's padding
        start, end = to_device(ranges, rows.device).unbind(2)
        first = start[:, -1:]
        if ((start != first) & (start < end)).any():
            raise UserError("Under top-k attention, this model takes one document in each row.")
        sources = (first % size + torch.arange(count * size, device=rows.device)).clamp_max(tokens - 1)
        rows = rows[torch.arange(batch, device=rows.device)[:, None], sources]
    keys: Tensor = steps.pool_index(rows[:, : count * size, 0].unflatten(1, (count, size)), None)
    return keys
