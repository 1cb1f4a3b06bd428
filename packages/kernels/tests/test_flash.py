"""What is particular to the flash backend: on a GPU if there is one, and otherwise on a stand-in for its kernels."""

import pytest
import torch

from longshard import kernels
from longshard.kernels import choice, flash, tiled
from longshard.kernels.backend import CallKind
from longshard.kernels.latent import expanded
from longshard.kernels.self_check import mismatch
from tests.support import flash_stand_in
from tests.support.backends import FLASH, ON_GPU
from tests.support.compare import BF16_TOLERANCE, assert_near
from tests.support.dsa_inputs import (
    PRESET_SIZE,
    RANGES,
    SCALE,
    SIZES,
    attention_inputs,
    attention_layer,
    latent_inputs,
    random_inputs,
    runs,
    sized_inputs,
)

DEVICE = FLASH.device


@pytest.fixture(autouse=True)
def _kernels(monkeypatch):
    flash_stand_in.use(monkeypatch)


def check(tensors, tolerance=None, **options):
    FLASH.assert_conforms(attention_inputs(tensors), attention_layer, tolerance=tolerance, **options)


def with_shared_means(tensors):
    keys = {"key", "key_rope", "value"} & set(tensors)
    return tensors | {name: tensors[name] + 3 * torch.randn_like(tensors[name][0]) for name in sorted(keys)}


@pytest.mark.parametrize("name", RANGES)
@pytest.mark.parametrize(
    "shape", [{"key_heads": 2, "value": 3}, {"key_heads": 6, "rope": 0, "value": 16}, {"key_heads": 1}], ids=str
)
@pytest.mark.parametrize("call_values", [2**28, 1500], ids=["whole", "in blocks"])
def test_any_key_ranges_and_heads_match_the_reference(name, shape, call_values, monkeypatch):
    monkeypatch.setattr(flash, "CALL_VALUES", call_values)
    tensors = random_inputs(len(RANGES[name]), 70, dtype=torch.float16, **shape)
    check(tensors, key_ranges=RANGES[name])


@pytest.mark.parametrize("model", SIZES)
def test_the_shapes_of_real_models_match_the_reference(model):
    size, ranges = (
        SIZES[model],
        runs((0, 1, 300), (300, 700, 800), (300, 2900, 3000)) if ON_GPU else RANGES["documents"],
    )
    tensors = sized_inputs(size, len(ranges), int(ranges.max()), torch.bfloat16, expanded=True)
    check(tensors, key_ranges=ranges, return_lse=size.value < flash.MAX_WIDTH)


@pytest.mark.parametrize("rank", [5, 40], ids=["absorbed", "expanded"])
def test_latent_attention_in_pieces_matches_the_reference_though_the_values_share_a_mean(rank, monkeypatch):
    monkeypatch.setattr(expanded, "values_per_piece", lambda _: 1)  # blocks of 256 keys
    ranges = runs((0, 270, 285), (200, 585, 600))
    tensors = latent_inputs(len(ranges), 600, batch=(), heads=2, rank=rank, dtype=torch.float16)
    check(tensors | {"key": tensors["key"] + 1.5}, 1e-2, key_ranges=ranges)


@pytest.mark.parametrize("with_lse", [False, True])
@pytest.mark.parametrize("call_values", [2**28, 2**16], ids=["whole", "in blocks"])
def test_the_query_gradient_stays_accurate_if_the_keys_and_the_values_share_a_mean(with_lse, call_values, monkeypatch):
    monkeypatch.setattr(flash, "CALL_VALUES", call_values)
    torch.manual_seed(0)
    tensors = with_shared_means(sized_inputs(PRESET_SIZE, 8, 1500, torch.bfloat16, expanded=True))
    options = {"key_ranges": runs((0, 1493, 1500)), "return_lse": with_lse}
    check(tensors, 3e-2, **options)  # the first-use check's tolerance
    if not with_lse:  # whose gradient would outweigh the error
        monkeypatch.setattr(flash, "_key_center", lambda problem: 0 * problem.kv[0, :, : flash._key_width(problem)])
        with pytest.raises(AssertionError, match="query is off"):
            check(tensors, 0.1, **options)


def test_statistics_alone_need_no_values():
    tensors = random_inputs(30, 70, dtype=torch.bfloat16)
    check(tensors | {"value": tensors["key"][..., :0]}, key_ranges=RANGES["a window"])


def test_a_view_between_two_multiples_of_16_bytes_is_copied():
    shifted = torch.randn(1 + 9 * 2 * 16, device=DEVICE).bfloat16()[1:].view(9, 2, 16)
    found, expected = (kernels.dense_attention(*[x] * 3, scale=SCALE, backend="flash") for x in (shifted, shifted + 0))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_packed_documents_take_one_call_and_a_block_of_keys_needs_no_mask():
    assert [call.is_causal for call in flash._calls(RANGES["documents"], 100)] == [True]
    calls = flash._calls(runs((0, 1, 300)), 100)
    assert all(isinstance(rows, slice) for call in calls for rows in call[:2])
    assert sorted(call.is_causal for call in calls) == [False] * 3 + [True] * 3


@pytest.mark.parametrize("model", SIZES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_it_passes_the_first_use_check(model, dtype):
    size, device = SIZES[model], torch.empty(0, device=DEVICE).device
    widths = {"width": size.nope, "rope": size.rope, "value": size.value, "lse": size.value < flash.MAX_WIDTH}
    kind = CallKind("dense_attention", device, dtype, heads=4, key_heads=2, **widths)
    assert mismatch(flash.OPERATORS, tiled.OPERATORS, kind) is None


@pytest.mark.parametrize(
    ("tensors", "options", "message"),
    [
        (random_inputs(4, dtype=torch.float32), {}, "fp16 and bf16"),
        (sized_inputs(SIZES["glm"], 4, 4, torch.bfloat16), {}, "up to 256 wide"),
        (sized_inputs(SIZES["glm"], 4, 4, torch.bfloat16, expanded=True), {}, "with return_lse"),
        (
            random_inputs(100, dtype=torch.bfloat16),
            {"key_ranges": torch.tensor([[0, 98], [0, 100]] * 50)},
            "not causal runs of documents",
        ),
    ],
    ids=["fp32", "wide", "no channel for d_lse", "irregular"],
)
def test_a_call_that_it_cannot_take_is_refused(tensors, options, message):
    with pytest.raises(ValueError, match=message):
        check(tensors, **options)


def test_deterministic_mode_rules_it_out(monkeypatch):
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    with pytest.raises(ValueError, match="no fixed order"):
        check(random_inputs(4, dtype=torch.bfloat16))


@pytest.mark.filterwarnings("error:The .* backend failed")
def test_it_is_chosen_inside_a_compiled_graph(monkeypatch):
    monkeypatch.setitem(choice._FOR_DEVICE, DEVICE, ["flash"])
    query = torch.randn(9, 2, 16, device=DEVICE).bfloat16().requires_grad_()

    def attend(query, **options):
        return kernels.dense_attention(query, query, query, scale=SCALE, **options)

    found, expected = torch.compile(attend, fullgraph=True, backend="aot_eager")(query), attend(query, backend="flash")
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert_near(*(torch.autograd.grad(each[0].sum(), query)[0] for each in (found, expected)), BF16_TOLERANCE)
