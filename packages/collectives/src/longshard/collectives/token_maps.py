"""Between global token order, and the order in which ranks' shards follow each other in a buffer."""

from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from longshard.dtensor import Assignment, to_device


class TokenMaps(NamedTuple):
    tokens: Tensor
    """The tokens, rank by rank."""
    packed: Tensor
    """Each token's row among them."""


# All layers of a step share an assignment, so its maps reach the device once.
_MAPS: WeakKeyDictionary[Assignment, dict[torch.device, TokenMaps]] = WeakKeyDictionary()


def token_maps(assignment: Assignment, device: torch.device) -> TokenMaps:
    known = _MAPS.setdefault(assignment, {})
    if device not in known:
        order = assignment.order
        packed = torch.empty_like(order).index_copy_(0, order, torch.arange(len(order), device="cpu"))
        known[device] = TokenMaps(to_device(order, device), to_device(packed, device))
    return known[device]
