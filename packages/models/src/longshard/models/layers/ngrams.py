"""Qwen4's n-gram embeddings, which a layer adds to its input. They mix each token with the few before it."""

from collections.abc import Callable
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

Convolve = Callable[[Tensor, Tensor, int], Tensor]
"""Convolves `[B, S, C]` causally within each document, given a weight `[C, width]` and a dilation."""


class NGrams(NamedTuple):
    """The steps of transformers' module, around the two that reach other ranks: the lookup, and the convolution."""

    module: nn.Module

    @property
    def table(self) -> nn.Embedding:
        """The embeddings of all hashes."""
        return cast(nn.Embedding, self._hashing.ngram_embedding)

    @property
    def order(self) -> int:
        """The number of tokens in the longest n-gram."""
        return cast(int, self._hashing.ngram_size)

    @property
    def lookups(self) -> int:
        """The number of the table's rows that a token reads."""
        return cast(int, self._hashing.ngram_heads)

    @property
    def _hashing(self) -> Any:
        return self.module.ple_embedding

    def rows(self, history: Tensor) -> Tensor:
        """Hash each token's n-grams.

        Args:
            history: `[B, S, order]`: each token's id and those before it, the latest first, and -1 before its document.

        Returns:
            Rows of the table, `[B, S, lookups]`.
        """
        hashing, (own, earlier) = self._hashing, history.tensor_split([1], 2)
        has_ended = ((earlier < 0) | (earlier == hashing.eos_token_id)).cumsum(2) > 0
        terms = torch.cat([own, earlier.masked_fill(has_ended, hashing.eos_token_id)], 2) * hashing.layer_multipliers
        hashes = [terms[..., 0]]
        for term in terms.unbind(2)[1:]:
            hashes.append(hashes[-1] ^ term)
        by_head = torch.stack(hashes[1:], 2).repeat_interleave(hashing.heads_per_ngram, 2)
        return cast(Tensor, by_head % hashing.ngram_heads_vocab_sizes + hashing.ngram_heads_offsets)

    def added(self, hidden: Tensor, embeddings: Tensor, convolve: Convolve) -> Tensor:
        """Compute what the layer adds to its input, `[B, S, streams * hidden size]`, from the rows `[B, S, width]`."""
        module = cast(Any, self.module)
        streams = module.hc_count, module.hidden_size
        key = module.norm_key(module.key_proj(embeddings))
        match = (key * module.norm_query(hidden)).unflatten(2, streams).sum(3, keepdim=True) * module.hidden_size**-0.5
        gate = (match.abs().clamp_min(1e-6).sqrt() * match.sign()).sigmoid()
        gated = (gate * module.value_proj(embeddings)[:, :, None]).flatten(2)
        convolution = module.conv1d
        convolved = convolve(module.norm_conv(gated), convolution.weight[:, 0], convolution.dilation[0])
        return cast(Tensor, gated + silu(convolved))
