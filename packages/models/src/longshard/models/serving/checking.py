"""Compare a rewritten model with the trained one beyond top-k, one branch of one layer at a time.

The rewritten model goes on from each of the trained model's results. Otherwise one choice between nearly tied blocks
would change all later layers, and hide a real fault.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import PreTrainedModel

from longshard.dtensor import UserError

from ..registry import spec_of
from ..sizes import Sizes

_TOLERANCES = {torch.float32: 1e-3, torch.bfloat16: 2e-2}
"""In bf16, the gains that no projection follows are rounded once more."""
_SHARE_OF_TOKENS = 0.9
"""This share of the tokens must agree. The rest may have chosen between tied blocks."""
_REPEATED = 32


def dense_length(sizes: Sizes) -> int:
    """Return the number of tokens up to which every key is selected."""
    return sizes.topk * sizes.index_rate


def probe_tokens(sizes: Sizes) -> Tensor:
    """Draw the same random tokens each time, and so many that the last ones must leave keys out.

    They end by repeating an early passage. A trained model copies it only if it selects the right distant keys.
    """
    length = dense_length(sizes) + max(dense_length(sizes) // 4, 2 * sizes.block_size, _REPEATED)
    ids = torch.randint(sizes.vocabulary, (length,), generator=torch.Generator().manual_seed(0))
    passage = ids[length // 4 :][:_REPEATED]
    return torch.cat([ids[: -len(passage)], passage])


class Comparison:
    """Records the trained model's branches in the folder `scratch`, and then holds the rewritten model to them."""

    def __init__(self, sizes: Sizes, dtype: torch.dtype, stream_scale: float, scratch: Path) -> None:
        self._first, self._tolerance = dense_length(sizes), _TOLERANCES[dtype]
        self._stream_scale, self._scratch = stream_scale, scratch
        self.largest_error = 0.0

    def record(self, trained: PreTrainedModel) -> None:
        """Make the trained model record its next call."""
        for name, branch in _branches(trained).items():
            branch.register_forward_hook(partial(self._save, name))

    def follow(self, rewritten: PreTrainedModel) -> None:
        """Make the rewritten model's next call raise `UserError` at the first branch that differs."""
        for name, branch in _branches(rewritten).items():
            branch.register_forward_hook(partial(self._replace, name))

    def compare(self, name: str, found: Tensor, expected: Tensor) -> None:
        """Raise `UserError` unless most rows of two tensors `[tokens, width]` agree."""
        errors = (found - expected).norm(dim=1) / expected.norm(dim=1).clamp_min(1e-30)
        error = float(errors.quantile(_SHARE_OF_TOKENS))
        if not error <= self._tolerance:
            raise UserError(
                f"The rewritten model is not the trained one: {name} differs by {error:.1e}, and {self._tolerance:g} "
                "is allowed. Nothing was written. If the dtype was bf16, try fp32."
            )
        self.largest_error = max(self.largest_error, error)

    def _save(self, name: str, _module: nn.Module, _args: object, output: Any) -> None:
        save_file({name: (output[0] if isinstance(output, tuple) else output).contiguous()}, self._scratch / name)

    def _replace(self, name: str, _module: nn.Module, _args: object, output: Any) -> Any:
        found, expected = output[0] if isinstance(output, tuple) else output, load_file(self._scratch / name)[name]
        self.compare(name, found[0, self._first :] / self._stream_scale, expected[0, self._first :])
        expected = expected * self._stream_scale
        return (expected, *output[1:]) if isinstance(output, tuple) else expected


@contextmanager
def earlier_keys_winning(model: PreTrainedModel) -> Iterator[None]:
    """Make transformers' indexers break ties as longshard does. Behind a ReLU, many scores can be exactly zero."""
    source: Any = sys.modules[type(model).__module__]
    select = source.select_topk_indices
    source.select_topk_indices = partial(select, deterministic=True)
    try:
        yield
    finally:
        source.select_topk_indices = select


def _branches(model: PreTrainedModel) -> dict[str, nn.Module]:
    spec, branches = spec_of(model.config), {}
    for number, layer in enumerate(spec.layers(model)):
        branches[f"the attention of layer {number}"] = layer.attention
        branches[f"the MLP of layer {number}"] = layer.module.get_submodule(spec.paths.mlp)
    return branches
