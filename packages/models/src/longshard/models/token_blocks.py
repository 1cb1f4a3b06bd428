"""Run the last norm and the head on blocks of a very long sequence. Each has six times its input in temporaries."""

from collections.abc import Callable

import torch
from torch import Tensor

_TOKENS = 2**16


def in_token_blocks(function: Callable[..., Tensor], weight: Tensor, *per_token: Tensor) -> Tensor:
    """`function(weight, *per_token)`, for a function that does not mix the tokens in dimension 1.

    Up to two blocks' worth stay whole. So does all on an accelerator, where a rank has fewer tokens, and each block's
    copy of a head would take more than it saves.
    """
    if not weight.is_cpu or per_token[0].ndim < 2 or per_token[0].shape[1] <= 2 * _TOKENS:
        return function(weight, *per_token)
    # The blocks' gradients meet at the upcast weight, and so are summed in fp32.
    upcast = weight.to(torch.promote_types(weight.dtype, torch.float32)) if weight.requires_grad else weight
    blocks = zip(*(tensor.split(_TOKENS, 1) for tensor in per_token), strict=True)
    return torch.cat([function(upcast.to(weight.dtype), *block) for block in blocks], 1)
