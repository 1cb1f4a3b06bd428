"""Only `longshard.models` may know what a model calls its modules and settings."""

import ast
import re
from pathlib import Path

from transformers import PreTrainedConfig

from tests.support.hf_models import GATED_TYPES, GROUPED_TYPES, LATENT_TYPES, tiny_model

PACKAGES = Path(__file__).parents[1] / "packages"
# Plain words that longshard uses for things of its own, and the settings that every tokenizer has too.
ORDINARY = {"model", "layers", "mlp", "norm", "gate", "experts", "indexer", "weight", "bias", "head_dim"}
ORDINARY |= {"scale", "sinks", "base"}
ORDINARY |= {"use_cache", "bos_token_id", "eos_token_id", "pad_token_id"}
# transformers' interface for experts gives these names to every type.
OF_EXPERTS = {"gate_up_proj", "down_proj", "num_experts"}
# TRL's configs and trainers have a setting of their own by this name.
OF_TRL = {"router_aux_loss_coef"}


def names_in_models():
    names = set()
    for model in map(tiny_model, LATENT_TYPES + GATED_TYPES + GROUPED_TYPES):
        tensors = [*model.state_dict(), *dict(model.named_buffers())]
        names |= {part for name in tensors for part in name.split(".") if not part.isdigit()}
        names |= {*model.config.to_dict(), *model.config.attribute_map}
    return names - set(PreTrainedConfig().to_dict()) - ORDINARY


def names_used(source):
    """The attributes that a source reads, and the names in its strings. Sentences, such as messages, do not count."""
    nodes = list(ast.walk(ast.parse(source)))
    texts = [node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)]
    strings = [text for text in texts if " " not in text]
    attributes = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    return attributes | {word for string in strings for word in re.findall(r"model\.layers|\w+", string)}


def test_no_other_package_names_a_models_attributes():
    forbidden = names_in_models() | {"model.layers"}
    planted = 'layer.self_attn, config.index_topk, get("lm_head.weight"), "model.layers.0"'
    assert names_used(planted) & forbidden == {"self_attn", "index_topk", "lm_head", "model.layers"}
    allowed = {"models": forbidden, "moe": OF_EXPERTS, "integrations": OF_TRL}
    found = {
        str(path.relative_to(PACKAGES)): names
        for package in PACKAGES.iterdir()
        for path in package.glob("src/**/*.py")
        if (names := names_used(path.read_text()) & (forbidden - allowed.get(package.name, set())))
    }
    assert not found
