"""Runs whose chat template writes today's date."""

import datetime
import json
import os
import shutil
import time

import pytest
import torch.distributed as dist

from tests.support.chats import DATED, chat
from tests.support.command import read_metrics, train_on_these_ranks
from tests.support.corpora import write_rows
from tests.support.ranks import on_ranks


def go_to_day(day):
    """These zones are 26 hours apart, so their dates always differ."""
    os.environ["TZ"] = ("WEST12", "EAST-14")[day]
    time.tzset()
    return datetime.date.today().isoformat()


def record_of(run):
    return json.loads((run / "run.json").read_text())


@pytest.fixture
def flags(tmp_path):
    (tmp_path / "dated.jinja").write_text(DATED)
    data = write_rows(tmp_path / "a.jsonl", [{"messages": chat(text, "b")} for text in ("a", "held out")])
    return {"data": data, "chat_template": tmp_path / "dated.jinja", "seq_len": 200, "recall": False, "save_every": 1}


@on_ranks(1)
def test_a_run_resumes_on_another_day_without_its_cache(tmp_path, flags):
    flags["eval_data"] = write_rows(tmp_path / "held.jsonl", [{"messages": chat("held out", "b")}])
    first = go_to_day(0)
    train_on_these_ranks(tmp_path / "run", steps=1, **flags)
    shutil.rmtree(tmp_path / "datasets")
    go_to_day(1)
    printed = train_on_these_ranks(tmp_path / "run", steps=2, **flags)
    assert ("Resuming after step 1" in printed, "1 documents are held out" in printed) == (True, True)
    assert record_of(tmp_path / "run")["date"] == first


@on_ranks(2)
def test_ranks_take_the_first_ranks_date(tmp_path, flags):
    today = go_to_day(dist.get_rank())
    train_on_these_ranks(tmp_path / "run", steps=1, cp=2, **flags)
    assert (record_of(tmp_path / "run")["date"] == today) == (dist.get_rank() == 0)
    assert read_metrics(tmp_path / "run", "step") == [1]


@on_ranks(1)
def test_a_run_without_a_date_gets_one_only_with_new_data(tmp_path, flags):
    go_to_day(0)
    train_on_these_ranks(run := tmp_path / "run", steps=1, **flags)
    (run / "run.json").write_text(json.dumps({key: value for key, value in record_of(run).items() if key != "date"}))
    assert "Resuming after step 1" in train_on_these_ranks(run, steps=2, **flags)
    today = go_to_day(1)
    assert "Resuming after step 2" in train_on_these_ranks(run, steps=3, **flags)
    assert record_of(run)["date"] is None
    write_rows(flags["data"], [{"messages": chat("new", "b")}])
    train_on_these_ranks(run, steps=4, new_data=True, **flags)
    assert record_of(run)["date"] == today
