"""The log-sum-exp, the target and the head weights, on every backend, against formulas in fp64."""

import pytest
import torch

from longshard import kernels
from longshard.kernels import choice, tiled
from longshard.kernels.backend import CallKind
from longshard.kernels.custom_ops.attention import register_attention
from longshard.kernels.latent import absorbed, expanded
from longshard.kernels.self_check import mismatch
from tests.support import npu_stand_in
from tests.support.compare import BF16_TOLERANCE, assert_near
from tests.support.dsa_inputs import FULL_SIZES, SCALE, latent_inputs, leaves, random_inputs, sized_inputs
from tests.support.events import dispatched

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning:triton.runtime.interpreter")

ON_A_GPU = torch.cuda.device_count() > 0
BACKENDS = ["reference", "torch", "numba", "triton in bf16", *([] if ON_A_GPU else ["triton"])]
# The batch's two rows have 18 queries, and a piece of the absorbed form has 16.
QUERIES, KEYS, HEADS, TOPK = 9, 24, 6, 4
EXPANDED_QUERIES = 14
"""With fewer, the absorbed form would be cheaper."""
SPARSE_FORMS = ["sparse", "sparse grouped", "sparse latent"]
FORMS = [*SPARSE_FORMS, "dense", "dense grouped", "dense latent", "dense latent expanded"]


class Layer:
    """One form of attention on each query's older keys, of which the first queries have none."""

    def __init__(self, form, backend):
        self.sparse, self.latent = "sparse" in form, "latent" in form
        backend, _, half = backend.partition(" in ")
        device, dtype = "cuda" if backend == "triton" and ON_A_GPU else "cpu", torch.bfloat16 if half else torch.float32
        self.tolerance = BF16_TOLERANCE if half else 2e-5
        options, self.queries = {"batch": (2,), "dtype": dtype}, EXPANDED_QUERIES if "expanded" in form else QUERIES
        if self.latent:
            x = latent_inputs(self.queries, KEYS, rank=40 if "expanded" in form else 7, **options)
        else:
            x = random_inputs(QUERIES, KEYS, **options, **({"key_heads": 2, "value": 3} if "grouped" in form else {}))
        x = {name: tensor.to(device) for name, tensor in x.items()}
        self.x, self.exact = leaves(x), leaves(x, torch.float64)
        ends = (torch.arange(self.queries) - 2).clamp_min(0)
        self.older, self.window = torch.stack([0 * ends, ends], 1), torch.stack([ends, ends + 4], 1)
        self.options = {"scale": SCALE, "backend": backend}
        self.index = [self.x[name] for name in ("query_index", "key_index", "weights")]
        self.indices = kernels.lightning_indexer(*self.index, topk=TOPK, key_ranges=self.older, backend="torch")

    def attend(self, ranges=None, **options):
        """On the older keys, or densely on `ranges`."""
        x, indices = self.x, self.indices if self.sparse and ranges is None else None
        options |= self.options | {"key_ranges": self.older if ranges is None else ranges}
        rope, sides = (x["query_rope"], x["key_rope"]), (x["query"], x["key"])
        if self.latent:
            return kernels.latent_attention(*sides, x["to_key"], x["to_value"], *rope, topk_indices=indices, **options)
        if indices is None:
            return kernels.dense_attention(*sides, x.get("value", x["key"]), *rope, **options)
        return kernels.sparse_attention(*sides, x.get("value", x["key"]), indices, *rope, **options)

    def loss(self, stats, **options):
        x, indices = self.x, self.indices if self.sparse else None
        options |= self.options | {"key_ranges": self.older}
        rope, sides = {"query_rope": x["query_rope"], "key_rope": x["key_rope"]}, (x["query"], x["key"])
        if self.latent:
            tensors = (*sides, x["to_key"], *self.index, *stats)
            return kernels.latent_indexer_loss(*tensors, topk_indices=indices, **rope, **options)
        if self.sparse:
            return kernels.sparse_indexer_loss(*sides, *self.index, indices, *stats, **rope, **options)
        index_stats = kernels.indexer_softmax_stats(*self.index, key_ranges=self.older, backend=options["backend"])
        return kernels.dense_indexer_loss(*sides, *self.index, *stats, *index_stats, **rope, **options)

    def visible(self, ranges=None):
        """`[B or 1, S, 1, T]`."""
        keys = torch.arange(KEYS, device=self.indices.device)
        if self.sparse and ranges is None:
            return (self.indices[..., None] == keys).any(3)
        start, end = (self.older if ranges is None else ranges).to(keys.device)[None, :, None].split(1, 3)
        return (start <= keys) & (keys < end)

    def logits_and_values(self):
        x = self.exact
        key, key_rope, value = (
            x.get(name, x["key"]).repeat_interleave(HEADS // x["key"].shape[2], 2)
            for name in ("key", "key_rope", "value")
        )
        if self.latent:
            key, value = (torch.einsum("btnc,cnd->btnd", key, x[name]) for name in ("to_key", "to_value"))
        query, key = torch.cat([x["query"], x["query_rope"]], 3), torch.cat([key, key_rope], 3)
        return SCALE * torch.einsum("bsnd,btnd->bsnt", query, key), value

    def probabilities(self, visible):
        return self.logits_and_values()[0].detach().masked_fill(~visible, -torch.inf).softmax(3).nan_to_num()

    def divergence(self, target):
        """From a target `[B, S, T]`."""
        x = self.exact
        dots = torch.einsum("bsid,btd->bsit", x["query_index"], x["key_index"][:, :, 0]).relu()
        scores = (x["weights"][..., None] * dots).sum(2).masked_fill(~self.visible()[:, :, 0], -1e9)
        return (target.xlogy(target) - target * scores.log_softmax(2)).sum()

    def assert_same(self, found, expected):
        assert_near(found, expected, self.tolerance)
        gradients = (
            torch.autograd.grad(result.sin().sum() if result.ndim else result, list(x.values()), materialize_grads=True)
            for result, x in ((found, self.x), (expected, self.exact))
        )
        for name, ours, theirs in zip(self.x, *gradients, strict=True):
            assert_near(ours, theirs, self.tolerance, name)


@pytest.fixture(params=BACKENDS)
def backend(request, monkeypatch):
    monkeypatch.setattr(absorbed, "_CPU_VALUES", 1)
    monkeypatch.setattr(expanded, "_CPU_VALUES", 1)
    return request.param


@pytest.mark.parametrize(("form", "expanded_calls"), [("dense latent", 0), ("dense latent expanded", 2)])
def test_these_sizes_reach_both_dense_latent_forms(form, expanded_calls):
    layer = Layer(form, "torch")
    with dispatched("longshard") as calls:
        layer.loss(layer.attend()[1:])
    assert sum("expanded" in str(operator) for operator, _ in calls) == expanded_calls


@pytest.mark.parametrize("form", FORMS)
def test_a_sink_and_two_key_sets_equal_one_softmax(form, backend):
    layer = Layer(form, backend)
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


@pytest.mark.parametrize("form", ["sparse", "dense grouped", "sparse latent", "dense latent expanded"])
def test_the_log_sum_exp_has_a_gradient_without_the_output(form, backend):
    layer = Layer(form, backend)
    logits = layer.logits_and_values()[0].masked_fill(~layer.visible(), -torch.inf)
    layer.assert_same(layer.attend(return_lse=True)[3][:, 3:], logits[:, 3:].logsumexp(3))


@pytest.mark.parametrize("form", FORMS)
def test_head_weights_give_the_target_of_a_merged_softmax(form, backend):
    layer = Layer(form, backend)
    _, *stats, lse = layer.attend(return_lse=True)
    merged_lse = torch.logaddexp(lse, layer.attend(layer.window, return_lse=True)[3])
    found = layer.loss(stats, head_weights=3 * (lse - merged_lse).softmax(2))  # NaN for the queries without older keys

    target = (layer.probabilities(layer.visible() | layer.visible(layer.window)) * layer.visible()).sum(2)
    layer.assert_same(found, layer.divergence(target / target.sum(2, keepdim=True).clamp_min(1e-30)))


@pytest.mark.parametrize("form", SPARSE_FORMS)
def test_attention_hands_its_target_to_the_loss(form, backend):
    layer = Layer(form, backend)
    _, *stats, _, target = layer.attend(return_lse=True, return_target=True)
    expected = layer.probabilities(layer.visible()).mean(2, keepdim=True)
    assert_near(target, expected.gather(3, layer.indices.clamp_min(0).long()) * (layer.indices >= 0), layer.tolerance)
    assert not target.requires_grad

    query, layer.x["query"] = layer.x["query"], torch.full_like(layer.x["query"], torch.nan)
    found, layer.x["query"] = layer.loss(stats, target=target), query
    layer.assert_same(found, layer.divergence(expected[:, :, 0]))


@pytest.mark.parametrize("form", ["sparse", "sparse latent"])
def test_a_target_need_not_sum_to_one_and_its_unused_slots_are_ignored(form, backend):
    layer = Layer(form, backend)
    _, *stats, target = layer.attend(return_target=True)
    masses = torch.tensor([0.25, 0, 1, 128], device=target.device).repeat(5)[:QUERIES, None, None]
    found = layer.loss(stats, target=(masses * target).masked_fill(layer.indices < 0, torch.nan))
    layer.assert_same(found, layer.divergence(masses[:, 0] * layer.probabilities(layer.visible()).mean(2)))


def everything(layer):
    output, *stats, lse = layer.attend(return_lse=True)
    total = (output * lse.sigmoid()[..., None]).sum() + layer.loss(stats, head_weights=lse.exp())
    if layer.sparse:
        _, *stats, target = layer.attend(return_target=True)
        total = total + layer.loss(stats, target=target)
    return total


@pytest.mark.parametrize("form", ["sparse grouped", "sparse latent", "dense", "dense latent expanded"])
def test_it_all_compiles_into_one_graph(form):
    layer = Layer(form, "torch")
    totals = (torch.compile(everything, fullgraph=True, backend="aot_eager", dynamic=False)(layer), everything(layer))
    torch.testing.assert_close(*((total, torch.autograd.grad(total, list(layer.x.values()))) for total in totals))


@pytest.mark.parametrize("form", ["sparse", "sparse latent"])
def test_the_operators_pass_opcheck(form):
    layer = Layer(form, "torch")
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
    layer = Layer(form, "torch")
    with pytest.raises(ValueError, match=message):
        layer.loss(layer.attend()[1:], **options)


def test_dense_attention_has_no_target():
    with pytest.raises(ValueError, match="Only sparse attention"):
        Layer("dense latent", "torch").attend(return_target=True)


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
            tiled.dense.forward,
            lambda problem, d_output, _, results: tiled.dense.backward(problem, d_output, None, results),
            sparse=False,
        )
    )

    def dense_attention(self, attention, value, ranges):
        query, key, query_rope, key_rope, scale = attention
        output, *stats, _, _ = self.forward(query, query_rope, key, key_rope, None, ranges, scale, False, None)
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
