"""What trains beside an adapter: whole modules, some tokens' rows, and an embedding that was resized."""

import pytest
import torch
import torch.distributed as dist
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM

from longshard.dtensor import init_mesh
from longshard.train import Checkpoints, export_adapter, export_pretrained, load_pretrained, parallelize, shard_batch
from tests.support.compare import assert_near, whole
from tests.support.hf_models import tiny_dense_model
from tests.support.ranks import on_first_rank, on_ranks

IDS = torch.tensor([[5, 9, 11, 5, 30, 9, 9, 2, 11, 7], [9, 1, 5, 5, 8, 3, 11, 4, 6, 9]])
CASES = {
    "modules": (False, {"modules_to_save": ["embed_tokens", "lm_head", "input_layernorm", "down_proj"]}),
    "tied modules": (True, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "rows": (False, {"trainable_token_indices": {"embed_tokens": [9, 5, 40], "lm_head": [11]}}),
    "tied rows": (True, {"trainable_token_indices": [9, 5, 40]}),
}


def config(**options):
    return LoraConfig(r=2, target_modules=["q_proj"], **options)


def saved_base(folder, tied):
    on_first_rank(tiny_dense_model("llama", tie_word_embeddings=tied).save_pretrained, folder / "base")
    return folder / "base"


def stock(folder, **options):
    return AutoModelForCausalLM.from_pretrained(folder, **options)


def train(model, mesh, steps=2):
    """Each data rank has a row of its own. Returns the loss after plain gradient steps, and the optimizer."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.2)
    rows = IDS.chunk(mesh["dp_shard"].size())[mesh["dp_shard"].get_local_rank()]
    for step in range(steps + 1):
        loss = model(**shard_batch({"input_ids": rows, "labels": rows}, mesh)).loss
        if step < steps:
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    return loss.item(), optimizer


def stock_loss(model, steps=0):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.2)
    for _ in range(steps):
        model(IDS, labels=IDS).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model(IDS, labels=IDS).loss.item()


@pytest.mark.parametrize("case", CASES)
@on_ranks(2)
def test_it_trains_as_under_peft_and_every_export_has_the_result(tmp_path, case):
    (tied, options), mesh = CASES[case], init_mesh(cp=1 if "rows" in case else 2)
    base = saved_base(tmp_path, tied)
    model = load_pretrained(base, mesh, stage="base", lora=config(**options))
    theirs = get_peft_model(stock(base), config(**options))
    for name, parameter in model.named_parameters():
        if "lora_A" in name:
            theirs.get_base_model().get_parameter(name).data.copy_(whole(parameter))
    loss, optimizer = train(model, mesh)
    assert loss == pytest.approx(stock_loss(theirs, 2), rel=1e-5)

    export_adapter(model, tmp_path / "adapter")
    export_pretrained(model, tmp_path / "merged")
    Checkpoints(tmp_path / "checkpoints", model, optimizer).save(2)
    assert_near(stock(tmp_path / "merged")(IDS).logits, theirs(IDS).logits)
    loaded = PeftModel.from_pretrained(stock(base), tmp_path / "adapter", is_trainable=True)
    assert_near(loaded(IDS).logits, theirs(IDS).logits)

    resumed = load_pretrained(base, mesh, stage="base", lora=config(**options))
    Checkpoints(tmp_path / "checkpoints", resumed, torch.optim.SGD(resumed.parameters())).resume()
    adopted, expected = parallelize(loaded.get_base_model(), mesh, stage="base"), stock_loss(theirs, 1)
    assert [train(each, mesh, 1)[0] for each in (resumed, adopted)] == pytest.approx([expected] * 2, rel=1e-5)


@pytest.mark.parametrize("case", CASES)
@on_ranks(2)
def test_beside_bf16_weights_it_is_held_in_fp32(tmp_path, case):
    (tied, options), mesh = CASES[case], init_mesh(cp=2)
    base = saved_base(tmp_path, tied)
    models = [
        load_pretrained(base, mesh, stage="base", dtype=dtype, lora=config(**options))
        for dtype in (torch.float32, torch.bfloat16)
    ]
    assert {(p.requires_grad, p.dtype) for p in models[1].parameters()} == {
        (True, torch.float32),
        (False, torch.bfloat16),
    }
    for model in models:
        model(**shard_batch({"input_ids": IDS, "labels": IDS}, mesh)).loss.backward()
    for (name, exact), half in zip(models[0].named_parameters(), models[1].parameters(), strict=True):
        if exact.requires_grad and "q_proj" not in name:
            assert_near(half.grad, exact.grad, 0.1, name)


@pytest.mark.parametrize("with_rows", [False, True], ids=["frozen", "with trained rows"])
@pytest.mark.parametrize("tied", [False, True], ids=["untied", "tied"])
@on_ranks(2)
def test_an_adapter_holds_an_embedding_that_was_resized(tmp_path, tied, with_rows):
    def resized(seed):
        torch.manual_seed(seed)
        (model := stock(base)).resize_token_embeddings(model.config.vocab_size + 3, mean_resizing=False)
        return model

    base, mesh = saved_base(tmp_path, tied), init_mesh(cp=2)
    options = {"trainable_token_indices": [9]} if with_rows else {}
    model = parallelize(resized(1), mesh, stage="base", lora=config(**options))
    loss, _ = train(model, mesh)
    export_adapter(model, tmp_path / "adapter")
    dist.barrier()
    assert stock_loss(PeftModel.from_pretrained(resized(2), tmp_path / "adapter")) == pytest.approx(loss, rel=1e-6)


@on_ranks(1)
def test_half_of_a_tied_weight_cannot_train(tmp_path):
    base = saved_base(tmp_path, tied=True)
    for options in ({"modules_to_save": ["lm_head"]}, {"trainable_token_indices": {"lm_head": [3]}}):
        with pytest.raises(ValueError, match="tied to its embedding"):
            load_pretrained(base, init_mesh(), stage="base", lora=config(**options))
