"""transformers' own torch code for linear attention. Otherwise it would call the kernels that are to be checked."""

import inspect
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

_BY_CHANNEL = "chunk_kimi_delta_attention"
_FUNCTIONS = ("causal_conv1d_fn", "torch_chunk_gated_delta_rule", _BY_CHANNEL)
_CHUNK, _DECAYS = 16, 2**22
"""That code holds a decay for each channel and each pair of a chunk's tokens. At most so many are in memory at once."""


def plain_functions(source: ModuleType) -> dict[str, Callable[..., Any]]:
    """Return the functions of a modeling file that an installed library would replace, by their names."""
    plain = {name: inspect.unwrap(getattr(source, name)) for name in _FUNCTIONS if hasattr(source, name)}
    return {name: partial(_in_segments, each) if name == _BY_CHANNEL else each for name, each in plain.items()}


def _in_segments(
    function: Callable[..., Any], query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, **options: Any
) -> tuple[Tensor, None]:
    """Pass the state from each segment of a document to the next, and recompute one segment at a time in backward."""

    def run(state: Tensor | None, *inputs: Tensor) -> Any:
        return function(*inputs, **options | {"chunk_size": _CHUNK, "initial_state": state, "output_final_state": True})

    tokens, outputs, state = _CHUNK * max(1, _DECAYS // (_CHUNK**2 * query[:, 0].numel())), [], None
    for segment in zip(*(tensor.split(tokens, 1) for tensor in (query, key, value, g, beta)), strict=True):
        output, state = checkpoint(run, state, *segment, use_reentrant=False)
        outputs.append(output)
    return torch.cat(outputs, 1), None
