"""A model of the hub is read, and exported, from one commit."""

import json

import pytest

from longshard.dtensor import init_mesh
from longshard.train import export_pretrained, load_pretrained
from tests.support.hf_models import tiny_dense_model
from tests.support.hub import Hub
from tests.support.ranks import on_ranks


@on_ranks(1)
def test_a_revision_is_loaded_and_its_files_are_carried_over_though_main_has_moved(tmp_path):
    hub, mesh, commits = Hub(tmp_path / "hub"), init_mesh(), []
    for layers in (1, 2):
        model = tiny_dense_model("llama", num_hidden_layers=layers)
        model.generation_config.max_length = 100 * layers
        model.save_pretrained(tmp_path / str(layers))
        commits.append(hub.push("acme/tiny", tmp_path / str(layers)))
    assert len(load_pretrained("acme/tiny", mesh, stage="base").model.layers) == 2
    model = load_pretrained("acme/tiny", mesh, revision=commits[0], stage="base")
    assert (len(model.model.layers), model.name_or_path) == (1, "acme/tiny")
    export_pretrained(model, tmp_path / "out")
    assert json.loads((tmp_path / "out/generation_config.json").read_text())["max_length"] == 100

    with pytest.raises(ValueError, match="The revision v2 of acme/tiny is neither"):
        load_pretrained("acme/tiny", mesh, revision="v2")
    with pytest.raises(ValueError, match="has no revisions"):
        load_pretrained(tmp_path / "1", mesh, revision="main")
