"""Run the manual's examples and Python blocks."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from torch.distributed.tensor import DTensor
from transformers import AutoModelForCausalLM

from longshard.dtensor import SequenceLayout, init_mesh
from tests.support.command import torchrun
from tests.support.compare import assert_near
from tests.support.dense_models import quantize
from tests.support.dsa_inputs import latent_inputs, random_inputs
from tests.support.hf_models import (
    packed,
    padded,
    random_documents,
    stored_weights,
    tiny_model,
)
from tests.support.manual import DOCS, PAGES, run_page
from tests.support.ranks import on_first_rank, on_ranks

EXAMPLES = [DOCS / "examples/dense_attention.py", DOCS / "examples/dsa_layer.py"]  # test_trainers_page.py has the rest


def printed_losses(*command):
    lines = subprocess.check_output(command, text=True, timeout=200).splitlines()
    return [[float(number) for number in re.findall(r"\d+\.\d+", line)] for line in lines if line.startswith("step")]


@pytest.mark.slow
@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.stem)
def test_an_example_learns_the_same_on_two_ranks_as_on_one(example):
    alone, together = printed_losses(sys.executable, example), printed_losses(*torchrun(2), example)
    assert together == [pytest.approx(losses, rel=1e-3) for losses in alone]
    assert together[-1][0] < together[0][0]


def test_every_page_with_python_is_run():
    tested = set(re.findall(r'run_page\(\s*"(.*?)"', Path(__file__).read_text()))
    elsewhere = {"tutorial", "add-a-model", "trainers", "reinforcement", "serving"}  # other files test these
    assert {name for name, text in PAGES.items() if "```python" in text} - elsewhere == tested & PAGES.keys()


def test_the_tests_that_the_page_on_development_names_exist():
    files = [*DOCS.parent.glob("packages/*/tests/*.py"), *DOCS.parent.glob("tests/*.py")]
    defined = {name for file in files for name in re.findall(r"def (test_\w+)", file.read_text())}
    named = set(re.findall(r"`(test_\w+)`", PAGES["development"]))
    assert named
    assert not named - defined


def training_inputs(folder):
    """Save a model in `folder`, make that the working directory, and return the variables that the pages assume."""
    on_first_rank(tiny_model().save_pretrained, folder / "my-model")
    os.chdir(folder)
    batches = [packed(random_documents(lengths)) for lengths in ([20, 7], [15])]
    return {"path": "my-model", "batches": batches, "mesh": init_mesh(cp=2)}


def loss_of(folder, batch):
    return AutoModelForCausalLM.from_pretrained(folder)(**batch).loss.item()


@on_ranks(2)
def test_the_readmes_loop_gives_every_parameter_a_gradient(tmp_path):
    page = run_page("README", batch=training_inputs(tmp_path)["batches"][0])
    assert all(p.grad is not None for p in page.model.parameters())


@on_ranks(2)
def test_the_page_on_your_own_loop(tmp_path):
    given = training_inputs(tmp_path)
    page = run_page("training", output="out", pair=padded(random_documents([9, 12])), **given)
    assert loss_of("out", given["batches"][1]) < loss_of("my-model", given["batches"][1])
    assert page.checkpoints.resume() == (2, {"batches_seen": 4})
    assert max(page.chosen, page.rejected) < 0


@on_ranks(2)
def test_the_page_on_large_models(tmp_path):
    given = training_inputs(tmp_path)
    run_page("large-models", output=tmp_path, **given)
    merged, batch = AutoModelForCausalLM.from_pretrained("merged", dtype=torch.float32), given["batches"][1]
    adapted = PeftModel.from_pretrained(merged, "adapter")
    assert adapted(**batch).loss.item() == pytest.approx(loss_of("my-model", batch), 0.05)


@on_ranks(2)
def test_the_page_on_balancing(tmp_path):
    assert run_page("balancing", **training_inputs(tmp_path)).load.sum() == 2 * 2 * 42


@on_ranks(2)
def test_the_page_on_quantized_weights(tmp_path):
    given = training_inputs(tmp_path)
    on_first_rank(quantize, tmp_path / "my-model")
    assert run_page("quantized", output="out", **given).cost.error == 0


@on_ranks(2)
def test_the_page_on_being_an_engine(tmp_path):
    given, sent = training_inputs(tmp_path), {}
    page = run_page("engine", batch=given["batches"][1], send=sent.setdefault, returns=1.0, **given)
    assert sent.keys() == stored_weights(tmp_path / "my-model").keys()
    assert page.critic.score.weight.grad.full_tensor().any()
    assert_near(page.replayed, page.engine.model(**page.micro, replay=False).log_probs)


def projections():
    return {f"to_{name}": torch.nn.Linear(4, 4) for name in ("query", "key", "rope", "value")}


@on_ranks(2)
def test_the_page_on_collectives():
    hidden = torch.randn(1, 1024, 2, 4)
    page = run_page("collectives", mesh=init_mesh(cp=2), hidden=hidden, **projections())
    assert_near(page.key, page.to_key(hidden))
    assert_near(page.visible[:, page.key_ranges[:, 1] - 1], page.to_key(page.hidden))
    assert sum(page.entries.held_sizes) == 256


@on_ranks(2)
def test_the_page_on_styles():
    mesh, hidden = init_mesh(cp=2)["cp"], torch.randn(1, 1024, 2, 4)
    page = run_page("styles", mesh=mesh, attention=Summed(), other_attention=Summed(), **projections())
    assert all(p.grad is not None for p in page.project.parameters())
    assert max(page.errors.values()) < 1e-5
    layout = SequenceLayout.contiguous(1024, mesh)
    mine = layout.shard(hidden, 1)
    expected = Summed()(page.to_query(hidden), page.to_key(hidden), page.to_value(hidden))
    for attention in (page.attention, page.other_attention):
        output = attention(page.to_query(mine), page.to_key(mine), page.to_value(mine))
        assert_near(output, layout.shard(expected, 1))


@on_ranks(2)
def test_the_page_on_fully_shard():
    page = run_page("fully-shard", torch=torch, model=tiny_model().model)
    assert all(isinstance(p, DTensor) for p in page.optimizer.param_groups[0]["params"])


def test_the_page_on_kernels():
    x, more = random_inputs(2100, batch=(), heads=2), latent_inputs(2100, batch=(), heads=2)
    names = {"heads": "query", "latent": "key", "key_expansion": "to_key", "value_expansion": "to_value"}
    ends = torch.arange(1, 2101)
    x |= {
        "recent": x["key"],
        "window": torch.stack([(ends - 8).clamp_min(0), ends], 1),
        "sinks": torch.zeros(2).double(),
    }
    page = run_page("kernels", scale=0.3, **x, **{name: more[source] for name, source in names.items()})
    assert page.output.shape == (2100, 2, 8)
    assert page.loss > 0


@on_ranks(2)
def test_the_page_on_linear_attention():
    page = run_page("linear-attention", mesh=init_mesh(cp=2)["cp"])
    assert page.states.shape == (1, 2, 4, 16, 32)
    assert page.weight.grad.all()


@on_ranks(1)  # in a process of its own, because a backend stays registered
def test_the_backend_that_the_manual_adds_becomes_the_default():
    assert run_page("add-a-backend").kernels.backend_choices()[-1].backend == "gather"


class Summed(torch.nn.Module):
    def forward(self, query, key, value):
        return query + (key * value).mean(1, keepdim=True)
