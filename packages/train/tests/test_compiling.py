"""Compiled layers."""

from functools import partial

import pytest
import torch
from peft import LoraConfig

from longshard.dtensor import init_mesh
from longshard.fully_shard import MixedPrecisionPolicy
from longshard.train import parallel_state, parallelize, shard_batch
from longshard.train.lora.adding import add_lora
from tests.support.compare import assert_same_gradients
from tests.support.compressed_models import TWO_LAYERS
from tests.support.hf_models import one_process, packed, random_documents, tiny_model
from tests.support.ranks import on_ranks
from tests.support.stages import use_chunks_of


def compile_layers(model):
    for layer in model.model.layers:
        layer.compile(backend="aot_eager")


def graphs_after_each(batches, model, mesh, prepare=compile_layers, **options):
    """Check a step on each batch, and return how many graphs have been compiled after each."""
    batches = [random_documents(lengths) for lengths in batches]
    expected, graphs = [one_process(model, documents, "sparse", 5, 5) for documents in batches], []
    prepare(parallelize(model, mesh, mp_policy=MixedPrecisionPolicy(torch.float32), **options))
    for documents, wanted in zip(batches, expected, strict=True):
        model.zero_grad()
        (5 * model(**shard_batch(packed(documents), mesh)).loss).backward()
        assert_same_gradients(model, wanted.gradients)
        graphs.append(torch._dynamo.utils.counters["stats"]["unique_graphs"])
    return graphs


@on_ranks(1)
def test_checkpointed_layers_compile_once_for_all_lengths_and_layers():
    model, deeper = (tiny_model("llama", num_hidden_layers=layers) for layers in (2, 4))
    # The first length is also the hidden size.
    graphs = partial(graphs_after_each, mesh=init_mesh(), activation_checkpointing=True)
    first, *later = graphs([[24], [31, 5], [9]], model) + graphs([[20]], deeper)
    assert later == [first] * 3 != [0] * 3
    seen = []
    model.model.layers[1].mlp.register_forward_hook(lambda *call: seen.append(call[2]))
    model(**shard_batch(packed(random_documents([9])), parallel_state(model).mesh))
    assert len(seen) == 1, "a hook that is added later must run too"


@on_ranks(1)
def test_a_dense_layer_beside_experts_is_recomputed_by_its_own_graphs():
    model = tiny_model("deepseek_v32", num_hidden_layers=2)
    first, second = graphs_after_each([[21], [30]], model, init_mesh(), activation_checkpointing=True)
    assert first == second > 0


@pytest.mark.slow
@pytest.mark.parametrize(("model_type", "changes"), [("glm_moe_dsa", {}), ("deepseek_v4", TWO_LAYERS)])
@on_ranks(1)
def test_chunks_with_lora_and_experts_compile_once_for_all_lengths(model_type, changes):
    use_chunks_of(9)
    add_lora(model := tiny_model(model_type, **changes), LoraConfig(r=3, init_lora_weights=False))
    first, *later = graphs_after_each([[23, 2], [31], [40, 7]], model, init_mesh(), activation_checkpointing=True)
    assert later == [first, first] != [0, 0]


@pytest.mark.slow
@on_ranks(1)
def test_the_option_compiles_with_inductor():
    model = tiny_model("qwen3", num_hidden_layers=1)
    first, second = graphs_after_each([[21], [30]], model, init_mesh(), lambda _: None, compile=True)
    assert first == second > 0
