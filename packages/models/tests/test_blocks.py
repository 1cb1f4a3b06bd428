"""Grouped-query models that are converted with blocks. `test_inference.py` has their caches and padding."""

import copy
import json

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.minimax_m3_vl.modeling_minimax_m3_vl import MiniMaxM3VLIndexer

from longshard.dtensor import UserError
from longshard.models import convert, from_pretrained, spec_of
from tests.support.compare import assert_near
from tests.support.dense_models import IDS, save_converted, save_dense

BLOCKS = {"topk": 12, "block_size": 4}


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


@pytest.mark.parametrize(("model_type", "index_dim"), [("llama", None), ("qwen2", 24), ("qwen3_moe", None)])
def test_it_is_the_dense_model_under_the_mask_of_minimaxs_indexer(tmp_path, model_type, index_dim):
    folder = save_converted(tmp_path, model_type, **BLOCKS, index_dim=index_dim)
    model, dense = from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder)
    sizes = {"index_n_heads": 2, "index_head_dim": index_dim or 16, "index_block_size": 4, "index_topk_blocks": 3}
    config = AutoConfig.for_model("minimax_m3_vl_text", hidden_size=32, attn_implementation="eager", **sizes)

    def mask_others(attention, _args, kwargs):
        stock = MiniMaxM3VLIndexer(config, attention.layer_idx)
        stock.load_state_dict(model.model.layers[attention.layer_idx].self_attn.indexer.state_dict())
        counts = torch.arange(31).expand(2, -1)  # of the real tokens so far
        _, keys = stock(kwargs["hidden_states"], kwargs["position_embeddings"], counts)
        mask = torch.zeros(2, 2, 30, 31, dtype=torch.bool).scatter(3, keys + 1, True)[..., 1:]
        return (), kwargs | {"attention_mask": mask.repeat_interleave(2, 1)}

    unmasked = dense(IDS).logits
    for layer in dense.model.layers:
        layer.self_attn.register_forward_pre_hook(mask_others, with_kwargs=True)
    assert_near(model(IDS).logits, dense(IDS).logits)
    assert_near(model(IDS).logits[:, :12], unmasked[:, :12])
    assert (model(IDS).logits - unmasked).abs().max() > 0.1


def test_the_first_weights_imitate_attention(tmp_path):
    """With one head, the indexer can be attention itself, apart from its norms and the noise."""
    model = from_pretrained(
        save_converted(tmp_path, "qwen3", {"num_attention_heads": 1, "num_key_value_heads": 1}, **BLOCKS)
    )
    hidden = model.model.layers[0].input_layernorm(torch.randn(1, 30, 32))
    angles = model.model.rotary_emb(hidden, torch.arange(30)[None])
    steps = spec_of(model.config).attention(model.model.layers[0].self_attn, hidden, angles)
    logits = steps.queries().query[0, :, 0] @ steps.keys()[0][0, :, 0].T
    scores = steps.index_query()[0][0, :, 0] @ steps.index_key()[0, :, 0].T
    assert torch.corrcoef(torch.stack([logits.flatten(), scores.flatten()]))[0, 1] > 0.95


def test_a_new_token_reads_no_block_that_it_has_not_selected(tmp_path):
    model = from_pretrained(save_converted(tmp_path, **BLOCKS))
    cache, harmless = model(IDS[:1, :29], use_cache=True).cache, []
    for position in range(29):
        poisoned = copy.deepcopy(cache)
        poisoned.layers[0].values[:, 0, position] = torch.nan
        harmless.append(bool(model(IDS[:1, 29:], cache=poisoned).logits.isfinite().all()))
    assert sorted(torch.tensor(harmless[:28]).view(7, 4).sum(1).tolist()) == [0, 0, 4, 4, 4, 4, 4]
    assert not harmless[28]


def test_top_k_can_change_by_whole_blocks(tmp_path):
    folder = save_converted(tmp_path, **BLOCKS)
    assert json.loads((folder / "indexer/config.json").read_text())["format"] == 2
    model = from_pretrained(folder, index_topk=32)
    assert_near(model(IDS).logits, AutoModelForCausalLM.from_pretrained(folder)(IDS).logits)
    model.config.index_topk = 12
    assert_near(model(IDS).logits, from_pretrained(folder)(IDS).logits)
    model.config.index_topk = 10
    with pytest.raises(UserError, match="multiple of the block size 4"):
        model(IDS)


@pytest.mark.parametrize(
    ("model_type", "changes", "sizes", "message"),
    [
        ("llama", {}, {"topk": 10}, "multiple of the block size 4"),
        ("llama", {}, {"topk": 4}, "at least two blocks"),
        ("llama", {}, {"block_size": 0}, "block_size must be a positive integer"),
        ("llama", {}, {"index_heads": 4}, "each of the 2 key heads"),
        ("llama", {}, {"index_dim": 8}, "at least the 16 channels"),
        ("mistral", {"sliding_window": 20}, {}, "sliding window"),
        ("youtu", {}, {}, "latent attention"),
    ],
)
def test_what_cannot_have_blocks_is_refused(tmp_path, model_type, changes, sizes, message):
    with pytest.raises(UserError, match=message):
        convert(save_dense(tmp_path / "dense", model_type, **changes), tmp_path / "sparse", **BLOCKS | sizes)
    assert not (tmp_path / "sparse").exists()
