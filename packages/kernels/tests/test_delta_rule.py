"""The gated delta rule: each backend against the definition, and the operator's checks."""

import math
import re
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch.autograd.graph import saved_tensors_hooks

from longshard.kernels import backend_choices, choice, delta_rule, register_backend, tiled
from tests.support.compare import assert_near, relative_error
from tests.support.delta_inputs import delta_inputs, with_gradients

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
by_channel = pytest.mark.parametrize("by_channel", [False, True], ids=["by head", "by channel"])


@pytest.fixture(params=["torch", "numba"])
def backend(request, monkeypatch):
    if request.param == "numba":
        pytest.importorskip("numba")
    monkeypatch.setattr(tiled.delta, "SPAN_VALUES", 3 * 4 * 64 * 64)  # three chunks, so that states cross spans
    return request.param


def run(backend, inputs, **options):
    return with_gradients(partial(delta_rule, backend=backend, **options), inputs)


def exact(inputs, **options):
    return run("reference", {name: each.double() for name, each in inputs.items()}, **options)


def assert_all_near(found, expected, tolerance):
    assert found.keys() == expected.keys()
    for name, wanted in expected.items():
        assert_near(found[name].double(), wanted, tolerance, name)


def test_the_reference_gives_what_is_worked_out_by_hand():
    ones, value = torch.ones(2, 1, 1), torch.tensor([4.0, 10.0]).view(2, 1, 1)
    log_decay, beta = torch.full((2, 1), math.log(0.5)), torch.full((2, 1), 0.25)
    output, state = delta_rule(2 * ones, ones, value, log_decay, beta, return_state=True, backend="reference")
    # The state is 0.25 * 4 = 1, and then 0.5 + 0.25 * (10 - 0.5) = 2.875.
    assert (output.flatten().tolist(), state.item()) == (pytest.approx([2, 5.75]), pytest.approx(2.875))


@by_channel
@pytest.mark.parametrize("states", [False, True], ids=["from zeros", "with states"])
@pytest.mark.parametrize("lengths", [[1], [64], [513], [3, 256, 1, 300, 65]], ids=str)
def test_results_and_gradients_equal_the_definitions(backend, by_channel, states, lengths):
    inputs = delta_inputs(sum(lengths), by_channel=by_channel)
    if states:
        inputs["initial_state"] = torch.randn(len(lengths), 4, 12, 20)
    options = {"lengths": lengths, "return_state": states}
    found, expected = run(backend, inputs, **options), exact(inputs, **options)
    if lengths == [1] and not states:  # there is nothing to decay
        assert found.pop("log_decay").abs().max() == expected.pop("log_decay").abs().max() == 0
    assert_all_near(found, expected, 1e-5)


@by_channel
@pytest.mark.parametrize(("width", "value_width"), [(1, 3), (33, 7), (128, 256)])
def test_any_widths_in_a_batch_whose_tensors_are_not_contiguous(backend, by_channel, width, value_width):
    inputs = delta_inputs(2, 70, by_channel=by_channel, key_heads=1, heads=3, width=width, value_width=value_width)
    inputs["initial_state"] = torch.randn(2, 2, 3, width, value_width)
    inputs = {name: each.mT.contiguous().mT for name, each in inputs.items()}
    options = {"lengths": [66, 4], "return_state": True}
    found = run(backend, inputs, **options)
    assert_all_near(found, exact(inputs, **options), 1e-5)
    last_row = {name: each[1] for name, each in inputs.items()}
    assert_near(found["output"][1], delta_rule(**last_row, **options, backend=backend)[0], 1e-5)


@by_channel
@pytest.mark.parametrize("rate", [0, 5, 1e4, math.inf])
def test_no_decay_and_any_fast_decay_are_exact_beside_slow_decay(backend, by_channel, rate):
    inputs = delta_inputs(200, by_channel=by_channel)
    inputs["log_decay"][torch.rand(inputs["log_decay"].shape) < 0.2] = -rate
    assert_all_near(run(backend, inputs), exact(inputs), 1e-4)


@by_channel
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_precision_rounds_only_the_results_even_under_autocast(backend, by_channel, dtype):
    inputs = delta_inputs(300, by_channel=by_channel, dtype=dtype)
    with torch.autocast("cpu", dtype):
        found = run(backend, inputs, return_state=True)
    for name, wanted in exact(inputs, return_state=True).items():
        assert found[name].dtype == (dtype if name in ("output", "query", "key", "value") else torch.float32)
        rounding = relative_error(wanted.to(found[name].dtype).double(), wanted)
        assert relative_error(found[name].double(), wanted) < 1.1 * rounding + 1e-5, name


@by_channel
def test_the_torch_backend_is_exact_in_fp64(by_channel):
    inputs = delta_inputs(150, by_channel=by_channel, dtype=torch.float64)
    assert_all_near(run("torch", inputs, return_state=True), exact(inputs, return_state=True), 1e-12)


def test_a_loss_on_the_final_state_alone_has_its_gradients(backend):
    def state_only(name, query, **others):
        return None, delta_rule(query, **others, return_state=True, backend=name)[1] + 0 * query.sum()

    inputs = delta_inputs(80, by_channel=True)
    found, expected = (with_gradients(partial(state_only, name), inputs) for name in (backend, "reference"))
    assert torch.equal(found.pop("query"), expected.pop("query"))
    assert_all_near(found, expected, 1e-5)


@by_channel
@pytest.mark.parametrize("name", ["query", "key", "value", "log_decay", "beta"])
def test_a_nan_stays_in_its_sequence(backend, by_channel, name):
    inputs = delta_inputs(30, by_channel=by_channel)
    expected = run(backend, inputs, lengths=[20, 10])
    inputs[name][:20] = math.nan
    for result, found in run(backend, inputs, lengths=[20, 10]).items():
        assert torch.equal(found[20:], expected[result][20:]), result


def test_tiny_gradients_are_not_lost(backend):
    def scaled(name, **inputs):
        return 1e-22 * delta_rule(**inputs, backend=name)[0], None

    inputs = delta_inputs(600, by_channel=False, rate=0.002)
    found, expected = (with_gradients(partial(scaled, name), inputs)["value"] * 1e22 for name in (backend, "reference"))
    assert_near(found, expected, 1e-5)


def test_backward_saves_little_beyond_the_inputs(backend):
    inputs, saved = delta_inputs(1024, by_channel=True, width=64, value_width=64), {}
    with saved_tensors_hooks(lambda each: saved.setdefault(each.untyped_storage().data_ptr(), each), lambda each: each):
        delta_rule(**{name: each.requires_grad_() for name, each in inputs.items()}, backend=backend)
    assert sum(each.untyped_storage().nbytes() for each in saved.values()) < 1.5 * sum(
        x.nbytes for x in inputs.values()
    )


def test_numba_is_chosen_and_gives_the_same_bits_on_any_number_of_threads():
    pytest.importorskip("numba")
    inputs, before = delta_inputs(900, by_channel=True, width=32, value_width=48), torch.get_num_threads()
    try:
        results = [(torch.set_num_threads(count), run(None, inputs, lengths=[600, 7, 293]))[1] for count in (1, 3)]
    finally:
        torch.set_num_threads(before)
    assert all(torch.equal(results[0][name], each) for name, each in results[1].items())
    assert {each.backend for each in backend_choices() if "width=32, value=48" in each.shape} == {"numba"}


def test_a_backend_that_forgets_its_initial_state_gives_way(monkeypatch):
    def forgetful(inputs, initial, lengths, with_state):
        return tiled.OPERATORS.delta_rule(inputs, 0 * initial, lengths, with_state)

    for name in ("_CHOICES", "_REGISTERED", "_REGISTERED_FOR_DEVICE", "_FOR_DEVICE"):
        monkeypatch.setattr(choice, name, {})
    register_backend("forgetful", SimpleNamespace(delta_rule=forgetful), default_for="cpu")
    with pytest.warns(RuntimeWarning, match="its output is off"):
        delta_rule(**delta_inputs(5, by_channel=False))
    assert [each.backend for each in backend_choices()] == ["torch"]


def test_an_accelerators_other_backends_are_not_tried(monkeypatch):
    monkeypatch.setattr(choice, "_CHOICES", {})
    monkeypatch.setitem(choice._FOR_DEVICE, "cpu", [*choice._FOR_DEVICE["cuda"], "npu"])
    delta_rule(**delta_inputs(5, by_channel=False))
    (chosen,) = backend_choices()
    assert (chosen.backend, re.findall(r"not (\w+): ", chosen.reason)) == ("torch", ["fla"])


def test_it_runs_on_meta_tensors():
    inputs = {name: each.to("meta") for name, each in delta_inputs(2, 100, by_channel=True).items()}
    found = run(None, inputs, lengths=[30, 70], return_state=True)
    assert (found["output"].shape, found["state"].shape) == ((2, 100, 4, 20), (2, 2, 4, 12, 20))


def test_it_compiles_as_one_graph():
    pytest.importorskip("numba")
    inputs, operator = delta_inputs(300, by_channel=False), partial(delta_rule, lengths=[290, 10], return_state=True)
    found = with_gradients(torch.compile(operator, fullgraph=True, backend="aot_eager"), inputs)
    assert all(torch.equal(found[name], each) for name, each in with_gradients(operator, inputs).items())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"lengths": [4, 4]}, "add up to 8, but a row has 9"),
        ({"lengths": [9, 0]}, "length must be an integer of at least 1"),
        ({"lengths": [4.5, 4.5]}, "length must be an integer"),
        ({"key": torch.ones(9, 1, 12)}, r"key must have the shape \[9, 2, 12\]"),
        ({"value": torch.ones(9, 3, 20)}, "3 value heads are no multiple of the 2 key heads"),
        ({"value": torch.ones(9, 4, 20).double()}, "value must be torch.float32"),
        ({"value": torch.ones(9, 4, 0)}, "must not be empty"),
        ({"log_decay": torch.zeros(9, 4, 20)}, r"log_decay must have the shape \[9, 4, 12\]"),
        ({"log_decay": torch.full((9, 4), 0.9)}, "Pass the logarithm"),
        ({"beta": 0.5}, "beta must be a tensor"),
        ({"initial_state": torch.ones(4, 12, 20)}, r"initial_state must have the shape \[1, 4, 12, 20\]"),
        ({"initial_state": torch.ones(1, 4, 12, 20).bfloat16()}, "initial_state must be torch.float32"),
        ({"backend": "triton"}, "it has no delta_rule"),
    ],
    ids=lambda each: "" if isinstance(each, dict) else each,
)
def test_wrong_arguments_are_named(changes, message):
    with pytest.raises(ValueError, match=message):
        delta_rule(**delta_inputs(9, by_channel=False) | changes)
