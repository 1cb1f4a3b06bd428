"""The hybrids' released folders, and their n-gram tables. The conformance suite has their gradients."""

import json
import re
from copy import deepcopy

import pytest
import torch
import torch.distributed as dist
from peft import LoraConfig, PeftModel

from longshard.dtensor import UserError, init_mesh
from longshard.fully_shard import CPUOffloadPolicy, clip_grad_norm_, local_part
from longshard.models import convert, from_pretrained
from longshard.train import (
    export_adapter,
    export_pretrained,
    indexer_recall,
    load_pretrained,
    parallelize,
    shard_batch,
    unshard,
)
from longshard.train.options import BF16
from tests.support.compare import assert_near, relative_error, whole
from tests.support.events import dispatched
from tests.support.hf_models import (
    HY_VL,
    one_process,
    packed,
    random_documents,
    stored_weights,
    tiny_model,
    tiny_settings,
)
from tests.support.hybrid_models import GLM, HYBRID_TYPES, hybrid_settings, load_release, save_release
from tests.support.ranks import on_first_rank, on_ranks

IDS = torch.randint(61, (1, 37), generator=torch.Generator().manual_seed(0))
NGRAMS, TABLE = "qwen4_exp_text", "model.layers.0.ple.ple_embedding.ngram_embedding.weight"


def saved(folder, model_type, **changes):
    settings = tiny_settings(HY_VL) if model_type == HY_VL else hybrid_settings(model_type)
    on_first_rank(save_release, folder, model_type, settings | changes)
    return folder


def train_a_step(model, mesh):
    model(**shard_batch({"input_ids": IDS, "labels": IDS}, mesh)).loss.backward()
    torch.optim.SGD(model.parameters(), 0.02).step()


@torch.no_grad()
def logits_of(model, mesh):
    micro = shard_batch({"input_ids": IDS}, mesh)
    return unshard(model(**micro).logits, micro)


def load(folder, mesh, model_type, **options):
    is_dense = model_type.startswith(("qwen3", "kimi"))
    return load_pretrained(folder, mesh, stage="base" if is_dense else "sparse", **options)


@pytest.mark.parametrize(
    ("model_type", "tied"),
    [(NGRAMS, False), ("qwen3_5_text", True), *((each, False) for each in [*HYBRID_TYPES, HY_VL] if each != NGRAMS)],
)
@on_ranks(2)
def test_an_export_differs_from_the_release_only_in_the_text_models_values(tmp_path, model_type, tied):
    source, export, mesh = (
        saved(tmp_path / "source", model_type, tie_word_embeddings=tied),
        tmp_path / "out",
        init_mesh(cp=2),
    )
    model = load(source, mesh, model_type)
    assert_near(logits_of(model, mesh), load_release(source)(IDS).logits)
    train_a_step(model, mesh)
    export_pretrained(model, export)
    assert_near(load_release(export)(IDS).logits, logits_of(model, mesh))

    # transformers saves Kimi's dense MLP under the experts' prefix, and the release does not.
    before = {re.sub(r"block_sparse_moe(?=\.\w+_proj)", "mlp", key): w for key, w in stored_weights(source).items()}
    after = stored_weights(export)
    assert {key: each.shape for key, each in before.items()} == {key: each.shape for key, each in after.items()}
    changed = {key for key in before if not torch.equal(before[key], after[key])}
    assert not [key for key in changed if "visual" in key or "vision" in key]
    assert changed >= {key for key in before if key.endswith(("conv1d.weight", "dt_bias")) or "shard_" in key}
    assert json.loads((export / "config.json").read_text()) == json.loads((source / "config.json").read_text())


@pytest.mark.filterwarnings("error:.*missing adapter keys")
@pytest.mark.parametrize("model_type", [GLM, NGRAMS, "qwen3_5_moe_text", "qwen3_next", "kimi_linear", HY_VL])
@on_ranks(2)
def test_an_adapter_loads_on_the_release_and_merges_into_it(tmp_path, model_type):
    source, mesh = saved(tmp_path / "source", model_type), init_mesh(cp=2)
    model = load(source, mesh, model_type, lora=LoraConfig(r=3, init_lora_weights=False), ep=2)
    train_a_step(model, mesh)
    export_adapter(model, tmp_path / "adapter")
    export_pretrained(model, tmp_path / "merged")
    assert_near(load_release(tmp_path / "merged")(IDS).logits, expected := logits_of(model, mesh))
    assert_near(PeftModel.from_pretrained(load_release(source), tmp_path / "adapter")(IDS).logits, expected)


@pytest.mark.filterwarnings("error:.*missing adapter keys")
@on_ranks(2)
def test_the_adapter_of_a_converted_release_loads_with_its_indexers(tmp_path):
    source, mesh = tmp_path / "sparse", init_mesh(cp=2)
    on_first_rank(convert, saved(tmp_path / "dense", "qwen3_5_text"), source, topk=8, index_heads=16)
    model = load_pretrained(source, mesh, lora=LoraConfig(r=3, init_lora_weights=False))
    train_a_step(model, mesh)
    export_adapter(model, tmp_path / "adapter")
    loaded = PeftModel.from_pretrained(from_pretrained(source), tmp_path / "adapter")
    assert_near(loaded(IDS).logits, logits_of(model, mesh))


@on_ranks(1)
def test_a_text_model_is_exported_alone_without_claims_that_no_longer_hold(tmp_path):
    for model_type, changes in ((GLM, {}), ("qwen4_text", {"mtp_num_hidden_layers": 1})):
        source, mesh = saved(tmp_path / model_type, model_type, **changes), init_mesh()
        lora = None if model_type == GLM else LoraConfig(r=2, target_modules="all-linear")
        export_pretrained(model := load(source, mesh, model_type, lora=lora), source / "text", source="")
        settings = (source / "text/config.json").read_text()
        assert ("TextModelForCausalLM" in settings, json.loads(settings).get("mtp_num_hidden_layers", 0)) == (False, 0)
        assert_near(from_pretrained(source / "text")(IDS).logits, logits_of(model, mesh))


@pytest.mark.parametrize("options", [{}, {"offload_policy": CPUOffloadPolicy()}, {"mp_policy": BF16}])
@on_ranks(3)
def test_the_ngram_table_is_never_gathered_and_learns_from_unlike_data(options):
    model, mesh = tiny_model(NGRAMS, ngram_vocab_size_base=30_000), init_mesh(cp=1)
    documents = random_documents([30, 2, 11])
    expected, rounded = (one_process(each, documents, "base").gradients for each in (model, deepcopy(model).bfloat16()))
    parallelize(model, mesh, stage="base", **options)
    table = model.get_parameter(TABLE)
    with dispatched("c10d") as calls:
        model(**shard_batch(packed([documents[dist.get_rank()]]), mesh)).loss.backward()
    sent = [each.numel() for _, args in calls for each in args if torch.is_tensor(each)]
    assert max(sent) < local_part(table).numel() <= table.numel() / 3 + table.shape[1]
    if "mp_policy" in options:
        ours, theirs = (relative_error(each, expected[TABLE]) for each in (whole(table.grad), rounded[TABLE]))
        assert ours <= 1.5 * theirs < 1
        return
    assert_near(whole(table.grad), expected[TABLE])
    assert_near(clip_grad_norm_(model.parameters(), 1e9), torch.cat([*map(torch.flatten, expected.values())]).norm())


@on_ranks(2)
def test_ngrams_need_the_tokens_ids():
    model, mesh = tiny_model(NGRAMS), init_mesh(cp=2)
    parallelize(model, mesh, stage="frozen")
    with pytest.raises(UserError, match="input_ids"):
        model(**shard_batch({"inputs_embeds": torch.randn(1, 9, 24)}, mesh))


@on_ranks(2)
def test_recall_is_attentions_share_on_the_selected_pools_and_the_tail():
    model, mesh, firsts = tiny_model("qwen3_5_text"), init_mesh(cp=1), []
    model.set_attn_implementation("eager")
    attention = model(IDS, output_attentions=True).attentions[0][0].detach()
    parallelize(model, mesh, stage="dense")
    micro = shard_batch({"input_ids": IDS, "labels": IDS}, mesh)
    model(**micro, observer=lambda _queries, _keys, selection: firsts.append(selection.positions()[0, :, 0]))
    selected = (firsts[0][..., None] == torch.arange(37) // 4 * 4).any(1)
    assert indexer_recall(model, micro).indexer == pytest.approx(
        float((attention * selected).sum(2)[:, 12:].mean()), rel=1e-4
    )
