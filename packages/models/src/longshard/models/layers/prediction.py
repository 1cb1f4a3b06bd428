"""The layer for multi-token prediction, which servers draft tokens with, and which transformers' models leave out.

It follows section 2.2 of the DeepSeek-V3 report, and vLLM where the types differ from that. At each position it takes
the model's last hidden state and the embedding of the next token, runs one more decoder layer, and predicts the token
after the next with the model's own head.
"""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, cast

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig
from transformers.modeling_layers import GradientCheckpointingLayer

PREDICTION = "prediction"
"""The name of the `PredictionLayer` in a causal LM."""


@dataclass(frozen=True, kw_only=True)
class PredictionLayout:
    """Describes a type's layer for multi-token prediction."""

    stored_prefixes: Mapping[str, str]
    """Maps how a name inside `PredictionLayer` begins to how its key in the safetensors files does. `{layer}` stands
    for the prefix that one more decoder layer would have, and `{decoder}` for that without `layers.<number>.`."""
    layer_settings: Mapping[str, str] = field(default_factory=dict)
    """Its entry in those of the config's lists by layer in which it is not like the last layer."""
    join: str | None = None
    """If it takes all the residual streams, the name of the decoder's module that joins them. It has such a one too."""
    is_plain: bool = False
    """Whether its decoder layer lacks the hyper-connections that the others have."""


def stored_under(prefix: str, **others: str) -> dict[str, str]:
    """Return `stored_prefixes` for modules that all lie under one prefix. `others` are those with other names there."""
    names = {"layer": "", "enorm": "enorm.", "hnorm": "hnorm.", "eh_proj": "eh_proj."} | others
    return {f"{name}.": prefix + stored for name, stored in names.items()}


DEEPSEEK_PREDICTION = PredictionLayout(
    stored_prefixes=stored_under("{layer}", norm="shared_head.norm."),
    layer_settings={"indexer_types": "full", "mlp_layer_types": "sparse"},
)


class PlainLayer(GradientCheckpointingLayer):
    """A decoder layer's norms, attention and MLP, with one residual stream. It runs only through its `LayerParts`."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        for name in ("input_layernorm", "self_attn", "post_attention_layernorm", "mlp"):
            self.add_module(name, layer.get_submodule(name))


class PredictionLayer(nn.Module):
    """The layer's modules. Its weights are not initialized for training, so they must be loaded.

    Args:
        layout: What is particular to the type.
        config: The model's config.
        decoder: The model's decoder, whose modules show which classes to use.
        last_layer: Its last layer.
    """

    def __init__(
        self, layout: PredictionLayout, config: PreTrainedConfig, decoder: nn.Module, last_layer: nn.Module
    ) -> None:
        super().__init__()
        self._join, self._width = layout.join, config.hidden_size
        width, eps = config.hidden_size, config.rms_norm_eps
        norms = (each for each in decoder.modules() if type(each).__name__.endswith("RMSNorm"))
        norm: Any = next(type(each) for each in norms if hasattr(each, "weight"))
        # Qwen4's streams lie side by side, and one norm spans them all.
        self.enorm, self.hnorm = norm(width, eps=eps), norm(width * getattr(config, "hc_count", 1), eps=eps)
        if layout.join is None:
            self.eh_proj = nn.Linear(2 * width, width, bias=False)
        else:
            self.e_proj, self.h_proj = (nn.Linear(width, width, bias=False) for _ in range(2))
            self.add_module(layout.join, copy.deepcopy(decoder.get_submodule(layout.join)))
        layer = type(last_layer)(_with_one_more_layer(config, layout.layer_settings), config.num_hidden_layers)
        self.layer = PlainLayer(layer) if layout.is_plain else layer
        self.norm = norm(width, eps=eps) if "norm." in layout.stored_prefixes else nn.Identity()

    def forward(self, hidden: Tensor, streams: Tensor, embeddings: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor]:
        """Compute the hidden states from which the head predicts each token's second successor.

        Args:
            hidden: The decoder's output, `[B, S, hidden size]`.
            streams: The output of its last layer.
            embeddings: Those of each token's successor, `[B, S, hidden size]`.
            *args: The arguments that the decoder has given its last layer, after the hidden states.
            **kwargs: Its keyword arguments.

        Returns:
            A tuple, like a decoder's, with one tensor `[B, S, hidden size]`.
        """
        if self._join is None:
            mixed = self.eh_proj(torch.cat([self.enorm(embeddings), self.hnorm(hidden)], -1))
        else:
            each_stream = self.hnorm(streams).view(*streams.shape[:2], -1, self._width)
            mixed = (self.h_proj(each_stream) + self.e_proj(self.enorm(embeddings))[:, :, None]).view(streams.shape)
        result = self.layer(mixed.to(hidden.dtype), *args, **kwargs)
        output = result[0] if isinstance(result, tuple) else result
        return (self.norm(output if self._join is None else self.get_submodule(self._join)(output)),)


def prediction_layer_of(model: nn.Module) -> PredictionLayer | None:
    """Return a causal LM's layer for multi-token prediction, if it was built with one."""
    return cast(PredictionLayer | None, getattr(model, PREDICTION, None))


def _with_one_more_layer(config: PreTrainedConfig, settings: Mapping[str, str]) -> PreTrainedConfig:
    longer = copy.copy(config)
    for name, value in vars(config).items():
        if name.endswith("_types") and isinstance(value, list):
            vars(longer)[name] = [*value[: config.num_hidden_layers], settings.get(name, value[-1])]
    longer.num_hidden_layers += 1
    return longer
