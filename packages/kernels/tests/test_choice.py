"""Which built-in backend runs a call. The CPU plays the part of each device in turn."""

import copy

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from longshard import kernels
from longshard.kernels import choice, flash, npu, self_check, short_documents, tiled
from longshard.kernels.backend import CallKind
from longshard.kernels.custom_ops.attention import register_attention
from longshard.kernels.problems import Passes
from longshard.kernels.self_check import mismatch
from longshard.kernels.triton import dense
from tests.support import flash_stand_in, npu_stand_in
from tests.support.compare import assert_near
from tests.support.dsa_inputs import FULL_SIZES, PRESET_SIZE, SCALE, dsa_layer, leaves, sized_inputs, with_gradients

DEVICE = "cuda" if torch.cuda.device_count() else "cpu"


@pytest.fixture(autouse=True)
def _fresh(monkeypatch):
    monkeypatch.setattr(choice, "_CHOICES", {})
    choice._failed_check.cache_clear()
    yield
    choice._failed_check.cache_clear()


def chosen():
    return {each.operator: each.backend for each in kernels.backend_choices()}


@pytest.mark.parametrize("name", ["triton", "npu"], ids=["triton", "ascend"])
@pytest.mark.filterwarnings("error:The .* backend failed")
def test_a_sound_backend_passes_its_check_for_every_operator(name, monkeypatch):
    device, size, dtype = DEVICE, PRESET_SIZE._replace(topk=8), torch.bfloat16
    if DEVICE == "cuda":
        size = FULL_SIZES["deepseek"]
    if name == "npu":
        npu_stand_in.install()
        device, size, dtype = "cpu", FULL_SIZES["deepseek"]._replace(heads=32, index_heads=8, topk=1024), torch.float16
    monkeypatch.setitem(choice._FOR_DEVICE, device, [name])
    for topk in (size.topk, None):
        x = sized_inputs(size, 3, 3, dtype, expanded=not topk, device=device)
        x["weights"] = x["weights"].float()  # as in training
        with torch.inference_mode():
            dsa_layer(kernels, x, topk=topk, key_ranges=torch.tensor([[0, 1], [0, 2], [0, 3]]))
    assert list(chosen().values()) == [name] * 6


@pytest.fixture
def _as_on_cuda(monkeypatch):
    """Give the device CUDA's backends, and a first-use check that is short enough for the interpreter."""
    monkeypatch.setitem(choice._FOR_DEVICE, DEVICE, choice._FOR_DEVICE["cuda"])
    monkeypatch.setattr(self_check, "_cases", lambda *_: [self_check._Case(torch.tensor([[0, 2], [2, 3], [2, 12]]))])
    flash_stand_in.use(monkeypatch)


def attend(size, topk=None, ranges=None, scale=SCALE):
    """Attend on six tokens, check the output, and return the backend and the reason."""
    x = sized_inputs(size, 6, 6, torch.bfloat16, expanded=size.latent <= 256, device=DEVICE)
    tensors, options = [x["query"], x["key"], x.get("value", x["key"])], {"scale": scale, "key_ranges": ranges}
    if topk:
        tensors.append(torch.arange(topk, device=DEVICE).expand(6, 1, topk))
    operator = kernels.sparse_attention if topk else kernels.dense_attention
    found = operator(*tensors, **options)[0]
    choice_made = kernels.backend_choices()[-1]
    assert_near(found, operator(*tensors, **options, backend="reference")[0], 1e-2)
    return choice_made[2:]


@pytest.mark.usefixtures("_as_on_cuda")
@pytest.mark.filterwarnings("error:The .* backend failed")
def test_dense_attention_on_cuda_takes_torchs_own_kernels_where_they_can_run_it():
    size = PRESET_SIZE._replace(heads=2)
    assert attend(size) == ("flash", f"the fastest on {DEVICE}")
    assert attend(size, topk=4) == ("triton", f"the fastest on {DEVICE}")
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        assert attend(size) == ("triton", "not flash: torch's FlashAttention is turned off")
    assert attend(size, scale=-SCALE) == ("triton", "not flash: it takes a positive scale")
    assert attend(size._replace(latent=512))[0] == "triton"


@pytest.mark.usefixtures("_as_on_cuda")
def test_each_backend_that_fails_its_check_gives_way_to_the_next_and_torch_comes_last(monkeypatch):
    monkeypatch.setattr(flash, "_options", lambda *_: 1 / 0)
    with pytest.warns(RuntimeWarning, match="The flash backend failed.*The triton backend is next"):
        assert attend(PRESET_SIZE._replace(heads=2))[0] == "triton"
    monkeypatch.setattr(dense, "mask_arguments", lambda *_, **__: 1 / 0)
    with pytest.warns(RuntimeWarning, match="backend failed"):
        backend, reason = attend(PRESET_SIZE._replace(heads=1))
    assert (backend, [part.split(":")[0] for part in reason.split("; ")]) == ("torch", ["not flash", "not triton"])


@pytest.mark.usefixtures("_as_on_cuda")
def test_if_only_the_masked_kernels_fail_sparse_attention_gathers_on_triton(monkeypatch):
    monkeypatch.setattr(dense, "mask_arguments", lambda *_, **__: 1 / 0)
    monkeypatch.setattr(short_documents, "MIN_SAVING", 0)
    with pytest.warns(RuntimeWarning, match="under a mask, it raised ZeroDivisionError"):
        assert attend(PRESET_SIZE._replace(heads=2), topk=4, ranges=torch.tensor([[0, 6]] * 6))[0] == "triton_gather"


def test_a_backend_with_one_operator_refuses_the_others():
    with pytest.raises(ValueError, match="it has no"):
        dsa_layer(kernels, sized_inputs(PRESET_SIZE, 5, 5, torch.bfloat16), topk=4, backend="flash")


SPARSE = tiled.OPERATORS._sparse


def changed(**attributes):
    backend = copy.copy(tiled.OPERATORS)
    vars(backend).update(attributes)
    return backend


def plant_fault(monkeypatch, fault):
    """Make the device's backend a copy of the torch backend with a fault in its sparse attention.

    Returns a list that gets the number of queries of each call of the faulty operator.
    """
    calls = []

    def sparse(call):
        calls.append(len(call.query))
        return fault(call)

    monkeypatch.setattr(npu, "OPERATORS", changed(_sparse=sparse))
    monkeypatch.setattr(npu, "unsupported_reason", lambda kind: "too wide" if kind.width > 32 else None)
    monkeypatch.setattr(npu, "unsupported_keys_reason", lambda *_: None)
    monkeypatch.setitem(choice._FOR_DEVICE, "cpu", ["npu"])
    return calls


def without_the_last_gradients(call):
    """Drop the gradients of all but the first 60 slots, which only long rows can show."""
    cut = call.indices_or_ranges.clone()
    cut[:, 60:] = -1
    whole, part = SPARSE(call), SPARSE(call._replace(indices_or_ranges=cut))
    return whole._replace(output=whole.output.detach() + part.output - part.output.detach())


FAULTS = {
    "output is off": lambda call: SPARSE(call._replace(indices_or_ranges=call.indices_or_ranges.clamp_min(0))),
    "gradient of the key_rope is off": lambda call: SPARSE(call._replace(key_rope=call.key_rope.detach())),
    "gradient of the query is off": without_the_last_gradients,
    "raised ZeroDivisionError": lambda call: 1 / 0,
}


def layer_on_nine_queries(**options):
    """Under checkpointing, which the first-use check must not disturb."""
    x = leaves(sized_inputs(PRESET_SIZE, 9, 9, torch.float32))
    return with_gradients(checkpoint(lambda: dsa_layer(kernels, x, topk=64, **options), use_reentrant=False), x)


@pytest.mark.parametrize("message", FAULTS)
def test_a_faulty_backend_warns_once_and_gives_the_reason(message, monkeypatch):
    plant_fault(monkeypatch, FAULTS[message])
    with pytest.warns(RuntimeWarning, match=message) as caught:
        layer_on_nine_queries()
    assert len([each for each in caught if "failed its check" in str(each.message)]) == 1
    assert any(message in each.reason for each in kernels.backend_choices())


@pytest.mark.parametrize("message", FAULTS)
@pytest.mark.filterwarnings("ignore:The .* backend failed")
def test_torch_takes_over_the_faulty_operator_alone(message, monkeypatch):
    queries_of_calls = plant_fault(monkeypatch, FAULTS[message])
    found = layer_on_nine_queries()
    assert (chosen()["sparse_attention"], chosen()["lightning_indexer"]) == ("torch", "npu")
    assert 9 not in queries_of_calls
    torch.testing.assert_close(found, layer_on_nine_queries(backend="torch"), rtol=0, atol=0)


def test_the_first_use_check_draws_none_of_the_programs_random_numbers(monkeypatch):
    queries_of_calls, state = plant_fault(monkeypatch, SPARSE), torch.get_rng_state()
    layer_on_nine_queries()
    assert set(queries_of_calls) > {9}  # the check has run too
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    "spoil",
    [
        lambda rows: rows + (rows[:, -1:] < 0) * (rows >= 0),
        lambda rows: rows[:, :1].where(rows >= 0, -1),
        lambda rows: rows.flip(1),
    ],
    ids=["a future key", "one key", "descending"],
)
def test_a_wrong_choice_of_keys_fails_the_check(spoil):
    faulty = changed(lightning_indexer=lambda *x: spoil(tiled.OPERATORS.lightning_indexer(*x)))
    shape = CallKind("lightning_indexer", torch.device("cpu"), index_heads=8, index_width=16, topk=2048)
    assert "choice of keys is off" in mismatch(faulty, tiled.OPERATORS, shape)


@pytest.mark.slow
@pytest.mark.filterwarnings("error:The .* backend failed")
def test_the_choice_is_made_while_a_graph_is_compiled(monkeypatch):
    monkeypatch.setitem(choice._FOR_DEVICE, DEVICE, ["triton"])
    x = leaves(sized_inputs(PRESET_SIZE, 3, 3, torch.bfloat16, device=DEVICE))

    def layer(x, **options):
        query, key, index = x["query"], x["key"], (x["query_index"], x["key_index"], x["weights"])
        indices, rope = kernels.lightning_indexer(*index, topk=1, **options), (x["query_rope"], x["key_rope"])
        output, *stats = kernels.sparse_attention(query, key, key, indices, *rope, scale=0.3, **options)
        loss = kernels.sparse_indexer_loss(query, key, *index, indices, *stats, *rope, scale=0.3, **options)
        return {"output": output, "loss": loss}

    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(with_gradients(compiled(x), x), with_gradients(layer(x, backend="triton"), x))


def test_a_backend_that_is_asked_for_is_not_checked(monkeypatch):
    plant_fault(monkeypatch, FAULTS["raised ZeroDivisionError"])
    with pytest.raises(ZeroDivisionError):
        dsa_layer(kernels, sized_inputs(PRESET_SIZE, 5, 5, torch.float32), topk=64, backend="npu")


def test_a_backend_that_is_asked_for_refuses_a_call_that_it_does_not_support(monkeypatch):
    plant_fault(monkeypatch, SPARSE)
    with pytest.raises(ValueError, match="too wide"):
        dsa_layer(kernels, sized_inputs(PRESET_SIZE._replace(latent=64), 5, 5, torch.float32), topk=64, backend="npu")


def test_torch_runs_a_call_that_the_devices_backend_does_not_support(monkeypatch):
    plant_fault(monkeypatch, SPARSE)
    dsa_layer(kernels, sized_inputs(PRESET_SIZE._replace(latent=64), 5, 5, torch.float32), topk=64)
    assert kernels.backend_choices()[-1][2:] == ("torch", "not npu: too wide")


def test_a_backward_that_relies_on_the_rounded_output_fails_the_check():
    def forward(problem):
        results = tiled.dense.forward(problem)
        return results._replace(residual=torch.zeros_like(results.residual))

    dense = register_attention("without_residual", Passes(forward, tiled.dense.backward), sparse=False)
    faulty = changed(_dense=dense)
    shape = CallKind("dense_attention", torch.device("cpu"), torch.bfloat16, heads=4, key_heads=4, width=128, value=128)
    assert "gradient of the query is off" in mismatch(faulty, tiled.OPERATORS, shape)
