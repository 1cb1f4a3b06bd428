"""The log-sum-exp, the target and the head weights, on every backend that has them, against formulas in fp64."""

import pytest
import torch

from tests.support.backends import Operators, use_small_latent_pieces
from tests.support.compare import assert_near
from tests.support.merged_softmax import HEADS, QUERIES, Layer

pytestmark = [
    pytest.mark.only(has_keywords=True),
    pytest.mark.dtypes(torch.float32, torch.bfloat16),
    pytest.mark.quick_in_interpreter(form=["plain"]),
    pytest.mark.filterwarnings("ignore::RuntimeWarning:triton.runtime.interpreter"),
]
FORMS = pytest.mark.parametrize("form", ["plain", "grouped", "latent", "latent expanded"])


@pytest.fixture
def layer_of(backend, dtype, monkeypatch):
    use_small_latent_pieces(monkeypatch)
    return lambda form: Layer(form, Operators(backend), dtype, backend.device)


@pytest.fixture
def layer(layer_of, is_sparse, form):
    return layer_of(f"{'sparse' if is_sparse else 'dense'} {form}")


@FORMS
def test_a_sink_and_two_key_sets_equal_one_softmax(layer):
    sinks = torch.linspace(-1, 2, HEADS, device=layer.indices.device)
    layer.x["sinks"], layer.exact["sinks"] = sinks.clone().requires_grad_(), sinks.double().requires_grad_()
    (older, _, _, older_lse), (window, _, _, window_lse) = (
        layer.attend(ranges, return_lse=True) for ranges in (None, layer.window)
    )
    merged_lse = torch.logaddexp(torch.logaddexp(older_lse, layer.x["sinks"]), window_lse)
    found = older * (older_lse - merged_lse).exp()[..., None] + window * (window_lse - merged_lse).exp()[..., None]

    logits, value = layer.logits_and_values()
    logits = logits.masked_fill(~(layer.visible() | layer.visible(layer.window)), -torch.inf)
    logits = torch.cat([logits, layer.exact["sinks"][:, None].expand(2, layer.queries, HEADS, 1)], 3)
    assert (older_lse[:, :3] == -torch.inf).all()
    layer.assert_same(found, torch.einsum("bsnt,btnv->bsnv", logits.softmax(3)[..., :-1], value))


@pytest.mark.parametrize("form", ["plain", "grouped", "latent expanded"])
def test_the_log_sum_exp_has_a_gradient_without_the_output(layer):
    logits = layer.logits_and_values()[0].masked_fill(~layer.visible(), -torch.inf)
    layer.assert_same(layer.attend(return_lse=True)[3][:, 3:], logits[:, 3:].logsumexp(3))


@FORMS
def test_head_weights_give_the_target_of_a_merged_softmax(layer):
    _, *stats, lse = layer.attend(return_lse=True)
    merged_lse = torch.logaddexp(lse, layer.attend(layer.window, return_lse=True)[3])
    found = layer.loss(stats, head_weights=3 * (lse - merged_lse).softmax(2))  # NaN for the queries without older keys

    target = (layer.probabilities(layer.visible() | layer.visible(layer.window)) * layer.visible()).sum(2)
    layer.assert_same(found, layer.divergence(target / target.sum(2, keepdim=True).clamp_min(1e-30)))


@pytest.mark.only(is_general=True)
@pytest.mark.parametrize("form", ["plain", "grouped", "latent"])
def test_attention_hands_its_target_to_the_loss(layer_of, form):
    layer = layer_of(f"sparse {form}")
    _, *stats, _, target = layer.attend(return_lse=True, return_target=True)
    expected = layer.probabilities(layer.visible()).mean(2, keepdim=True)
    assert_near(target, expected.gather(3, layer.indices.clamp_min(0).long()) * (layer.indices >= 0), layer.tolerance)
    assert not target.requires_grad

    query, layer.x["query"] = layer.x["query"], torch.full_like(layer.x["query"], torch.nan)
    found, layer.x["query"] = layer.loss(stats, target=target), query
    layer.assert_same(found, layer.divergence(expected[:, :, 0]))


@pytest.mark.only(is_general=True)
@pytest.mark.parametrize("form", ["plain", "latent"])
def test_a_target_need_not_sum_to_one_and_its_unused_slots_are_ignored(layer_of, form):
    layer = layer_of(f"sparse {form}")
    _, *stats, target = layer.attend(return_target=True)
    masses = torch.tensor([0.25, 0, 1, 128], device=target.device).repeat(5)[:QUERIES, None, None]
    found = layer.loss(stats, target=(masses * target).masked_fill(layer.indices < 0, torch.nan))
    layer.assert_same(found, layer.divergence(masses[:, 0] * layer.probabilities(layer.visible()).mean(2)))
