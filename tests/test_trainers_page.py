"""The code of the manual's pages on trainers."""

import os
import re
import subprocess

import datasets
import pytest
from transformers import AutoTokenizer

from longshard.data import byte_tokenizer
from tests.support.command import torchrun
from tests.support.corpora import write_rows
from tests.support.dense_models import save_converted
from tests.support.hf_models import stored_weights
from tests.support.manual import DOCS, blocks, run_page
from tests.support.on_policy import prompts
from tests.support.ranks import on_ranks
from tests.support.trainers import launched, make_trainer, rows_for, run, save_model


@on_ranks(2)
def test_the_pages_blocks_train_and_save(tmp_path):
    os.chdir(tmp_path)
    page = {"path": save_model(tmp_path), "chats": datasets.Dataset.from_list(rows_for("SFTTrainer"))}
    with launched():
        for block in blocks("python", "trainers"):
            exec(block, page)
        trainer = make_trainer("Trainer", page["model"], tmp_path, classes={"Trainer": page["FocalTrainer"]})
        focal = run(trainer)
        assert len(trainer.predict(trainer.eval_dataset).predictions) == 8
    before, after = stored_weights(tmp_path / "model"), stored_weights(tmp_path / "runs/sft")
    assert not before["lm_head.weight"].equal(after["lm_head.weight"])
    assert focal.gradients["lm_head.weight"].any()


@pytest.mark.slow
def test_the_example_trains_and_generates(tmp_path):
    folder, tokenizer = save_converted(tmp_path, changes={"vocab_size": 300}, topk=64), byte_tokenizer()
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
    tokenizer.save_pretrained(folder)
    command = [*torchrun(2), DOCS / "examples/sft_chats.py", folder, tmp_path / "out", "--steps", "6"]
    printed = subprocess.check_output(command, text=True, timeout=200)
    assert "indexer_loss" in printed
    assert "What does str.upper do?<|im_end|>\n<|im_start|>assistant\n" in printed
    assert "<|im_end|>" in AutoTokenizer.from_pretrained(tmp_path / "out").chat_template


@on_ranks(2)
def test_the_page_on_reinforcement_learning_and_distillation(tmp_path):
    os.chdir(tmp_path)
    with launched():
        run_page("reinforcement", path=save_model(tmp_path), prompts=prompts(), steps=1)
    for name in ("grpo", "distilled"):
        before, after = stored_weights(tmp_path / "model"), stored_weights(tmp_path / "runs" / name / "checkpoint-1")
        assert before.keys() == after.keys()
        assert any(not before[key].equal(after[key]) for key in before)


def save_with_bytes(tmp_path):
    folder, tokenizer = save_converted(tmp_path, changes={"vocab_size": 300}, topk=64), byte_tokenizer()
    tokenizer.chat_template = "{% for message in messages %}{{ message.content }}{% endfor %}"
    tokenizer.save_pretrained(folder)
    return folder


@pytest.mark.slow
def test_the_example_of_grpo_reports_on_held_out_prompts(tmp_path):
    words = [
        DOCS / "examples/grpo_lookups.py",
        save_with_bytes(tmp_path),
        tmp_path / "out",
        "--steps=1",
        "--held-out=16",
    ]
    assert "held-out prompts: 0% before" in subprocess.check_output([*torchrun(2), *words], text=True, timeout=200)


@pytest.mark.slow
def test_the_example_of_distillation_lowers_the_divergence(tmp_path):
    write_rows(tmp_path / "text.jsonl", [{"text": "High water at Brest comes later each day. " * 7}])
    words = [DOCS / "examples/distill_text.py", save_with_bytes(tmp_path), tmp_path / "text.jsonl", tmp_path / "out"]
    printed = subprocess.check_output(
        [*torchrun(2), *words, "--seq-len=256", "--lr=1e-3", "--steps=16"], text=True, timeout=200
    )
    first, *_, last = map(float, re.findall(r"divergence (\S+)", printed))
    assert last < first / 2
