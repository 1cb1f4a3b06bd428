import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from peft import PeftModel
from torch.distributed.tensor import DTensor
from transformers import AutoModelForCausalLM

from longshard.data import byte_tokenizer
from longshard.dtensor import SequenceLayout, init_mesh
from longshard.train import export_pretrained, load_pretrained, shard_batch
from tests.support.command import torchrun
from tests.support.compare import assert_near, assert_same_gradients
from tests.support.dense_models import save_converted
from tests.support.dsa_inputs import latent_inputs, random_inputs
from tests.support.manual import DOCS, PAGES, blocks
from tests.support.ranks import on_first_rank, on_ranks
from tests.support.stock_models import (
    one_process,
    packed,
    padded,
    random_documents,
    stored_weights,
    tiny_dense_model,
    tiny_model,
)

EXAMPLES = sorted(DOCS.glob("examples/*.py"))


def printed_losses(*command):
    lines = subprocess.check_output(command, text=True, timeout=200).splitlines()
    return [[float(number) for number in re.findall(r"\d+\.\d+", line)] for line in lines if line.startswith("step")]


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.stem)
def test_an_example_learns_the_same_on_two_ranks_as_on_one(example):
    alone, together = printed_losses(sys.executable, example), printed_losses(*torchrun(2), example)
    assert together == [pytest.approx(losses, rel=1e-3) for losses in alone]
    assert together[-1][0] < together[0][0]


def run_page(name, **given):
    """Runs a page's Python blocks in turn, and returns their names."""
    for block in blocks("python", name):
        exec(block, given)
    return SimpleNamespace(**given)


def test_every_page_with_python_is_run_here():
    tested = set(re.findall(r'run_page\(\s*"(.*?)"', Path(__file__).read_text()))
    assert {name for name, text in PAGES.items() if "```python" in text} == tested & PAGES.keys()


@on_ranks(2)
def test_the_pages_on_training(tmp_path):
    on_first_rank(tiny_model().save_pretrained, tmp_path / "my-model")
    os.chdir(tmp_path)
    batches = [packed(random_documents(lengths)) for lengths in ([20, 7], [15])]
    given = {"path": "my-model", "batches": batches, "mesh": init_mesh(cp=2)}
    assert all(p.grad is not None for p in run_page("README", batch=batches[0]).model.parameters())

    page = run_page("training", output="out", pair=padded(random_documents([9, 12])), **given)
    before, after = (AutoModelForCausalLM.from_pretrained(name)(**batches[1]).loss for name in ("my-model", "out"))
    assert after < before
    assert page.checkpoints.resume() == (2, {"batches_seen": 4})
    assert max(page.chosen, page.rejected) < 0

    assert run_page("large-models", output=tmp_path, **given).load.sum() == 2 * 2 * 42
    merged = AutoModelForCausalLM.from_pretrained("merged", dtype=torch.float32)
    assert PeftModel.from_pretrained(merged, "adapter")(**batches[1]).loss.item() == pytest.approx(before.item(), 0.05)


@on_ranks(2)
def test_the_page_on_model_types(tmp_path):
    run_page("models")
    mesh, documents = init_mesh(cp=2), random_documents([20, 7])
    reference = tiny_dense_model("mixtral", num_local_experts=4)
    on_first_rank(reference.save_pretrained, tmp_path / "in")
    model = load_pretrained(tmp_path / "in", mesh, stage="base", ep=2)
    model(**shard_batch(packed(documents), mesh)).loss.backward()
    assert_same_gradients(model, one_process(reference, documents, "base").gradients)
    export_pretrained(model, tmp_path / "out")
    torch.testing.assert_close(*(stored_weights(tmp_path / name) for name in ("in", "out")))


def test_the_page_on_converted_models(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("runs/smol").mkdir(parents=True)
    folder = save_converted(tmp_path, changes={"vocab_size": 257}).rename("runs/smol/model")
    byte_tokenizer().save_pretrained(folder)
    page = run_page("dense-to-sparse")
    assert page.tokens.shape[1] == page.prompt["input_ids"].shape[1] + 40


@on_ranks(2)
def test_the_pages_on_the_lower_layers():
    mesh, hidden = init_mesh(cp=2), torch.randn(1, 1024, 2, 4)
    projections = {f"to_{name}": torch.nn.Linear(4, 4) for name in ("query", "key", "rope", "value")}
    page = run_page("collectives", mesh=mesh, hidden=hidden, **projections)
    assert_near(page.key, page.to_key(hidden))
    assert_near(page.visible[:, page.key_ranges[:, 1] - 1], page.to_key(page.hidden))
    assert sum(page.entries.held_sizes) == 256

    page = run_page("styles", mesh=mesh["cp"], attention=Summed(), other_attention=Summed(), **projections)
    assert all(p.grad is not None for p in page.project.parameters())
    assert max(page.errors.values()) < 1e-5
    layout = SequenceLayout.contiguous(1024, mesh["cp"])
    mine, expected = (
        layout.shard(hidden, 1),
        Summed()(page.to_query(hidden), page.to_key(hidden), page.to_value(hidden)),
    )
    for attention in (page.attention, page.other_attention):
        output = attention(page.to_query(mine), page.to_key(mine), page.to_value(mine))
        assert_near(output, layout.shard(expected, 1))

    page = run_page("fully-shard", torch=torch, model=tiny_model().model)
    assert all(isinstance(p, DTensor) for p in page.optimizer.param_groups[0]["params"])

    x, more = random_inputs(2100, batch=(), heads=2), latent_inputs(2100, batch=(), heads=2)
    names = {"heads": "query", "latent": "key", "key_expansion": "to_key", "value_expansion": "to_value"}
    ends = torch.arange(1, 2101)
    x |= {
        "recent": x["key"],
        "window": torch.stack([(ends - 8).clamp_min(0), ends], 1),
        "sinks": torch.zeros(2).double(),
    }
    page = run_page("kernels", scale=0.3, **x, **{name: more[source] for name, source in names.items()})
    assert (page.output.shape, bool(page.loss > 0)) == ((2100, 2, 8), True)


class Summed(torch.nn.Module):
    def forward(self, query, key, value):
        return query + (key * value).mean(1, keepdim=True)
