"""The flash backend against the reference: on a GPU if there is one, and otherwise on a stand-in for its kernels."""

import pytest
import torch

from longshard import kernels
from longshard.kernels import choice, flash, tiled
from longshard.kernels.backend import CallKind
from longshard.kernels.latent import expanded
from longshard.kernels.self_check import mismatch
from tests.support import flash_stand_in
from tests.support.compare import BF16_TOLERANCE, assert_near
from tests.support.dsa_inputs import PRESET_SIZE, SCALE, SIZES, latent_inputs, leaves, random_inputs, sized_inputs

ON_GPU = torch.cuda.device_count() > 0
DEVICE = "cuda" if ON_GPU else "cpu"


def runs(*triples):
    """The ranges of runs of queries, each given by its document's start and its first and last end."""
    return torch.tensor([(start, end) for start, first, last in triples for end in range(first, last + 1)])


ENDS = torch.arange(40, 70)
RANGES = {
    "documents": runs((0, 1, 5), (5, 6, 6), (6, 7, 70)),
    "a rank's segments": runs((0, 3, 9), (0, 41, 47), (50, 51, 53), (50, 68, 70)),
    "a window": torch.stack([(ENDS - 45).clamp_min(0), ENDS], 1),
    "blocks": torch.tensor([[3, 70]] * 9 + [[0, 4]] * 11),
    "some without keys": torch.tensor([[0, 0], [0, 1], [0, 2], [9, 9], [9, 9], [5, 69], [5, 70], [2, 2]]),
    "single queries": torch.tensor([[0, 30], [30, 70]]),
    "no keys": torch.zeros(3, 2, dtype=torch.int64),
    "no queries": torch.zeros(0, 2, dtype=torch.int64),
}


@pytest.fixture(autouse=True)
def _kernels(monkeypatch):
    flash_stand_in.use(monkeypatch)


def results(tensors, backend, dtype=None, *, with_lse=True, **options):
    x = leaves({name: t.to(DEVICE) for name, t in tensors.items() if "index" not in name and name != "weights"}, dtype)
    options |= {"query_rope": x.get("query_rope"), "key_rope": x.get("key_rope"), "scale": SCALE, "backend": backend}
    if "to_key" in x:
        operands, attend = (x["to_key"], x["to_value"]), kernels.latent_attention
    else:
        operands, attend = (x.get("value", x["key"]),), kernels.dense_attention
    output, row_max, row_sum, *lse = attend(x["query"], x["key"], *operands, return_lse=with_lse, **options)
    noise = torch.randn(output.shape, generator=torch.Generator().manual_seed(0)).bfloat16().to(DEVICE)
    total = (output.float() * noise).sum() + sum(each.clamp_min(-99).sin().sum() for each in lse)
    gradients = dict(zip(x, torch.autograd.grad(total, list(x.values()), materialize_grads=True), strict=True))
    return {"output": output, "sum of exponentials": (row_max.exp() * row_sum).log1p()} | gradients


def check(tensors, tolerance=BF16_TOLERANCE, **options):
    found, expected = results(tensors, "flash", **options), results(tensors, "reference", torch.float32, **options)
    for name, tensor in found.items():
        assert_near(tensor, expected[name], tolerance, name)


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
    check(tensors, 4e-3, key_ranges=RANGES[name])


@pytest.mark.parametrize("model", SIZES)
def test_the_shapes_of_real_models_match_the_reference(model):
    size, ranges = (
        SIZES[model],
        runs((0, 1, 300), (300, 700, 800), (300, 2900, 3000)) if ON_GPU else RANGES["documents"],
    )
    tensors = sized_inputs(size, len(ranges), int(ranges.max()), torch.bfloat16, expanded=True)
    check(tensors, key_ranges=ranges, with_lse=size.value < flash.MAX_WIDTH)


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
    options = {"key_ranges": runs((0, 1493, 1500)), "with_lse": with_lse}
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
        results(tensors, "flash", **options)


def test_deterministic_mode_rules_it_out(monkeypatch):
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    with pytest.raises(ValueError, match="no fixed order"):
        results(random_inputs(4, dtype=torch.bfloat16), "flash")


@pytest.mark.filterwarnings("error:The .* backend failed")
def test_it_is_chosen_inside_a_compiled_graph(monkeypatch):
    monkeypatch.setitem(choice._FOR_DEVICE, DEVICE, ["flash"])
    query = torch.randn(9, 2, 16, device=DEVICE).bfloat16().requires_grad_()

    def attend(query, **options):
        return kernels.dense_attention(query, query, query, scale=SCALE, **options)

    found, expected = torch.compile(attend, fullgraph=True, backend="aot_eager")(query), attend(query, backend="flash")
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert_near(*(torch.autograd.grad(each[0].sum(), query)[0] for each in (found, expected)), BF16_TOLERANCE)
