"""A causal LM for the text models that transformers has only inside a multimodal model."""

from typing import Any, ClassVar, cast

import torch
from torch import Tensor, nn
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_MAPPING,
    AutoModel,
    AutoModelForCausalLM,
    Cache,
    GenerationMixin,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.modeling_outputs import CausalLMOutputWithPast

from .transformers_private import follow_implementations, model_from_config


class TextModelForCausalLM(PreTrainedModel, GenerationMixin):
    """transformers' text model and a head, under the names that most causal LMs have."""

    base_model_prefix = "model"
    supports_gradient_checkpointing = True
    _tied_weights_keys: ClassVar[dict[str, str]] = {"lm_head.weight": "model.embed_tokens.weight"}  # type: ignore[misc]

    def __init__(self, config: PreTrainedConfig) -> None:
        follow_implementations(self, cast(type[PreTrainedModel], MODEL_MAPPING[type(config)]))
        super().__init__(config)
        self.model = AutoModel.from_config(config)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.post_init()  # type: ignore[no-untyped-call]

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        **kwargs: Any,
    ) -> CausalLMOutputWithPast:
        """Take the arguments of transformers' causal LMs, and return what they do."""
        inputs = {"attention_mask": attention_mask, "position_ids": position_ids, "inputs_embeds": inputs_embeds}
        decoded = self.model(input_ids, cache=cache, use_cache=use_cache, **inputs, **kwargs)
        kept = slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep
        logits = self.lm_head(decoded.last_hidden_state[:, kept].to(self.lm_head.weight.dtype))
        loss = None if labels is None else self.loss_function(logits, labels, self.config.vocab_size, **kwargs)
        return CausalLMOutputWithPast(loss, logits, decoded.cache, decoded.hidden_states, decoded.attentions)


def has_causal_lm(config: PreTrainedConfig) -> bool:
    """Whether transformers has a causal LM for this config."""
    return type(config) in MODEL_FOR_CAUSAL_LM_MAPPING


def causal_lm(config: PreTrainedConfig, dtype: torch.dtype | None = None) -> PreTrainedModel:
    """Build a causal LM with transformers' first weights. The default dtype is the config's."""
    options = {} if dtype is None else {"dtype": dtype}
    if has_causal_lm(config):
        return AutoModelForCausalLM.from_config(config, trust_remote_code=False, **options)  # type: ignore[no-any-return]
    return model_from_config(TextModelForCausalLM, config, **options)
