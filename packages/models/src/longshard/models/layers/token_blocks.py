"""Run the last norm and the head on blocks of a very long sequence. Each needs six times its input in temporaries."""

from collections.abc import Callable
from typing import TypeVar, cast

import torch
from torch import Tensor

from longshard.dtensor.internal import tree_map

_TOKENS = 2**16
Result = TypeVar("Result", Tensor, list[Tensor])


def in_token_blocks(function: Callable[..., Result], weight: Tensor, *per_token: Tensor) -> Result:
    """Compute `function(weight, *per_token)` block by block, for a function that treats each token separately.

    The tokens are in dimension 1. Unlike a loop inside an autograd function, this gives each block its own graph, so
    that backward runs block by block too.

    The call is not split if the tokens fit in two blocks, or on an accelerator. There a rank has fewer tokens, and each
    block's copy of the head's weight would take more memory than it saves.
    """
    if not weight.is_cpu or per_token[0].ndim < 2 or per_token[0].shape[1] <= 2 * _TOKENS:
        return function(weight, *per_token)
    # The blocks' gradients accumulate at the upcast weight, and so are summed in fp32.
    upcast = weight.to(torch.promote_types(weight.dtype, torch.float32)) if weight.requires_grad else weight
    blocks = zip(*(tensor.split(_TOKENS, 1) for tensor in per_token), strict=True)
    results = [function(upcast.to(weight.dtype), *block) for block in blocks]
    return cast(Result, tree_map(lambda *parts: torch.cat(parts, 1), *results))
