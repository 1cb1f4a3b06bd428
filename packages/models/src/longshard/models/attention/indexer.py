"""DeepSeek's indexer, for attention that was trained without one and has no query latent to feed it."""

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from ..rope import Angles, rotate_halves
from .block_indexer import BlockIndexer
from .pool_indexer import PoolIndexer

INPUT_LENGTH = 24.0
"""The L2 norm that each token's input is rescaled to. The gains of the layers' norms differ over 100-fold in some
models, while Adam's steps do not, so without this no single learning rate would suit all layers."""


class Indexer(nn.Module):
    """Scores key `t` for query `s` as `sum over heads of weight[s] * relu(query[s] . key[t])`.

    Its methods take `hidden`, attention's input `[B, S, hidden size]`, and the model's own rotary `angles`. Their
    results are the operands of `longshard.kernels.lightning_indexer`.
    """

    def __init__(self, config: PreTrainedConfig, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__()
        self.n_heads: int = config.index_n_heads
        self.head_dim: int = config.index_head_dim
        hidden, at_least_fp32 = config.hidden_size, torch.promote_types(dtype, torch.float32)
        self.wq = nn.Linear(hidden, self.n_heads * self.head_dim, bias=False, device=device, dtype=dtype)
        self.wk = nn.Linear(hidden, self.head_dim, bias=False, device=device, dtype=dtype)
        self.k_norm = nn.LayerNorm(self.head_dim, eps=1e-6, device=device, dtype=dtype)
        # Unlike DeepSeek's, this projection has a bias, so that the head weights can start out positive.
        self.weights_proj = nn.Linear(hidden, self.n_heads, device=device, dtype=at_least_fp32)

    def key(self, hidden: Tensor, angles: Angles) -> Tensor:
        """Return the one key head, `[B, S, 1, head_dim]`."""
        return self._rotate(self.k_norm(self.wk(hidden))[:, :, None], angles)

    def query(self, hidden: Tensor, angles: Angles) -> tuple[Tensor, Tensor]:
        """Return the queries `[B, S, n_heads, head_dim]`, and the head weights `[B, S, n_heads]` in fp32."""
        query = self._rotate(self.wq(hidden).unflatten(2, (self.n_heads, -1)), angles)
        upcast = hidden.to(torch.promote_types(hidden.dtype, torch.float32))
        rescale = INPUT_LENGTH / torch.linalg.vector_norm(upcast, dim=2, keepdim=True).clamp_min(1e-6)
        # The input is flattened, because a 3-D input and a bias give a view as the result, which FSDP2 warns about.
        inputs = (upcast * rescale).to(self.weights_proj.weight.dtype).flatten(0, 1)
        weights = self.weights_proj(inputs).unflatten(0, hidden.shape[:2])
        # A positive factor commutes with the ReLU. So the weights also carry the queries' rescaling, which saves a
        # copy.
        return query, weights * (rescale * (self.n_heads * self.head_dim) ** -0.5)

    def _rotate(self, heads: Tensor, angles: Angles) -> Tensor:
        cos, sin = angles
        if cos.shape[-1] != self.head_dim:
            channels = frequencies(self.head_dim, cos.shape[-1], cos.device).repeat(2)
            angles = cos[..., channels], sin[..., channels]
        return rotate_halves(heads, angles)


def frequencies(index_dim: int, head_dim: int, device: torch.device | None = None) -> Tensor:
    """Choose one of attention's rotary frequencies for each pair of the indexer's channels, spread evenly over all."""
    return torch.arange(index_dim // 2, device=device) * head_dim // index_dim


def has_added_indexers(config: PreTrainedConfig) -> bool:
    """Whether the model's indexers came from `convert`. They are not pretrained, so they train in full under LoRA."""
    return bool(getattr(config, "added_indexers", False))


def add_indexers(model: PreTrainedModel) -> None:
    """Add randomly initialized indexers to the layers that lack one, if the model's config asks for them."""
    kind: type[nn.Module] = BlockIndexer if hasattr(model.config, "index_block_size") else Indexer
    kind = PoolIndexer if hasattr(model.config, "index_pool_size") else kind
    for name, attention in list(model.named_modules()) if has_added_indexers(model.config) else ():
        if name.endswith(".self_attn") and not hasattr(attention, "indexer"):
            # The model's dtype is its embedding's. Attention's own weights may be quantized.
            attention.indexer = kind(model.config, next(attention.parameters()).device, model.dtype)
