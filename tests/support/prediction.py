"""Multi-token prediction by its plain definition: transformers' model with one more layer, whose input is replaced."""

import copy
import json
import re
from dataclasses import replace

import torch
from safetensors.torch import save_file
from torch import nn
from torch.nn.functional import cross_entropy, pad

from longshard.models.reference.step import reference_step
from tests.support.compressed_models import HEAVY, SLIDING, SPARSE
from tests.support.hf_models import MINIMAX, stored_weights, tiny_model
from tests.support.hybrid_models import FULL, GLM, INDEXED, LINEAR, tiny_hybrid_model

_SHARING = {"indexer_types": ["full", "shared", "full"]}
_DEEPSEEK = {"": "model.layers.2.", "norm": "model.layers.2.shared_head.norm"}
_QWEN = {"": "mtp.layers.0.", "enorm": "mtp.pre_fc_norm_embedding", "hnorm": "mtp.pre_fc_norm_hidden"}
_QWEN3 = {"layer_types": [FULL, LINEAR, FULL]}, _QWEN | {"eh_proj": "mtp.fc", "norm": "mtp.norm"}
_QWEN4 = _QWEN | {"e_proj": "mtp.fc_embedding", "h_proj": "mtp.fc_hidden", "join": "mtp.hyper_connection_mixer"}
_IN_MINIMAX = {name: f"model.mtp.layers.0.{name}" for name in ("enorm", "hnorm", "eh_proj")}
TYPES = {
    "deepseek_v32": ({}, _DEEPSEEK),
    "glm_moe_dsa": (_SHARING, _DEEPSEEK),
    "deepseek_v4": ({"layer_types": [SLIDING, SPARSE, HEAVY, SLIDING]}, {"": "mtp.0.", "join": "mtp.0.hc_head"}),
    "hy_v4": (_SHARING, {"": "model.mtp_layers.0.", "norm": "model.mtp_layers.0.final_layernorm"}),
    MINIMAX: (
        {},
        _IN_MINIMAX | {"": "model.mtp.layers.0.transformer_layer.", "norm": "model.mtp.layers.0.final_layernorm"},
    ),
    "qwen3_next": _QWEN3,
    "qwen3_5_moe_text": _QWEN3,
    "qwen4_moe_text": ({"layer_types": [LINEAR, FULL, FULL], "ple_layer_ids": [1]}, _QWEN4),
    GLM: ({"layer_types": [LINEAR, INDEXED, INDEXED], "indexer_types": ["full"] * 3}, _DEEPSEEK),
}
"""For each type, the settings that make its last layer like a prediction layer, and where its release stores that."""


def longer_model(model_type, **changes):
    """Return a model whose last layer stands for the prediction layer. Its other modules are in `extra`."""
    build = tiny_hybrid_model if model_type.startswith("qwen3") else tiny_model
    model = build(model_type, **TYPES[model_type][0] | changes)
    decoder, width = model.model, model.config.hidden_size
    join = getattr(decoder, "hc_head" if model_type == "deepseek_v4" else "hyper_connection_mixer", None)
    norm = type(decoder.norm) if hasattr(decoder, "norm") else type(decoder.layers[-1].self_attn.q_norm)
    widths = {"enorm": width, "hnorm": width * getattr(model.config, "hc_count", 1)}
    widths |= {"norm": width} if hasattr(decoder, "norm") else {}
    extra = nn.ModuleDict({name: norm(size, eps=model.config.rms_norm_eps) for name, size in widths.items()})
    if join is None:
        extra["eh_proj"] = nn.Linear(2 * width, width, bias=False)
    else:
        extra.update({name: nn.Linear(width, width, bias=False) for name in ("e_proj", "h_proj")})
        extra["join"] = copy.deepcopy(join)
    if model_type in ("hy_v4", GLM):
        del decoder.layers[-1].attn_hc, decoder.layers[-1].ffn_hc
    for weight in extra.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    model.extra = extra
    return model


def save_with_prediction_layer(model, folder):
    """Write a `longer_model` as its release would be stored."""
    last, places = model.config.num_hidden_layers - 1, TYPES[model.config.model_type][1]
    model = copy.deepcopy(model)
    extra = model.extra.state_dict()
    del model.extra
    model.save_pretrained(folder)
    weights = {
        re.sub(rf"^(model\.)?(language_model\.)?layers\.{last}\.", places[""], key): each
        for key, each in stored_weights(folder).items()
    }
    for name, weight in extra.items():
        module, own = name.split(".", 1)
        weights[f"{places.get(module, places[''] + module)}.{own}".replace("hc_head.hc_", "hc_head_")] = weight
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    config |= {key: value[:last] for key, value in config.items() if key.endswith("_types") and value}
    (folder / "config.json").write_text(json.dumps(config | {"num_hidden_layers": last, "num_nextn_predict_layers": 1}))
    return folder


class WithLoss(torch.autograd.Function):
    """Passes a tensor on, whose backward then also differentiates a loss."""

    @staticmethod
    def forward(ctx, hidden, loss):
        ctx.one = torch.ones_like(loss)
        return hidden.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient, ctx.one


def plain_step(model, documents, stage, weight):
    """Return one process's `Outcome` under longshard's names, and the prediction layer's loss and accuracy."""
    model, sums, seen = copy.deepcopy(model), torch.zeros(2), {}
    decoder, extra, waiting = model.model, model.extra, list(documents)
    layer, count = decoder.layers[-1], sum(int((each["labels"][2:] >= 0).sum()) for each in documents)
    joins = [getattr(decoder, name) for name in ("hc_head", "hyper_connection_mixer", "norm") if hasattr(decoder, name)]
    own_forward = layer.forward

    def without_streams(hidden, *args, **kwargs):
        hidden = hidden + layer.self_attn(hidden_states=layer.input_layernorm(hidden), **kwargs)[0]
        return hidden + layer.mlp(layer.post_attention_layernorm(hidden)), None

    def predict(streams, *args, **kwargs):
        """Run in the last layer's place, and pass its input on unchanged."""
        document, hidden = waiting.pop(0), streams
        for join in joins:
            hidden = join(hidden)
        embeddings = extra.enorm(decoder.embed_tokens(pad(document["input_ids"][1:], (0, 1))[None]))
        if "join" in extra:
            each = extra.hnorm(streams).view(*hidden.shape[:2], -1, hidden.shape[2])
            mixed = (extra.h_proj(each) + extra.e_proj(embeddings)[:, :, None]).view_as(streams)
        else:
            mixed = extra.eh_proj(torch.cat([embeddings, extra.hnorm(hidden)], 2))
        is_plain = streams.ndim > mixed.ndim
        result = (without_streams if is_plain else own_forward)(mixed, *args, **kwargs)
        output = result[0] if isinstance(result, tuple) else result
        for name in ("join", "norm"):
            output = extra[name](output) if name in extra else output
        logits, labels = (output @ model.lm_head.weight.T)[0, :-2], document["labels"][2:]
        seen["loss"] = cross_entropy(logits, labels, reduction="sum") / max(1, count)
        sums.add_(torch.stack([seen["loss"].detach(), (logits.argmax(1) == labels).sum() / max(1, count)]))
        return (streams, *result[1:]) if isinstance(result, tuple) else streams

    layer.forward = predict
    model.lm_head.register_forward_pre_hook(lambda _, args: WithLoss.apply(args[0], weight * seen["loss"]))
    outcome = reference_step(model, documents, stage)[0]
    join = "hc_head" if hasattr(decoder, "hc_head") else "hyper_connection_mixer"
    renamings = {
        f"model.layers.{len(decoder.layers) - 1}.": "prediction.layer.",
        "extra.join": f"extra.{join}",
        "extra.": "prediction.",
    }
    gradients = outcome.gradients
    for old, new in renamings.items():
        gradients = {name.replace(old, new): gradient for name, gradient in gradients.items()}
    return replace(outcome, gradients=gradients), *sums
