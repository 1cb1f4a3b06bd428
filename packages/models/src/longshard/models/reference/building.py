"""Build the reference model: in fp32, on the host, and with the same weights in every process."""

import copy
import math
from pathlib import Path

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from ..attention.indexer import add_indexers
from ..attention.linear import LINEAR
from ..causal_lm import causal_lm
from ..configs.reading import load_with_transformers
from ..files.weight_files import WeightFiles
from ..generation.inference import load_indexers
from ..registry import spec_of

_EXPERTS, _VOCABULARY = 8, 1024


def load_reference(folder: Path) -> PreTrainedModel:
    """Load a model with transformers' own loader, and give it the indexers from its subfolder, if it has one."""
    model: PreTrainedModel = load_with_transformers(folder, dtype=torch.float32, use_safetensors=True)
    if spec_of(model.config).stores_indexers_apart:
        load_indexers(model, WeightFiles(folder))
    return model


def random_reference(config: PreTrainedConfig, seed: int) -> PreTrainedModel:
    """Build a model with random weights. transformers' initialization would hide faults behind uniform attention."""
    model = causal_lm(copy.deepcopy(config), torch.float32)
    add_indexers(model)
    generator, sizes = torch.Generator().manual_seed(seed), (spec := spec_of(config)).sizes(config)
    for name, tensor in model.state_dict().items():
        if name.rpartition(".")[2] == spec.routing_table:  # different experts for each token id
            tensor.copy_(torch.rand(len(tensor), sizes.experts, generator=generator).argsort(1)[:, : tensor.shape[1]])
        elif not tensor.is_floating_point():  # the constants of the n-grams' hashes
            continue
        elif name.endswith(".dt_bias"):  # a state lasts for hundreds of tokens, so that a lost one shows
            tensor.uniform_(-8, -6, generator=generator)
        # A sink gets about as much probability as all of its head's keys together.
        elif name.endswith(".sinks"):
            tensor.normal_(math.log(sizes.topk + sizes.window), 1, generator=generator)
        elif tensor.ndim > 1:
            tensor.normal_(0, tensor.shape[-1] ** -0.5, generator=generator)
        else:  # No norm is the identity, and no bias is zero. A norm whose weight starts at 0 adds 1 to it.
            tensor.normal_(float(name.endswith("weight") and bool(tensor.any())), 0.1, generator=generator)
    return model


def shrink_config(config: PreTrainedConfig, ep: int) -> PreTrainedConfig:
    """Shrink a config to a layer of each kind, a few experts, and small vocabularies of tokens and n-grams.

    Args:
        config: The model's config, which is left as it is.
        ep: The number of ranks that the experts will be split over.

    Returns:
        A config with the same heads, widths, RoPE and top-k.
    """
    sizes, shares = spec_of(config).sizes(config), "shared" in getattr(config, "indexer_types", ())
    kinds = {name: [*dict.fromkeys(getattr(config, name, None) or ())] for name in ("layer_types", "mlp_layer_types")}
    # A layer that shares a selection gets two indexers before it, so that taking the wrong one would show.
    layers = min(sizes.layers, max(3 if shares else 2, *map(len, kinds.values())))
    has_dense_mlps = getattr(config, "mlp_only_layers", None) or getattr(config, "decoder_sparse_step", 1) > 1
    changes: dict[str, object] = {
        "num_hidden_layers": layers,
        **{name: each + each[-1:] * (layers - len(each)) for name, each in kinds.items()},
        "indexer_types": ["full"] * (layers - shares) + ["shared"] * shares,
        "mlp_only_layers": [0] if has_dense_mlps else [],
        "decoder_sparse_step": 1,
        "vocab_size": min(sizes.vocabulary, _VOCABULARY),
        **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id")),
    }
    if getattr(config, "ple_layer_ids", None):
        changes |= {"ple_layer_ids": [kinds["layer_types"].index(LINEAR) + 1], "eos_token_id": 0}
        changes["ngram_vocab_size_base"] = min(config.ngram_vocab_size_base, _VOCABULARY)
    if sizes.experts > (experts := math.lcm(_EXPERTS, ep)):
        changes |= {"n_routed_experts": experts, "num_experts": experts, "topk_group": 1}
        changes["n_group"] = min(getattr(config, "n_group", None) or 1, 2)
        changes["num_experts_per_tok"] = min(sizes.experts_per_token, 2)
    shrunk = copy.deepcopy(config)
    shrunk.update({name: value for name, value in changes.items() if getattr(config, name, None) is not None})
    return shrunk
