"""Backends that a user adds with `register_backend`."""

import os
import re
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from longshard import kernels
from longshard.kernels import choice, reference
from longshard.kernels.backend import AttentionOutputs, SoftmaxStats
from tests.support.dsa_inputs import (
    SCALE,
    dsa_layer,
    latent_inputs,
    latent_layer,
    leaves,
    random_inputs,
    with_gradients,
)
from tests.support.manual import DOCS, PAGES, blocks

pytestmark = pytest.mark.filterwarnings("error:The .* backend failed")

OPERATORS = ["lightning_indexer", "sparse_attention", "sparse_indexer_loss"]
OPERATORS += ["dense_attention", "indexer_softmax_stats", "dense_indexer_loss"]
ALL_SIX = SimpleNamespace(**{name: getattr(reference, name) for name in OPERATORS})


@pytest.fixture(autouse=True)
def _nothing_registered(monkeypatch):
    for name in ("_CHOICES", "_REGISTERED", "_REGISTERED_FOR_DEVICE"):
        monkeypatch.setattr(choice, name, {})


class DenseOnly:
    """Written with public names alone, for one key head."""

    def __init__(self, factor=1):
        self.factor = factor

    def unsupported_reason(self, kind):
        return None if kind.key_heads == 1 else "it takes one key head"

    def dense_attention(self, attention, value, ranges):
        logits = attention.query @ attention.key[:, 0].T + attention.query_rope @ attention.key_rope[:, 0].T
        keys, (start, end) = torch.arange(len(value)), ranges[:, None].split(1, 2)
        logits = (attention.scale * logits).masked_fill((keys < start) | (keys >= end), -torch.inf)
        row_max = logits.detach().amax(2)
        row_sum = (logits - row_max[..., None]).exp().sum(2)
        return AttentionOutputs(self.factor * logits.softmax(2) @ value[:, 0], SoftmaxStats(row_max, row_sum))


def run(tensors, layer=dsa_layer, **options):
    x = leaves(tensors)
    return with_gradients(layer(kernels, x, **options), x)


def choice_for(operator):
    """The backend and the reason of the operator's latest kind of call."""
    return {each.operator: (each.backend, each.reason) for each in kernels.backend_choices()}[operator]


def test_a_default_backend_runs_the_operators_that_it_has():
    kernels.register_backend("mine", DenseOnly(), default_for="cpu")
    found = run(random_inputs(9))
    assert choice_for("dense_attention") == ("mine", "registered for cpu")
    torch.testing.assert_close(found, run(random_inputs(9), backend="reference"))


@pytest.mark.parametrize(
    ("operator", "reason"),
    [("dense_attention", "it takes one key head"), ("dense_indexer_loss", "it has no dense_indexer_loss")],
)
def test_the_devices_own_backend_runs_what_a_default_backend_cannot(operator, reason):
    kernels.register_backend("mine", DenseOnly(), default_for="cpu")
    dsa_layer(kernels, random_inputs(9, key_heads=2, dtype=torch.float32))
    assert choice_for(operator) == ("numba", f"not mine: {reason}")


def test_a_backend_that_is_no_default_runs_only_when_it_is_named():
    kernels.register_backend("mine", ALL_SIX)
    run(random_inputs(9))
    assert choice_for("dense_attention")[0] == "torch"
    run(random_inputs(9), backend="mine")
    assert choice_for("dense_attention") == ("mine", "asked for")


def test_a_named_backend_refuses_an_operator_that_it_lacks():
    kernels.register_backend("mine", DenseOnly())
    with pytest.raises(ValueError, match="it has no lightning_indexer"):
        run(random_inputs(9), topk=3, backend="mine")


def test_a_wrong_default_backend_fails_its_check_even_after_a_sound_one_of_its_name():
    kernels.register_backend("mine", DenseOnly(), default_for="cpu")
    expected = run(random_inputs(9))
    kernels.register_backend("mine", DenseOnly(factor=2), default_for="cpu")
    with pytest.warns(RuntimeWarning, match="The mine backend failed its check of dense_attention.*output is off"):
        torch.testing.assert_close(run(random_inputs(9)), expected)


def test_a_default_backend_that_forgets_the_target_fails_its_check():
    forgetful = SimpleNamespace(sparse_attention=lambda *inputs: reference.sparse_attention(*inputs[:-1], False))
    kernels.register_backend("mine", forgetful, default_for="cpu")
    x, indices = random_inputs(4), torch.zeros(2, 4, 1, 1, dtype=torch.int32)
    with pytest.warns(RuntimeWarning, match="it returned no target"):
        kernels.sparse_attention(x["query"], x["key"], x["key"], indices, scale=SCALE, return_target=True)


@pytest.mark.parametrize(("takes_target", "results"), [(True, 4), (False, 3)])
def test_an_optional_target_never_costs_the_default_backend(takes_target, results):
    def unsupported_reason(kind):
        return "it has no target" if kind.target and not takes_target else None

    kernels.register_backend(
        "mine", SimpleNamespace(**vars(ALL_SIX), unsupported_reason=unsupported_reason), default_for="cpu"
    )
    x, indices = random_inputs(4), torch.zeros(2, 4, 1, 1, dtype=torch.int32)
    found = kernels.sparse_attention(x["query"], x["key"], x["key"], indices, scale=SCALE, return_target="auto")
    assert (len(found), choice_for("sparse_attention")[0]) == (results, "mine")


@pytest.mark.parametrize(("topk", "rank"), [(9, 40), (None, 7), (None, 40)], ids=["sparse", "dense", "expanded"])
def test_the_latent_operators_are_derived_from_the_others(topk, rank):
    kernels.register_backend("mine", ALL_SIX, default_for="cpu")
    x = latent_inputs(20, rank=rank)
    found = run(x, latent_layer, topk=topk)
    assert {each.backend for each in kernels.backend_choices()} == {"mine"}
    torch.testing.assert_close(found, run(x, latent_layer, topk=topk, backend="reference"))


def test_a_default_backend_compiles_into_one_graph():
    kernels.register_backend("mine", DenseOnly(factor=1.01), default_for="cpu")  # within the check's tolerance
    x = random_inputs(9)

    def attend(**options):
        return kernels.dense_attention(x["query"], x["key"], x["key"], scale=SCALE, **options)[0]

    found = torch.compile(attend, fullgraph=True, backend="eager")()
    torch.testing.assert_close(found, 1.01 * attend(backend="reference"))


@pytest.mark.parametrize(
    ("name", "backend", "default_for", "message"),
    [
        ("triton", ALL_SIX, None, "a name of its own"),
        ("", ALL_SIX, None, "a name of its own"),
        ("mine", object(), None, "at least one of these functions"),
        ("mine", DenseOnly, None, "an instance of DenseOnly"),
        ("mine", ALL_SIX, "gpu", "must be a device type"),
    ],
    ids=["built-in name", "no name", "no operator", "a class", "no device type"],
)
def test_a_wrong_registration_is_refused(name, backend, default_for, message):
    with pytest.raises(ValueError, match=message):
        kernels.register_backend(name, backend, default_for=default_for)


@pytest.mark.slow
@pytest.mark.parametrize("is_sound", [True, False], ids=["as written", "with a fault"])
def test_the_manuals_line_runs_the_conformance_suite_on_its_backend(is_sound, tmp_path):
    code = blocks("python", "add-a-backend")[0]
    (tmp_path / "my_kernels.py").write_text(code if is_sound else code.replace(".mean((1, 2))", ".sum((1, 2))"))
    line = re.search(r"`(pytest .*?)`", PAGES["add-a-backend"])[1]
    variables = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    command = [sys.executable, "-m", *line.split(), "--exitfirst"]
    result = subprocess.run(command, cwd=DOCS.parent, env=variables, capture_output=True, text=True)
    assert result.returncode == (0 if is_sound else 1), result.stdout
    assert (" passed" if is_sound else "test_attention_hands_its_target_to_the_loss") in result.stdout
