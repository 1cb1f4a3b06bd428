"""Index tensors that convert between global token order and a buffer in which the ranks' shards follow each other."""

from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from longshard.dtensor import Assignment, to_device


class TokenMaps(NamedTuple):
    """A permutation and its inverse, each int64 `[length]`."""

    tokens: Tensor
    """The token in each row of the buffer."""
    packed: Tensor
    """The row of the buffer that holds each token."""


# All layers of a step share an assignment, so its maps are copied to the device only once.
_MAPS: WeakKeyDictionary[Assignment, dict[torch.device, TokenMaps]] = WeakKeyDictionary()


def token_maps(assignment: Assignment, device: torch.device) -> TokenMaps:
    """Return an assignment's maps on `device`. They are cached for as long as the assignment lives."""
    cache = _MAPS.setdefault(assignment, {})
    if device not in cache:
        order = assignment.order
        packed = torch.empty_like(order).index_copy_(0, order, torch.arange(len(order), device="cpu"))
        cache[device] = TokenMaps(to_device(order, device), to_device(packed, device))
    return cache[device]
