"""The parts of a decoder layer around its attention. They treat each token alone, so they can be chunked and compiled.

Each class repeats the `forward` of one form of transformers' decoder layers, split at attention.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from typing_extensions import override

from .paths import ModulePaths


class LayerParts:
    """The parts of a layer like Llama's: attention and the MLP each follow a norm, and add to the residual.

    For a layer of another form, override both methods. In the shapes, `n` is the number of tokens in one chunk.

    Args:
        layer: transformers' decoder layer. It is kept as an attribute.
        paths: The names of its submodules. `branch_starts` names the two norms.
    """

    def __init__(self, layer: nn.Module, paths: ModulePaths) -> None:
        self.layer, self._starts, self._mlp = layer, paths.branch_starts, paths.mlp

    def before(self, hidden: Tensor) -> Sequence[Tensor]:
        """Compute attention's input.

        Args:
            hidden: The layer's input, `[B, n, ...]`.

        Returns:
            Attention's input, `[B, n, hidden size]`, followed by any other tensors `[B, n, ...]` that `after` needs.
        """
        return [self._call(self._starts[0], hidden)]

    def after(self, hidden: Tensor, mixed: Tensor, carried: Sequence[Tensor], arguments: Mapping[str, Any]) -> Tensor:
        """Compute the layer's output, in the shape of its input.

        Args:
            hidden: The layer's input, `[B, n, ...]`.
            mixed: Attention's output, `[B, n, hidden size]`.
            carried: The results of `before`, without the first.
            arguments: The keyword arguments that the decoder has given the layer, for these tokens.
        """
        hidden = hidden + mixed
        del mixed  # to free it before the MLP
        output: Tensor = hidden + self._call(self._mlp, self._call(self._starts[1], hidden))
        return output

    def _call(self, path: str, *args: Any, **kwargs: Any) -> Any:
        return self.layer.get_submodule(path)(*args, **kwargs)  # found anew, since the user may wrap it at any time


class IndependentStreamParts(LayerParts):
    """A layer with several residual streams, `[B, n, streams, hidden size]`, each of which adds a branch's output.

    `branch_starts` names the two hyper-connections, whose last result is their branch's input.
    """

    @override
    def before(self, hidden: Tensor) -> Sequence[Tensor]:
        return self._enter(self._starts[0], "input_layernorm", hidden)

    @override
    def after(self, hidden: Tensor, mixed: Tensor, carried: Sequence[Tensor], arguments: Mapping[str, Any]) -> Tensor:
        hidden = self._add(hidden, mixed, *carried)
        del mixed  # to free it before the MLP
        normed, *weights = self._enter(self._starts[1], "post_attention_layernorm", hidden)
        output = self._run_mlp(normed, arguments)
        del normed
        return self._add(hidden, output, *weights)

    def _enter(self, connection: str, norm: str, streams: Tensor) -> Sequence[Tensor]:
        *weights, collapsed = self._call(connection, streams)
        return [self._call(norm, collapsed), *weights]

    def _run_mlp(self, normed: Tensor, arguments: Mapping[str, Any]) -> Any:
        return self._call(self._mlp, normed)

    def _add(self, streams: Tensor, branch: Tensor, *weights: Tensor) -> Tensor:
        (shares,) = weights
        return (shares.float()[..., None] * branch.float()[:, :, None] + streams.float()).to(streams.dtype)


class MixedStreamParts(IndependentStreamParts):
    """A layer in which a matrix also mixes the streams."""

    @override
    def _add(self, streams: Tensor, branch: Tensor, *weights: Tensor) -> Tensor:
        shares, mixing = (each.to(streams.dtype) for each in weights)
        return shares[..., None] * branch[:, :, None] + torch.matmul(mixing.mT, streams)


class HashRoutedParts(MixedStreamParts):
    """DeepSeek-V4's layer, whose first routers look up the token ids."""

    @override
    def _run_mlp(self, normed: Tensor, arguments: Mapping[str, Any]) -> Any:
        return self._call(self._mlp, normed, input_ids=arguments["input_ids"])


class GatedStreamParts(IndependentStreamParts):
    """Qwen4's layer, whose streams lie side by side, `[B, n, streams * hidden size]`. Its connections have norms."""

    @override
    def _enter(self, connection: str, norm: str, streams: Tensor) -> Sequence[Tensor]:
        collapsed, _, shares = self._call(connection, streams)
        return [collapsed, shares]

    @override
    def _add(self, streams: Tensor, branch: Tensor, *weights: Tensor) -> Tensor:
        (shares,) = weights
        return streams + (shares[..., None] * branch[:, :, None]).flatten(2)
