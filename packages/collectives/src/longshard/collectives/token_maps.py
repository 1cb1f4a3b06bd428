"""Between global token order, and the order in which ranks' shards follow each other in a buffer."""

from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from longshard.dtensor import Assignment


class TokenMaps(NamedTuple):
    tokens: Tensor
    """The tokens, rank by rank."""
    packed: Tensor
    """Each token's row among them."""
    padded: Tensor
    """Its row when every shard is padded to the longest."""


# All layers of a step share an assignment, so its maps reach the device once.
_MAPS: WeakKeyDictionary[Assignment, dict[torch.device, TokenMaps]] = WeakKeyDictionary()


def token_maps(assignment: Assignment, device: torch.device) -> TokenMaps:
    known = _MAPS.setdefault(assignment, {})
    if device not in known:
        order, sizes = assignment.order, assignment.sizes
        packed = torch.empty_like(order).index_copy_(0, order, torch.arange(len(order), device="cpu"))
        filled = torch.arange(max(sizes), device="cpu") < order.new_tensor(sizes)[:, None]
        padded = filled.flatten().nonzero()[packed, 0]
        known[device] = TokenMaps(*(rows.to(device, non_blocking=True) for rows in (order, packed, padded)))
    return known[device]
