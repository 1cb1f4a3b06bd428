"""What every spec must do: give the losses and gradients of transformers in one process, however its layers run.

Each registered type is tested, so a new built-in type needs only a tiny model in `tests.support.hf_models`.
"""

from typing import NamedTuple

import pytest
import torch
from peft import LoraConfig

from longshard.dtensor import init_mesh
from longshard.fully_shard import MixedPrecisionPolicy
from longshard.models import model_types, spec_of
from longshard.train.lora.adding import add_lora
from tests.support.hf_models import ADDED_BLOCKS, random_documents, tiny_model
from tests.support.ranks import on_ranks
from tests.support.stages import STAGES, check_stages, use_chunks_of

OWN_UNITS = MixedPrecisionPolicy(torch.float32)
"""As under bf16, the fp32 modules and parameters get FSDP units of their own, but the results stay exact."""
SETTINGS = {
    "llama": {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True},
    "mistral": {"num_key_value_heads": 1, "sliding_window": 11},
    "qwen2": {"num_key_value_heads": 6, "use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1},
    "qwen3": {"num_key_value_heads": 3, "use_sliding_window": True, "sliding_window": 4, "max_window_layers": 2},
    "qwen3_moe": {"norm_topk_prob": True, "use_sliding_window": True, "sliding_window": 13},
    "qwen3_moe with blocks": ADDED_BLOCKS,
}
MODELS = [*model_types(), "qwen3_moe with blocks"]


class Way(NamedTuple):
    """One way to run the layers. `ep` applies to the types that have experts."""

    ranks: int
    mesh: dict
    options: dict
    stages: list = STAGES
    ep: int = 1
    lora: bool = False


CHECKPOINTED = {"activation_checkpointing": True, "mp_policy": OWN_UNITS}
WAYS = {
    "refetching": Way(3, {"cp": 3}, {"refetch_keys": True}),
    "chunks": Way(2, {"cp": 2}, CHECKPOINTED, ["dense", "sparse"]),
    "checkpoints": Way(2, {"cp": 1}, CHECKPOINTED, ["dense", "sparse"], ep=2, lora=True),
    "one rank": Way(1, {}, {}),
    "offloaded chunks": Way(2, {"cp": 2}, {"offload_activations": True, "mp_policy": OWN_UNITS}, ep=2),
    "replicas": Way(4, {"cp": 2, "dp_replicate": 2}, {"checkpointing": {"use_reentrant": True}}, ep=2),
    "data ranks": Way(4, {"cp": 2}, {}, ep=4),
}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(
    ("way", "ranks"),
    [pytest.param(name, way.ranks, marks=() if name == "chunks" else pytest.mark.slow) for name, way in WAYS.items()],
)
@on_ranks()
def test_gradients_match(name, way, ranks):
    if "chunks" in way:
        use_chunks_of(7)
    _, mesh, options, stages, ep, lora = WAYS[way]
    model = tiny_model(name.split()[0], **SETTINGS.get(name, {}))
    if lora:
        add_lora(model, LoraConfig(r=3, init_lora_weights=False))
    ep = ep if spec_of(model.config).moes(model) else 1
    # Some documents are shorter than top-k, a window or a group of entries, and one is much longer.
    check_stages(model, init_mesh(**mesh), random_documents([35, 1, 4, 17, 2]), stages, ep=ep, **options)


@pytest.mark.parametrize("model_type", model_types())
def test_every_layer_has_parts(model_type):
    spec = spec_of((model := tiny_model(model_type)).config)
    assert all(spec.parts(layer.module) is not None for layer in spec.layers(model))
