"""TensorBoard, Weights & Biases and MLflow, all offline."""

import json
import os
import shutil
import socket
import sys
import threading
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import yaml
from accelerate import tracking
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from wandb.proto.wandb_internal_pb2 import Record

from longshard.cli.train import trackers
from tests.support.command import Command, command_line, read_metrics, train

# wandb's system monitor is not under test, and on some clouds it asks for the machine's metadata.
OFFLINE = {"WANDB_MODE": "offline", "WANDB_X_DISABLE_STATS": "true", "WANDB_X_DISABLE_META": "true"}
SMALL = {"seq_len": 20, "recall": False, "steps": 3}


def forbid_the_network(notes):
    """Make Python refuse every connection but one to a Unix socket, and note each attempt."""

    def refuse(event, arguments):
        if event == "socket.getaddrinfo" or (event == "socket.connect" and arguments[0].family != socket.AF_UNIX):
            notes.write_text(repr(arguments))
            raise OSError("The tests are offline.")

    sys.addaudithook(refuse)


@pytest.fixture(scope="module")
def resumed(tmp_path_factory, text):
    """A run on two ranks with all three trackers. It lost its third step, and was then resumed up to a fourth."""
    folder = tmp_path_factory.mktemp("trackers")
    output, offline = folder / "my-run", partial(forbid_the_network, folder / "network")
    flags = SMALL | {"data": text, "cp": 2, "save_every": 2, "tensorboard": True, "tracker": ["wandb", "mlflow"]}
    # Without pytest's variable, MLflow behaves as it does for a user.
    clean = {name: value for name, value in os.environ.items() if not name.startswith(("WANDB", "MLFLOW", "PYTEST"))}
    homes = {f"WANDB_{kind}_DIR": str(folder) for kind in ("CACHE", "CONFIG", "DATA")}
    with mock.patch.dict(os.environ, clean | OFFLINE | homes, clear=True):
        printed = train(output, offline, tracker_project="mine", **flags)
        for lost in ("checkpoints/step-00000003", "model"):
            shutil.rmtree(output / lost)
        printed += train(output, offline, tracker_project="mine", **flags | {"steps": 4})
    assert "Resuming after step 2" in printed
    assert "Warning" not in printed
    return output


def test_offline_trackers_try_no_network(resumed):
    assert not (resumed.parent / "network").exists(), (resumed.parent / "network").read_text()


def test_tensorboard_has_each_step_once(resumed):
    events = EventAccumulator(str(resumed / "tensorboard")).Reload().Scalars("lm_loss")
    assert [event.step for event in events] == [1, 2, 3, 4]
    assert [event.value for event in events] == pytest.approx(read_metrics(resumed, "lm_loss"))


def wandb_records(file):
    """Read wandb's offline log. It has LevelDB's format, and a short run fits into its first block."""
    content, start = file.read_bytes(), 7
    assert len(content) < 2**15
    while start < len(content):
        stop = start + 7 + int.from_bytes(content[start + 4 : start + 6], "little")
        yield Record.FromString(content[start + 7 : stop])
        start = stop


def test_wandb_continues_one_run(resumed):
    records = [record for file in sorted(resumed.glob("wandb/offline-*/*.wandb")) for record in wandb_records(file)]
    first, second = (record.run for record in records if record.HasField("run"))
    assert (first.run_id, first.project, first.display_name) == (second.run_id, "mine", "my-run")
    rows = [
        {item.key or item.nested_key[0]: json.loads(item.value_json) for item in record.history.item}
        for record in records
        if record.HasField("history")
    ]
    assert [row["step"] for row in rows] == [1, 2, 3, 3, 4]
    assert list({row["step"]: row["lm_loss"] for row in rows}.values()) == read_metrics(resumed, "lm_loss")


@pytest.fixture
def mlflow_run(resumed):
    """The folder of the only run in MLflow's store, which is plain text."""
    (metrics,) = resumed.glob("mlflow/*/*/metrics")
    return metrics.parent


def test_mlflow_continues_one_run(resumed, mlflow_run):
    rows = [line.split() for line in (mlflow_run / "metrics/lm_loss").read_text().splitlines()]
    assert [int(row[2]) for row in rows] == [1, 2, 3, 3, 4]
    assert list({row[2]: float(row[1]) for row in rows}.values()) == read_metrics(resumed, "lm_loss")
    run, experiment = (yaml.safe_load((folder / "meta.yaml").read_text()) for folder in (mlflow_run, mlflow_run.parent))
    finished = 3
    assert (run["run_name"], experiment["name"], run["status"]) == ("my-run", "mine", finished)


def test_mlflow_gets_a_changed_flag_as_a_tag(mlflow_run):
    assert [(mlflow_run / name).read_text() for name in ("params/steps", "tags/resumed.steps")] == ["3", "4"]


def test_the_stored_flags_of_a_run_that_has_grown_say_that_they_only_resume_it(resumed):
    assert "does not repeat it" in (resumed / "config.yaml").read_text()
    assert "does not repeat it" not in (resumed / "config.old-1.yaml").read_text()


def test_a_moved_folder_keeps_its_run_and_a_copy_does_not(tmp_path):
    def service(name):
        return trackers._MLflow(SimpleNamespace(output=tmp_path / name), 1, is_new=False)

    (tmp_path / "first").mkdir()
    service("first")._store_id("mlflow", "abc")
    shutil.copytree(tmp_path / "first", tmp_path / "copy")
    assert [service(name)._stored_id("mlflow") for name in ("first", "copy")] == ["abc", None]
    (tmp_path / "first").rename(tmp_path / "moved")
    assert service("moved")._stored_id("mlflow") == "abc"


def fail_in_step_2():
    log = tracking.TensorBoardTracker.log

    def failing(tracker, values, step):
        if step == 2:
            raise ConnectionError("planted")
        log(tracker, values, step=step)

    tracking.TensorBoardTracker.log = failing


def test_a_tracker_that_fails_loses_only_its_own_step(tmp_path, text):
    printed = train(tmp_path, fail_in_step_2, data=text, tensorboard=True, **SMALL)
    assert printed.count("TensorBoard has failed (planted)") == 1
    assert read_metrics(tmp_path, "step") == [1, 2, 3]
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("lm_loss")
    assert [event.step for event in events] == [1, 3]


def hang():
    tracking.TensorBoardTracker.log = lambda *_, **__: threading.Event().wait()
    trackers._SECONDS_TO_FLUSH = trackers._SECONDS_TO_FINISH[trackers.Ending.FINISHED] = 0.1


def test_a_tracker_that_hangs_holds_nothing_up(tmp_path, text):
    assert "TensorBoard does not answer" in train(tmp_path, hang, data=text, tensorboard=True, **SMALL)
    assert (tmp_path / "model/config.json").exists()


def fail_to_start():
    tracking.TensorBoardTracker.start = mock.Mock(side_effect=RuntimeError("http://ann:secret@server is down"))


def test_a_tracker_that_cannot_start_stops_a_new_run(tmp_path, text):
    with Command(command_line(tmp_path, data=text, tensorboard=True, **SMALL), fail_to_start) as command:
        code, printed = command.finish()
    assert (code, "Error: TensorBoard could not be started: http://server is down" in printed) == (1, True)


def test_a_tracker_that_cannot_start_does_not_stop_a_resumed_run(tmp_path, text, resumed):
    shutil.copytree(resumed, tmp_path, dirs_exist_ok=True)
    printed = train(tmp_path, fail_to_start, data=text, tensorboard=True, **SMALL | {"steps": 5})
    assert printed.count("TensorBoard has failed (http://server is down)") == 1
    assert read_metrics(tmp_path, "step") == [1, 2, 3, 4, 5]
