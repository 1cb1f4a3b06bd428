"""Value and reward heads train, are saved, and load again."""

import copy
from functools import partial

import pytest
import torch
from peft import LoraConfig
from torch import nn
from transformers import AutoModelForSequenceClassification

from longshard.dtensor import UserError, init_mesh
from longshard.models import from_pretrained
from longshard.models.serving import export_for_serving
from longshard.train import (
    Checkpoints,
    export_adapter,
    export_pretrained,
    load_pretrained,
    parallelize,
    shard_batch,
    unshard,
)
from tests.support import hybrid_models
from tests.support.compare import assert_near, whole
from tests.support.hf_models import padded, random_documents, stored_weights, tiny_dense_model, tiny_model
from tests.support.ranks import on_first_rank, on_ranks
from tests.support.released_models import save_release

BATCH = {name: each for name, each in padded(random_documents([17, 6])).items() if name != "labels"}


def save_tiny(folder):
    tiny_model().save_pretrained(folder)


def scores_of(model, mesh):
    micro = shard_batch(BATCH, mesh)
    return unshard(model(**micro).scores, micro)


def train(model, mesh):
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    for _ in range(2):
        (scores_of(model, mesh) - 1).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    return optimizer


@on_ranks(2)
def test_the_gradients_are_those_of_one_process_and_transformers_reads_the_reward(tmp_path):
    mesh, model = init_mesh(cp=2), tiny_dense_model("llama")
    model.score = nn.Linear(24, 1, bias=False)
    reference = copy.deepcopy(model)
    expected = reference.score(reference.model(**BATCH).last_hidden_state) * BATCH["attention_mask"][..., None]
    expected.sin().sum().backward()
    assert_near(found := scores_of(parallelize(model, mesh, stage="base"), mesh), expected)
    found.sin().sum().backward()
    for name, parameter in reference.named_parameters():
        if name != "lm_head.weight":
            assert_near(model.get_parameter(name).grad, parameter.grad, name=name)
    export_pretrained(model, tmp_path)
    classifier = AutoModelForSequenceClassification.from_pretrained(tmp_path, num_labels=1)
    assert_near(classifier(BATCH["input_ids"][:1]).logits[0], expected[0, -1])


@pytest.mark.parametrize(
    ("save", "options"),
    [
        (save_tiny, {"ep": 2}),
        (save_release, {"lora": LoraConfig(r=2)}),
        (partial(hybrid_models.save_release, text_type="qwen3_5_moe_text"), {"stage": "base"}),
    ],
    ids=["whole", "lora", "multimodal"],
)
@on_ranks(2)
def test_a_new_head_trains_resumes_and_loads_from_its_export(tmp_path, save, options):
    on_first_rank(save, tmp_path / "in")
    mesh = init_mesh(cp=2)
    model, resumed = (load_pretrained(tmp_path / "in", mesh, score_outputs=2, **options) for _ in range(2))
    assert not scores_of(model, mesh).any()
    Checkpoints(tmp_path / "checkpoints", model, train(model, mesh)).save(2)
    expected = scores_of(model, mesh)
    assert expected.any()
    Checkpoints(tmp_path / "checkpoints", resumed, torch.optim.SGD(resumed.parameters(), 1e-3)).resume()
    assert torch.equal(scores_of(resumed, mesh), expected)
    source, stage = model, options.get("stage", "frozen")
    for name in ("out", "again"):
        export_pretrained(source, tmp_path / name)
        assert_near(scores_of(source := load_pretrained(tmp_path / name, mesh, stage=stage), mesh), expected)
    with pytest.raises(UserError, match=r"score\.weight is \[2, \d+\], not \[3, \d+\]"):
        load_pretrained(tmp_path / "out", mesh, score_outputs=3, stage=stage)
    if "lora" in options:
        export_adapter(model, tmp_path / "adapter")
        assert torch.equal(
            stored_weights(tmp_path / "adapter")["base_model.model.score.weight"], whole(model.score.weight)
        )


@on_ranks(1)
def test_a_head_of_another_name_loads_again_and_is_not_served(tmp_path):
    mesh, model = init_mesh(), tiny_model()
    model.v_head = nn.Linear(24, 1)
    expected = copy.deepcopy(model.v_head.state_dict())
    export_pretrained(parallelize(model, mesh), tmp_path / "out")
    found = load_pretrained(tmp_path / "out", mesh).v_head.state_dict()
    torch.testing.assert_close({name: whole(each) for name, each in found.items()}, expected)
    assert from_pretrained(tmp_path / "out")(BATCH["input_ids"]).logits.isfinite().all()
    export_for_serving(tmp_path / "out", tmp_path / "served", program="transformers")
    assert not [key for key in stored_weights(tmp_path / "served") if "v_head" in key]
    assert '"v_head"' not in (tmp_path / "served/config.json").read_text()
