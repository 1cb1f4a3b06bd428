"""The latent operators, in both forms and many pieces, against the reference's expanded keys."""

import random

import pytest
import torch

from longshard import kernels
from longshard.kernels.latent.problem import expansion_is_faster
from tests.support.backends import TORCH, use_small_latent_pieces
from tests.support.dsa_inputs import FULL_SIZES, PRESET_SIZE, latent_inputs, latent_layer, leaves, with_gradients
from tests.support.events import dispatched

FORMS = pytest.mark.parametrize(("topk", "rank"), [(9, 40), (None, 7), (None, 40)], ids=["sparse", "dense", "expanded"])


@pytest.fixture
def _small_pieces(monkeypatch):
    use_small_latent_pieces(monkeypatch)


@FORMS
@pytest.mark.parametrize("seed", range(10))
@pytest.mark.usefixtures("_small_pieces")
def test_any_shape_and_key_ranges_match_the_reference(seed, topk, rank):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    queries, keys, batch = [0, 3, 50, 70][seed % 4], rng.choice([0, 30, 700]), rng.choice([(), (2,)])
    x = latent_inputs(queries, keys, rank=rank, batch=batch, rope=rng.choice([0, 4]))
    ranges = torch.randint(keys + 1, (*batch, queries, 2)).sort().values
    ranges[..., 1::5, 1] = ranges[..., 1::5, 0]
    TORCH.assert_conforms(x, latent_layer, topk=topk, key_ranges=ranges)


@pytest.mark.parametrize("topk", [9, None], ids=["absorbed", "expanded"])
@pytest.mark.usefixtures("_small_pieces")
def test_absorbed_queries_and_expanded_keys_are_never_held_whole(topk):
    x = leaves(latent_inputs(300, batch=(), rank=40))  # the smallest block has 256 keys
    with torch.profiler.profile(record_shapes=True) as profile:
        with_gradients(latent_layer(kernels, x, topk=topk), x)
    shapes = {tuple(shape) for event in profile.events() for shape in event.input_shapes if len(shape) == 3}
    assert (300, 6, 10) in shapes
    assert not [shape for shape in shapes if 300 in shape and 6 in shape and (40 in shape or 22 in shape)]


def latent_calls(topk, rank):
    with dispatched("longshard") as calls:
        TORCH.run(latent_inputs(40, rank=rank, dtype=torch.float32), latent_layer, topk=topk)
    return [(operator, args) for operator, args in calls if "latent" in str(operator)]


@FORMS
def test_the_cheaper_form_runs(topk, rank):
    form = "sparse" if topk else "expanded" if rank == 40 else "dense"
    names = [f"{form}_latent_{name}" for name in ("attention", "indexer_loss", "attention_backward")]
    assert [str(operator).split(".")[1] for operator, _ in latent_calls(topk, rank)] == names


@FORMS
def test_each_form_passes_opcheck(topk, rank):
    for (operator, args), trained in zip(latent_calls(topk, rank), (6, 3, 0), strict=True):
        torch.library.opcheck(operator, (*(tensor.requires_grad_() for tensor in args[:trained]), *args[trained:]))


def test_real_models_expand_unless_a_rank_has_few_queries():
    def expands(size, queries):
        return expansion_is_faster(queries, size.latent, size.rope, size.nope, size.value)

    assert [(expands(size, 128), expands(size, 1024)) for size in FULL_SIZES.values()] == [(False, True)] * 2
    assert not expands(PRESET_SIZE, 4096)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"to_key": torch.zeros(40, 6, 9).double()}, r"key_expansion must have the shape \[40, 6, 10\]"),
        ({"to_value": torch.zeros(40, 6, 8)}, "value_expansion must be torch.float64"),
        ({"key": torch.zeros(2, 5, 2, 40).double()}, "one key head"),
    ],
    ids=["shape", "dtype", "heads"],
)
def test_a_wrong_latent_or_expansion_is_refused(change, message):
    with pytest.raises(ValueError, match=message):
        latent_layer(kernels, latent_inputs(5) | change)
