"""`longshard eval`."""

import json
import math
import os
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM
from typer.testing import CliRunner

from longshard.cli import app
from longshard.cli.eval.files import write_results
from longshard.dtensor import init_mesh
from longshard.models import from_pretrained, spec_of
from longshard.train import export_pretrained, indexer_recall, load_pretrained, parallelize, shard_batch
from tests.support.corpora import write_rows
from tests.support.dense_models import save_converted
from tests.support.hf_models import IndexerRecorder, packed, random_documents, tiny_model
from tests.support.ranks import on_ranks

DOCUMENTS = random_documents([90, 17, 3, 33], unlabelled=0) + random_documents([25])
SEQ_LEN = 40
PIECES = [
    {name: values[start : start + SEQ_LEN] for name, values in document.items()}
    for document in DOCUMENTS
    for start in range(0, len(document["labels"]), SEQ_LEN)
]


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = save_converted(tmp_path_factory.mktemp("eval"), "qwen3_moe").parent
    write_rows(folder / "held.jsonl", [{name: values.tolist() for name, values in row.items()} for row in DOCUMENTS])
    return folder


def invoke(inputs, model, *flags):
    words = ["eval", "--model", inputs / model, "--data", inputs / "held.jsonl", "--tokenizer", "bytes", *flags]
    return CliRunner().invoke(app, [*map(str, words), "--device", "cpu", "--seq-len", str(SEQ_LEN)])


def evaluate(inputs, tmp_path, model, *flags):
    os.environ.update(RANK=str(dist.get_rank()), WORLD_SIZE=str(dist.get_world_size()))
    dist.barrier()
    with mock.patch.object(dist, "destroy_process_group"), mock.patch("datasets.config.HF_DATASETS_CACHE", tmp_path):
        result = invoke(inputs, model, "--json", tmp_path / "result.json", *flags)
    assert result.exit_code == 0, result.output or result.exception
    dist.barrier()
    results = json.loads((tmp_path / "result.json").read_text())
    assert dist.get_rank() > 0 or f"LM loss {results['lm_loss']:.4f}" in result.output
    return results


@torch.no_grad()
def assert_losses_of(model, results):
    losses = []
    for piece in PIECES:
        log_probs = model(piece["input_ids"][None], use_cache=False).logits[0].log_softmax(1)
        losses += [(n, -float(log_probs[n, label])) for n, label in enumerate(piece["labels"][1:]) if label != -100]
    mean = sum(loss for _, loss in losses) / len(losses)
    assert (results["tokens"], results["predicted_tokens"]) == (168, len(losses))
    assert (results["lm_loss"], results["perplexity"]) == pytest.approx((mean, math.exp(mean)), rel=1e-4)
    assert [(row["start"], row["stop"]) for row in results["loss_by_position"]] == [(0, 16), (16, 32), (32, 40)]
    for row in results["loss_by_position"]:
        inside = [loss for position, loss in losses if row["start"] <= position < row["stop"]]
        assert (row["predicted_tokens"], row["lm_loss"]) == pytest.approx((len(inside), sum(inside) / len(inside)))


@pytest.mark.parametrize("mesh_flags", [("--cp", 2), ("--ep", 2)], ids=["cp", "data-ranks"])
@on_ranks(2)
def test_the_results_are_those_of_one_process(inputs, tmp_path, mesh_flags):
    results = evaluate(inputs, tmp_path, "sparse", *mesh_flags)
    assert_losses_of(from_pretrained(inputs / "sparse"), results)
    mesh = init_mesh(cp=2)
    recall = indexer_recall(load_pretrained(inputs / "sparse", mesh, stage="frozen"), shard_batch(packed(PIECES), mesh))
    assert results["recall"] == pytest.approx(recall._asdict(), rel=1e-4)


@on_ranks(1)
def test_stage_base_and_a_model_without_indexers_attend_densely(inputs, tmp_path):
    dense = AutoModelForCausalLM.from_pretrained(inputs / "dense")
    assert_losses_of(dense, evaluate(inputs, tmp_path, "sparse", "--stage", "base"))
    assert_losses_of(dense, results := evaluate(inputs, tmp_path, "dense"))
    assert (results["stage"], results["topk"], results["recall"]) == ("base", None, None)


def recall_in_transformers(model):
    """Compute the recall from each head's probabilities, in a model that attends to all the keys that it scores."""
    spec, shares = spec_of(model.config), []
    sizes, heads = spec.sizes(model.config), []
    for layer in spec.layers(model):
        if layer.indexer is not None:
            layer.attention.register_forward_hook(lambda _module, _inputs, outputs: heads.append(outputs[1][0]))
    with IndexerRecorder(model, dense=True) as tap, torch.no_grad():
        for piece in PIECES:
            model(piece["input_ids"][None], use_cache=False)
    for (scores, best_first, _), probabilities in zip(tap.records, heads, strict=True):
        for row, seen in enumerate(scores.isfinite().sum(1).tolist()):
            if seen > sizes.topk:
                mass = probabilities[:, row, -scores.shape[1] :]
                mass = (mass / mass.sum(1, keepdim=True)).mean(0)
                best, last = best_first[row, : sizes.topk], slice(seen - sizes.topk, seen)
                shares.append((mass[best].sum(), sizes.topk / seen, mass[last].sum()))
    return dict(zip(("indexer", "random", "last_k"), torch.tensor(shares).mean(0).tolist(), strict=True))


@pytest.mark.parametrize("model_type", ["deepseek_v4", "hy_v4"])
@on_ranks(2)
def test_a_model_with_its_own_indexers_gives_the_results_of_transformers(inputs, tmp_path, model_type):
    folder, changes = tmp_path / "model", {"indexer_types": ["full"] * 3} if model_type == "hy_v4" else {}
    export_pretrained(parallelize(tiny_model(model_type, vocab_size=257, **changes), init_mesh(cp=2)), folder)
    reference = from_pretrained(folder, attn_implementation="eager")
    assert_losses_of(reference, evaluate(inputs, tmp_path, folder, "--ep", 2, "--no-recall"))
    with IndexerRecorder(reference, dense=True):
        assert_losses_of(reference, results := evaluate(inputs, tmp_path, folder, "--cp", 2, "--stage", "base"))
    assert 0 < results["recall"].pop("distant") < 1
    assert results["recall"] == pytest.approx(recall_in_transformers(reference), rel=1e-4)


@on_ranks(1)
def test_a_sample_of_the_sequences_can_be_evaluated_without_recall(inputs, tmp_path):
    results = evaluate(inputs, tmp_path, "sparse", "--sequences", 2, "--no-recall")
    assert SEQ_LEN < results["tokens"] <= 2 * SEQ_LEN
    assert results["recall"] is None


@pytest.mark.parametrize(
    ("model", "flags", "message"),
    [
        ("dense", ("--stage", "frozen"), "longshard convert --model"),
        ("sparse", ("--json", "missing/result.json"), "a folder that exists"),
        ("sparse", ("--json", "held.jsonl"), "not an earlier result"),
        ("sparse", ("--json", "sparse/config.json"), "not an earlier result"),
        ("sparse", ("--json", "sparse/model.safetensors"), "not an earlier result"),
    ],
)
def test_a_mistake_is_refused_before_any_work(inputs, monkeypatch, model, flags, message):
    monkeypatch.chdir(inputs)
    result = invoke(inputs, model, *flags)
    assert result.exit_code == 1
    assert message in result.output


RESULTS = {"lm_loss": 1.0, "loss_by_position": []}


def test_an_earlier_result_is_replaced_through_its_link_and_stays_private(tmp_path):
    (file := tmp_path / "result.json").touch(0o600)
    (link := tmp_path / "link.json").symlink_to(file)
    for loss in (2.0, 3.0):
        write_results(link, RESULTS | {"lm_loss": loss})
    assert (json.loads(file.read_text())["lm_loss"], file.stat().st_mode & 0o777, link.is_symlink()) == (3, 0o600, True)


def test_a_pipe_and_the_commands_own_output_are_written_to_and_not_replaced(tmp_path, capfd):
    os.mkfifo(pipe := tmp_path / "pipe")
    with os.fdopen(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)) as reader:
        write_results(pipe, RESULTS)
        assert (json.load(reader), pipe.is_fifo()) == (RESULTS, True)
    os.write(1, b"The table.\n")  # into a regular file, as with a shell's `>`
    write_results(Path("/dev/stdout"), RESULTS)
    assert capfd.readouterr().out == f"The table.\n{json.dumps(RESULTS, indent=2)}\n"


def test_a_file_that_appears_during_the_evaluation_is_not_replaced(tmp_path):
    (file := tmp_path / "metrics.jsonl").write_text('{"lm_loss": 1.0}\n')
    with pytest.raises(ValueError, match="not an earlier result"):
        write_results(file, RESULTS)
