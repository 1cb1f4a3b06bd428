"""`longshard eval --retrieval`, and the warm-up that keeps retrieval."""

import json
import os
import shutil
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

from longshard.cli import app
from longshard.cli.train import trainer
from longshard.data import byte_tokenizer
from longshard.data.retrieval import RetrievalProbes, Task
from longshard.models import convert, from_pretrained
from tests.support.command import read_metrics, train_forked, train_on_these_ranks
from tests.support.copying_model import save_copying_model
from tests.support.corpora import corpus_of
from tests.support.dense_models import save_converted
from tests.support.ranks import on_ranks

LENGTH, TOPK = 700, 32
TEMPLATE = "{% for m in messages %}[{{ m.role }}]{{ m.content }}[end]{% endfor %}[assistant]"


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("retrieval")
    convert(save_copying_model(folder / "dense"), folder / "sound", topk=TOPK, index_heads=12)
    file = shutil.copytree(folder / "sound", folder / "broken") / "indexer/model.safetensors"
    weights = load_file(file)
    weights["model.layers.1.self_attn.indexer.wq.weight"].neg_()
    save_file(weights, file)
    convert(folder / "dense", folder / "blocks", topk=TOPK, block_size=4)
    (folder / "chat.jinja").write_text(TEMPLATE)
    return folder


def invoke(model, text, *flags):
    words = ["eval", "--model", model, "--data", text, "--device", "cpu", *flags]
    return CliRunner().invoke(app, list(map(str, words)), env={"COLUMNS": "80"})


def evaluate(model, text, tmp_path, *flags):
    os.environ.update(RANK=str(dist.get_rank()), WORLD_SIZE=str(dist.get_world_size()))
    dist.barrier()
    with mock.patch.object(dist, "destroy_process_group"), mock.patch("datasets.config.HF_DATASETS_CACHE", tmp_path):
        result = invoke(model, text, "--json", tmp_path / "result.json", *flags)
    assert result.exit_code == 0, result.output or result.exception
    dist.barrier()
    return json.loads((tmp_path / "result.json").read_text()), result.output


def retrieval_of(*arguments):
    return evaluate(*arguments, "--retrieval", "--lengths", LENGTH)[0]["retrieval"]


@on_ranks(1)
def test_it_tells_broken_indexers_from_sound_ones(models, text, tmp_path):
    sound, broken = (retrieval_of(models / name, text, tmp_path)["attention"] for name in ("sound", "broken"))
    assert sound["dense"] == broken["dense"]
    assert sound["dense"]["exact_match"] > 0.5
    assert sound[f"top-{TOPK}"] == pytest.approx(sound["dense"], abs=0.1)
    for failed in (broken[f"top-{TOPK}"], sound[f"window-{TOPK}"]):
        assert failed["exact_match"] == 0
        assert failed["loss"] > sound["dense"]["loss"] + 2


@on_ranks(1)
def test_blocks_are_compared_with_a_window_of_blocks(models, text, tmp_path):
    scores = retrieval_of(models / "blocks", text, tmp_path, "--topk", f"{TOPK},{LENGTH}")["attention"]
    assert scores[f"top-{LENGTH}"] == scores[f"window-{LENGTH}"] == scores["dense"]
    assert scores[f"window-{TOPK}"]["exact_match"] == 0
    assert scores[f"top-{TOPK}"] != scores[f"window-{TOPK}"]


def test_a_top_k_that_splits_a_block_is_refused(models, text):
    result = invoke(models / "blocks", text, "--topk", "32,30")
    assert result.exit_code
    assert "multiple of the block size 4, not 30" in " ".join(result.output.split())


@on_ranks(1)
def test_the_recall_of_distant_peaks_sees_broken_indexers(models, text, tmp_path):
    sound, broken = (evaluate(models / name, text, tmp_path)[0]["recall"] for name in ("sound", "broken"))
    assert sound["distant"] > 0.9
    assert broken["distant"] < broken["random"]
    assert sound["indexer"] - broken["indexer"] < 0.1  # the mean over all heads hardly notices


@pytest.mark.parametrize("flags", [("--cp", 3), ("--cp", 1, "--chat-template", "chat.jinja")], ids=["cp", "chat"])
@on_ranks(3)
def test_the_scores_are_those_of_one_process(models, text, tmp_path, flags):
    os.chdir(models)
    found = retrieval_of(models / "sound", text, tmp_path, *flags)["by_length_and_task"]
    tokenizer, model = byte_tokenizer(), from_pretrained(models / "sound")
    tokenizer.chat_template = TEMPLATE
    with mock.patch("datasets.config.HF_DATASETS_CACHE", tmp_path):
        probes = RetrievalProbes(corpus_of(text), tokenizer, chat="chat.jinja" in flags)
    for task, row in zip(Task, found, strict=True):
        probe = probes.probe(task, LENGTH)
        ids = torch.from_numpy(probe.input_ids)
        with torch.no_grad():
            logits = model(ids[None]).logits[0].roll(1, 0)
        answers = [question.answer for question in probe.questions]
        positions = [position for answer in answers for position in answer]
        loss = torch.nn.functional.cross_entropy(logits[positions], ids[positions])
        matches = sum(torch.equal(logits[answer].argmax(1), ids[answer]) for answer in answers)
        expected = {"loss": float(loss), "exact_match": matches / len(answers)}
        assert (row["task"], row["questions"]) == (task, len(answers))
        assert row["attention"][f"top-{TOPK}"] == pytest.approx(expected, rel=1e-3, abs=1e-4)


@pytest.mark.parametrize("suffix", ["png", "svg", "pdf"])
@on_ranks(1)
def test_a_sweep_is_shown_and_drawn_and_replaces_the_last_one(models, text, tmp_path, suffix):
    flags = ("--retrieval", "--lengths", "600,500", "--topk", "16,600", "--plot", plot := tmp_path / f"plot.{suffix}")
    for _ in range(2):
        results, printed = evaluate(models / "sound", text, tmp_path, *flags)
    scores = results["retrieval"]["attention"]
    assert list(scores) == ["dense", "top-16", "window-16", "top-600", "window-600"]
    assert scores["top-600"] == scores["window-600"] == scores["dense"] != scores["window-16"]
    assert [row["length"] for row in results["retrieval"]["by_length"]] == [500, 600]
    assert all(words in printed for words in ("Window-16", "500 tokens, chain", "600 tokens, code", "depth 10%"))
    assert suffix.encode() in plot.read_bytes()[:200].lower()


@on_ranks(1)
def test_a_sweep_of_the_loss_and_a_model_without_indexers(models, text, tmp_path):
    dense = evaluate(models / "dense", text, tmp_path)[0]
    narrow, wide = evaluate(models / "sound", text, tmp_path, "--topk", "16,4096", "--window")[0]["sweep"]
    assert (narrow["topk"], narrow["attention"], wide["topk"]) == (16, "window", 4096)
    assert wide["lm_loss"] == dense["lm_loss"] != narrow["lm_loss"]
    assert list(retrieval_of(models / "dense", text, tmp_path)["attention"]) == ["dense"]


@pytest.mark.parametrize(
    ("model", "flags", "message"),
    [
        ("sound", "--plot a.png", "--plot needs --retrieval"),
        ("sound", "--topk 2,048", "positive integers"),
        ("sound", "--window --stage base", "does not take --window"),
        ("sound", "--retrieval --stage base", "does not take --stage"),
        ("sound", "--retrieval --lengths 512 --seq-len 512", "either --lengths or --seq-len"),
        ("sound", "--retrieval --lengths 40", "40 are too few"),
        ("sound", "--retrieval --lengths 5000", "past the model's 4096 positions"),
        ("sound", "--retrieval --chat", "has none"),
        ("sound", "--retrieval --plot a.txt", "must name a .png"),
        ("sound", "--retrieval --plot mine.png", "not an earlier plot"),
        ("dense", "--retrieval --topk 8", "longshard convert --model"),
    ],
)
def test_a_mistake_is_refused_before_any_work(models, text, tmp_path, monkeypatch, model, flags, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.png").write_bytes(b"\x89PNG")
    result = invoke(models / model, text, *flags.split())
    assert result.exit_code == 1
    assert message in " ".join(result.output.split())


@pytest.fixture(scope="module")
def warm_up(tmp_path_factory, text):
    model = save_converted(tmp_path_factory.mktemp("converted"), changes={"vocab_size": 257})
    steps = {"base_steps": 1, "dense_steps": 2, "steps": 5, "save_every": 4, "keep": 1}
    return {"model": model, "data": text, "tokenizer": "bytes", "seq_len": 500, "recall": False, **steps}


@on_ranks(1)
def test_only_the_indexers_train_on_lookups(warm_up, text, tmp_path):
    own_bytes, is_made_up = {256, *byte_tokenizer().encode("0123456789 times.\n")}, []

    def recording(*arguments, original=trainer.micro_batches):
        (micro,) = original(*arguments)
        has_jumps = bool(micro["position_ids"].max() >= 500)
        is_made_up.append((not own_bytes.issuperset(micro["input_ids"][0].tolist()), has_jumps))
        return [micro]

    with mock.patch.object(trainer, "micro_batches", recording):
        printed = train_on_these_ranks(tmp_path / "run", **warm_up)
    assert is_made_up == [(stage == "dense",) * 2 for stage in read_metrics(tmp_path / "run", "stage")]
    assert all(words in printed for words in ("Dense", "Top-6", "Window-6", "many keys"))
    kept = sorted(path.name for path in (tmp_path / "run/checkpoints").iterdir())
    assert kept == [f"step-{step:08}" for step in (1, 3, 5)]


def test_the_warm_up_is_the_same_on_any_mesh(warm_up, tmp_path):
    flags = warm_up | {"batch_size": 2, "retrieval": False}
    for name, mesh in {"one": {"ranks": 1}, "cp": {"ranks": 2, "cp": 2, "offload": True}, "data": {"ranks": 2}}.items():
        train_forked(tmp_path / name, **flags, **mesh)
        found, expected = (read_metrics(tmp_path / each, "lm_loss", "indexer_loss") for each in (name, "one"))
        assert found == pytest.approx(expected, rel=1e-3)


def test_a_run_from_before_the_lookups_keeps_its_plain_warm_up(warm_up, tmp_path):
    flags = warm_up | {"retrieval": False}
    train_forked(tmp_path / "unbroken", **flags, indexer_warmup="plain")
    run = shutil.copytree(tmp_path / "unbroken", tmp_path / "run")
    for name in ("model", "checkpoints/step-00000003", "checkpoints/step-00000005"):
        shutil.rmtree(run / name)
    record = json.loads((run / "run.json").read_text()) | {"exported": None}
    del record["settings"]["--indexer-warmup"]
    (run / "run.json").write_text(json.dumps(record))
    assert "Resuming after step 1" in train_forked(run, **flags)
    measured = ("lm_loss", "indexer_loss", "learning_rate")
    assert read_metrics(run, *measured) == read_metrics(tmp_path / "unbroken", *measured)


def test_pretrained_indexers_get_no_lookups(tmp_path):
    words = ["train", "--output", str(tmp_path), "--indexer-warmup", "retrieval", "--data", __file__]
    assert "that longshard convert has added" in CliRunner().invoke(app, words).output
