"""Heads that a model has beside its language-model head, for values or rewards. Its config lists them."""

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

SCORE_HEAD = "score"
"""The head whose results a parallelized model returns. transformers' classifiers have theirs under this name."""
_SETTING = "added_heads"


def added_heads(config: PreTrainedConfig) -> dict[str, dict[str, int]]:
    """Return the arguments of each head's `nn.Linear` after the first, by the head's name."""
    return getattr(config, _SETTING, None) or {}


def set_added_heads(config: PreTrainedConfig, heads: dict[str, dict[str, int]]) -> None:
    """List these heads in a config. Without any, it does not mention them."""
    vars(config).pop(_SETTING, None)
    vars(config).update({_SETTING: heads} if heads else {})


def note_added_heads(model: PreTrainedModel, head: nn.Module) -> None:
    """List in the config the linear layers that the user has put on a model beside `head`, so that an export loads."""
    children = (
        (name, getattr(each, "original_module", each)) for name, each in model.named_children() if each is not head
    )
    found = {
        name: {"out_features": each.out_features, "bias": each.bias is not None}
        for name, each in children
        if isinstance(each, nn.Linear) and each.in_features == model.config.hidden_size
    }
    set_added_heads(model.config, found)


def build_added_heads(model: PreTrainedModel, dtype: torch.dtype) -> None:
    """Give a model on the meta device the heads that its config lists."""
    for name, sizes in added_heads(model.config).items():
        outputs, has_bias = sizes["out_features"], bool(sizes["bias"])
        model.add_module(name, nn.Linear(model.config.hidden_size, outputs, has_bias, device="meta", dtype=dtype))
