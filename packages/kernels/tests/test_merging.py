"""How the log-sum-exp, the target and the head weights are compiled, refused and checked at their first use."""

import pytest
import torch

from longshard import kernels
from longshard.kernels import choice, tiled
from longshard.kernels.backend import CallKind
from longshard.kernels.custom_ops.attention import AttentionCall, register_attention
from longshard.kernels.problems import Passes
from longshard.kernels.self_check import mismatch
from tests.support import npu_stand_in
from tests.support.dsa_inputs import FULL_SIZES, SCALE, sized_inputs
from tests.support.events import dispatched
from tests.support.merged_softmax import HEADS, QUERIES, TOPK, Layer


def on_torch(form):
    return Layer(form, kernels, backend="torch")


@pytest.mark.parametrize(("form", "expanded_calls"), [("dense latent", 0), ("dense latent expanded", 2)])
def test_these_sizes_reach_both_dense_latent_forms(form, expanded_calls):
    layer = on_torch(form)
    with dispatched("longshard") as calls:
        layer.loss(layer.attend()[1:])
    assert sum("expanded" in str(operator) for operator, _ in calls) == expanded_calls


def everything(layer):
    output, *stats, lse = layer.attend(return_lse=True)
    total = (output * lse.sigmoid()[..., None]).sum() + layer.loss(stats, head_weights=lse.exp())
    if layer.sparse:
        _, *stats, target = layer.attend(return_target=True)
        total = total + layer.loss(stats, target=target)
    return total


@pytest.mark.slow
@pytest.mark.parametrize("form", ["sparse grouped", "sparse latent", "dense", "dense latent expanded"])
def test_it_all_compiles_into_one_graph(form):
    layer = on_torch(form)
    totals = (torch.compile(everything, fullgraph=True, backend="aot_eager", dynamic=False)(layer), everything(layer))
    torch.testing.assert_close(*((total, torch.autograd.grad(total, list(layer.x.values()))) for total in totals))


@pytest.mark.parametrize("form", ["sparse", "sparse latent"])
def test_the_operators_pass_opcheck(form):
    layer = on_torch(form)
    with dispatched("longshard") as calls:
        _, *stats, lse, target = layer.attend(return_lse=True, return_target=True)
        (lse.sigmoid().sum() + layer.loss(stats, target=target)).backward()
    for (operator, args), trained in zip(calls, (4, 3, 0), strict=True):
        torch.library.opcheck(operator, (*(tensor.requires_grad_() for tensor in args[:trained]), *args[trained:]))


@pytest.mark.parametrize(
    ("form", "options", "message"),
    [
        ("dense", {"head_weights": torch.ones(2, QUERIES, 1)}, r"head_weights must have the shape \[2, 9, 6\]"),
        ("dense", {"head_weights": torch.zeros(2, QUERIES, HEADS)}, "nor all zero"),
        ("sparse", {"head_weights": torch.linspace(-1, 3, HEADS).expand(2, QUERIES, -1)}, "must not be negative"),
        ("sparse", {"target": torch.ones(2, QUERIES, 1, 5)}, r"target must have the shape \[2, 9, 1, 4\]"),
        ("sparse", {"target": -torch.ones(2, QUERIES, 1, TOPK)}, "target must not be negative"),
        ("sparse", {"target": torch.ones(1), "head_weights": torch.ones(1)}, "not both"),
        ("dense latent", {"target": torch.ones(1)}, "Only a sparse loss"),
    ],
)
def test_a_wrong_target_or_head_weights_are_refused(form, options, message):
    layer = on_torch(form)
    with pytest.raises(ValueError, match=message):
        layer.loss(layer.attend()[1:], **options)


def test_dense_attention_has_no_target():
    with pytest.raises(ValueError, match="Only sparse attention"):
        on_torch("dense latent").attend(return_target=True)


def test_ascend_leaves_the_log_sum_exp_to_torch(monkeypatch):
    npu_stand_in.install()
    monkeypatch.setitem(choice._FOR_DEVICE, "cpu", ["npu"])
    x = sized_inputs(FULL_SIZES["deepseek"]._replace(heads=2), 3, 3, torch.float16, expanded=True)
    tensors = [x[name] for name in ("query", "key", "value", "query_rope", "key_rope")]
    kernels.dense_attention(*tensors, scale=SCALE, return_lse=True)
    assert kernels.backend_choices()[-1].reason.startswith("not npu: it has no return_lse")
    with pytest.raises(ValueError, match="return_lse"):
        kernels.dense_attention(*tensors, scale=SCALE, return_lse=True, backend="npu")


class Faulty:
    """The torch backend, wrong only in what has to be asked for."""

    forward = staticmethod(
        register_attention(
            "without_d_lse",
            Passes(
                tiled.dense.forward,
                lambda problem, d_output, _, results: tiled.dense.backward(problem, d_output, None, results),
            ),
            sparse=False,
        )
    )

    def dense_attention(self, attention, value, ranges):
        query, key, query_rope, key_rope, scale = attention
        output, *stats, _, _ = self.forward(AttentionCall(query, query_rope, key, key_rope, None, ranges, scale))
        return output, kernels.backend.SoftmaxStats(*stats), None

    def sparse_attention(self, *arguments):
        output, stats, target = tiled.OPERATORS.sparse_attention(*arguments)
        return output, stats, None if target is None else target.roll(1, 1)

    def dense_indexer_loss(self, attention, teacher, *rest):
        return tiled.OPERATORS.dense_indexer_loss(attention, teacher._replace(head_weights=None), *rest)


@pytest.mark.parametrize(
    ("operator", "sizes", "option", "message"),
    [
        ("dense_attention", {}, "lse", "gradient of the query is off"),
        ("sparse_attention", {"topk": 16}, "target", "target is off"),
        ("dense_indexer_loss", {"index_dtype": torch.float32}, "head_weights", "is off"),
    ],
)
def test_the_first_use_check_finds_a_fault_in_a_keyword_only_if_it_is_used(operator, sizes, option, message):
    shape = CallKind(operator, torch.device("cpu"), torch.float32, heads=64, key_heads=1, width=128, **sizes)
    assert mismatch(Faulty(), tiled.OPERATORS, shape) is None
    assert message in mismatch(Faulty(), tiled.OPERATORS, shape._replace(**{option: True}))
