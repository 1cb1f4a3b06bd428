"""Hybrids in one process: their conversion, generation and served form."""

import json

import pytest
import torch
from transformers import AutoConfig

from longshard.dtensor import UserError
from longshard.models import convert, from_pretrained
from longshard.models.layers import cache_blocks
from longshard.models.layers.rms_norm import gated_rms_norm
from longshard.models.serving import check_servable, export_for_serving
from tests.support.compare import assert_near, relative_error
from tests.support.dense_models import IDS
from tests.support.hf_models import one_process, stored_weights, tiny_model
from tests.support.hybrid_models import (
    ADDED_POOLS,
    CONVERTED_TYPES,
    GLM,
    KIMI,
    LINEAR,
    hybrid_settings,
    load_release,
    save_release,
)

SIZES = {"topk": 8, "index_heads": 16}
GREEDY = {"max_new_tokens": 6, "do_sample": False, "pad_token_id": 0, "eos_token_id": None}


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def converted(folder, model_type, **changes):
    convert(
        save_release(folder / "dense", model_type, hybrid_settings(model_type, **changes)), folder / "sparse", **SIZES
    )
    return folder / "sparse"


def sparse_folder(folder, model_type):
    return converted(folder, model_type) if model_type in CONVERTED_TYPES else save_release(folder / "own", model_type)


@pytest.mark.parametrize("model_type", CONVERTED_TYPES)
def test_a_conversion_keeps_the_release_and_attends_to_everything_within_top_k(tmp_path, model_type):
    folder = converted(tmp_path, model_type)
    assert json.loads((folder / "indexer/config.json").read_text())["format"] == 3
    dense, sparse = load_release(folder)(IDS).logits, from_pretrained(folder)(IDS).logits
    assert torch.equal(dense, load_release(tmp_path / "dense")(IDS).logits)
    assert_near(sparse[:, :11], dense[:, :11])  # two pools, and a tail of three
    assert relative_error(sparse, dense) > 0.05
    assert_near(from_pretrained(folder, index_topk=32)(IDS).logits, dense)


@pytest.mark.parametrize("model_type", ["qwen3_5_text", "qwen4_exp_text", GLM, KIMI])
def test_a_padded_batch_generates_as_the_model_was_trained(tmp_path, model_type):
    model, mask = from_pretrained(sparse_folder(tmp_path, model_type)), torch.arange(30) >= torch.tensor([[0], [7]])
    options = GREEDY | {"return_dict_in_generate": True, "output_logits": True}
    generated = model.generate(IDS * mask, attention_mask=mask.long(), **options)
    trained = tiny_model(model_type, **({"index_head_dim": 16} if model_type in CONVERTED_TYPES else {}))
    trained.load_state_dict(model.state_dict())
    for row, tokens in enumerate([generated.sequences[0], generated.sequences[1, 7:]]):
        with torch.enable_grad():
            document = {"input_ids": tokens, "labels": tokens}
            (expected,) = one_process(trained, [document], "base" if model_type == KIMI else "frozen").logits
        assert_near(torch.stack(generated.logits)[:, row], expected[-7:-1])


@pytest.mark.parametrize("model_type", ["qwen3_5_text", "qwen4_text", GLM, KIMI])
def test_packed_documents_are_refused_rather_than_mixed(tmp_path, model_type):
    model = from_pretrained(sparse_folder(tmp_path, model_type))
    for packing in ({"position_ids": torch.arange(30).repeat(1, 2)}, {"cu_seq_lens_q": torch.tensor([0, 30, 60])}):
        with pytest.raises(UserError, match="a row of its own"):
            model(IDS.view(1, 60), **packing)


def test_beams_with_a_cache_give_the_same_tokens(tmp_path):
    model = from_pretrained(converted(tmp_path, "qwen3_5_text"))
    assert torch.equal(*(model.generate(IDS[:1], **GREEDY, num_beams=3, use_cache=each) for each in (True, False)))


@pytest.mark.parametrize(
    ("model_type", "tied"), [("qwen3_5_text", True), ("qwen3_5_moe_text", False), ("qwen3_next", False)]
)
def test_stock_transformers_runs_a_converted_model_sparsely(tmp_path, model_type, tied):
    sparse, served = converted(tmp_path, model_type, tie_word_embeddings=tied), tmp_path / "served"
    export_for_serving(sparse, served, program="transformers", dtype=torch.float32)
    model, trained = load_release(served), from_pretrained(sparse)
    assert model.config.get_text_config().model_type == "qwen4_exp_text"
    assert_near(model(IDS).logits, trained(IDS).logits)
    assert torch.equal(*(each.generate(IDS[:1], **GREEDY) for each in (model, trained)))
    vision = {key: tensor for key, tensor in stored_weights(sparse).items() if "visual" in key}
    torch.testing.assert_close({key: stored_weights(served)[key] for key in vision}, vision, rtol=0, atol=0)


@pytest.mark.parametrize("model_type", ["qwen4_exp_text", GLM])
def test_a_type_with_its_own_indexers_is_served_as_it_is(tmp_path, model_type):
    source = sparse_folder(tmp_path, model_type)
    export_for_serving(source, tmp_path / "served", program="transformers", dtype=torch.float32)
    found, expected = (load_release(folder).state_dict() for folder in (tmp_path / "served", source))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert_near(load_release(tmp_path / "served")(IDS).logits, from_pretrained(source)(IDS).logits)


@pytest.mark.parametrize(
    ("changes", "program", "message"),
    [
        ({}, "vllm", None),
        ({"index_topk": 1024}, "vllm", "512"),
        ({"index_head_dim": 64}, "vllm", "128"),
        ({}, "mlx", "unknown"),
    ],
)
def test_a_server_is_refused_what_it_would_not_run(changes, program, message):
    config = AutoConfig.for_model("qwen3_5_text")
    config.update(ADDED_POOLS | {"index_topk": 2048, "index_n_heads": 4, "index_head_dim": 128} | changes)
    if message is None:
        check_servable(config, program)
    else:
        with pytest.raises(UserError, match=message):
            check_servable(config, program)


@pytest.mark.parametrize(
    ("model_type", "changes", "sizes", "message"),
    [
        ("qwen3_5_text", {}, {"topk": 10}, "multiple of the pool size 4"),
        ("qwen3_5_text", {}, {"block_size": 4}, "pools"),
        ("qwen3_5_text", {"layer_types": [LINEAR] * 3}, {}, "linear"),
        ("qwen4_text", {}, {}, "has indexers already"),
        (KIMI, {}, {}, "stage base"),
    ],
)
def test_what_cannot_have_pools_is_refused(tmp_path, model_type, changes, sizes, message):
    source = save_release(tmp_path / "dense", model_type, hybrid_settings(model_type, **changes))
    with pytest.raises(UserError, match=message):
        convert(source, tmp_path / "sparse", **SIZES | sizes)
    assert not (tmp_path / "sparse").exists()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("trained", [(0, 1, 2), (1,), (2,)])
def test_the_gated_norm_is_the_same_in_blocks(monkeypatch, dtype, trained):
    norm = tiny_model("qwen3_5_text").model.layers[0].linear_attn.norm.to(dtype)
    tensors = [*torch.randn(2, 2, 41, 4, 6).to(dtype), norm.weight.requires_grad_(False)]
    wanted = [tensors[number].requires_grad_() for number in trained]

    @torch.enable_grad()
    def results():
        output = gated_rms_norm(norm, *tensors[:2])
        return type(output.grad_fn), output, *torch.autograd.grad(output, wanted, output.detach())

    whole_kind, *expected = results()
    monkeypatch.setattr(cache_blocks, "_BLOCK_VALUES", 100)
    kind, *found = results()
    assert kind is not whole_kind
    torch.testing.assert_close(found, expected)
