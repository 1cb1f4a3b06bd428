"""A model whose context YaRN has extended trains, and is exported, as transformers computes it."""

import inspect
import json

import pytest
import torch
from peft import LoraConfig, PeftModel
from transformers import AutoConfig, AutoModelForCausalLM

from longshard.dtensor import init_mesh
from longshard.models import from_pretrained
from longshard.models.files.weight_files import WeightFiles
from longshard.models.generation.inference import load_indexers
from longshard.train import export_adapter, export_pretrained, load_pretrained, parallelize, shard_batch, unshard
from tests.support.compare import assert_near, assert_same_gradients, relative_error
from tests.support.dense_models import save_converted
from tests.support.hf_models import (
    GATED_TYPES,
    GROUPED_TYPES,
    LATENT_TYPES,
    one_process,
    packed,
    random_documents,
    tiny_model,
)
from tests.support.ranks import on_ranks
from tests.support.released_models import TINY, save_release

SHORT = {"max_position_embeddings": 12}
OLDER_KEYS = {"type": "yarn", "factor": 2, "original_max_position_embeddings": 6, "mscale": 0.7, "mscale_all_dim": 1.0}
DOCUMENTS = random_documents([41])


@pytest.fixture(params=[*LATENT_TYPES, *GATED_TYPES, *GROUPED_TYPES, "deepseek_v4", "V3.2's release", "V4's release"])
def source(request, tmp_path):
    """A model of 12 positions. The last two have YaRN already, in the keys of transformers 4."""
    if (name := request.param) == "V4's release":
        save_release(
            tmp_path / "source", rope_scaling=TINY["rope_scaling"] | OLDER_KEYS, compress_rope_theta=99, **SHORT
        )
    elif name in GROUPED_TYPES:
        return save_converted(tmp_path, name, SHORT, index_heads=16, index_dim=8)
    elif name == "V3.2's release":
        tiny_model(**SHORT).save_pretrained(tmp_path / "source")
        settings = json.loads((file := tmp_path / "source/config.json").read_text())
        older = {"rope_scaling": OLDER_KEYS, "rope_theta": settings.pop("rope_parameters")["rope_theta"]}
        file.write_text(json.dumps(settings | older))
    else:
        tiny_model(name, **SHORT).save_pretrained(tmp_path / "source")
    return tmp_path / "source"


def logits_of(model):
    with torch.no_grad():
        return model(DOCUMENTS[0]["input_ids"][None], use_cache=False).logits


def trained_logits(model, mesh):
    with torch.no_grad():
        micro = shard_batch({"input_ids": DOCUMENTS[0]["input_ids"][None]}, mesh)
        return unshard(model(**micro).logits, micro)


@on_ranks(2)
def test_transformers_gives_the_export_the_logits_and_the_gradients_that_were_trained(tmp_path, source):
    mesh = init_mesh(cp=2)
    model = load_pretrained(source, mesh, extend_context=48)
    export_pretrained(model, tmp_path / "out")
    exported = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert exported.config.max_position_embeddings == 48
    if (source / "indexer").exists():
        load_indexers(exported, WeightFiles(tmp_path / "out"))
    expected = one_process(exported.train(), DOCUMENTS, "sparse")
    model(**shard_batch(packed(DOCUMENTS), mesh)).loss.backward()
    assert_same_gradients(model, expected.gradients)
    logits = trained_logits(model, mesh)
    assert_near(logits, logits_of(from_pretrained(tmp_path / "out")))
    assert relative_error(logits, trained_logits(load_pretrained(source, mesh), mesh)) > 1e-2


@pytest.fixture
def dense(tmp_path):
    return save_converted(tmp_path, "qwen3", SHORT).with_name("dense")


@on_ranks(1)
def test_an_adapter_comes_with_the_config_that_its_base_model_needs(tmp_path, dense):
    mesh, lora = init_mesh(), LoraConfig(r=2, init_lora_weights=False)
    export_adapter(model := load_pretrained(dense, mesh, stage="base", lora=lora, extend_context=48), tmp_path / "out")
    base = AutoModelForCausalLM.from_pretrained(dense, config=AutoConfig.from_pretrained(tmp_path / "out/base_config"))
    assert_near(logits_of(PeftModel.from_pretrained(base, tmp_path / "out")), trained_logits(model, mesh))


@pytest.mark.parametrize("positions", [None, 48])
@on_ranks(1)
def test_an_adapter_names_its_base_model_only_if_that_computes_what_was_trained(tmp_path, dense, positions):
    model = load_pretrained(dense, init_mesh(), stage="base", lora=LoraConfig(r=2), extend_context=positions)
    export_adapter(model, tmp_path / "out")
    named = json.loads((tmp_path / "out/adapter_config.json").read_text())["base_model_name_or_path"]
    assert (named, (tmp_path / "out/base_config").exists()) == ((None, True) if positions else (str(dense), False))


def test_load_pretrained_takes_every_option_of_parallelize():
    own, passed = (inspect.signature(function).parameters for function in (load_pretrained, parallelize))
    assert all(own[name].default == option.default for name, option in passed.items() if name != "model")
