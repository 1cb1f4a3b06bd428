"""Every style and option against one process."""

import itertools
from functools import partial

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.parallel import parallelize_module

from longshard import dsa
from longshard.dtensor import as_dtensor, init_mesh
from tests.support.compare import assert_near
from tests.support.dsa_inputs import SCALE
from tests.support.events import recorded_events
from tests.support.meshes import cp_mesh
from tests.support.ranks import on_ranks
from tests.support.styled_dsa import Case, Layer, Wrapped

EITHER = (False, True)


@pytest.mark.parametrize("ranks", [2, 3, 4])
@pytest.mark.parametrize("topk", [5, None], ids=["sparse", "dense"])
@on_ranks()
def test_every_option_equals_one_process(ranks, topk):
    """Each combination of options runs on one number of ranks, and each option takes both values on every number."""
    mesh = cp_mesh()
    combinations = list(itertools.product(EITHER, repeat=3))
    for offset, (layout, batch) in enumerate((("bsnd", (2,)), ("TND", ()))):
        shapes = {"batch": batch, "topk": topk, "key_heads": 1 if topk else 2}
        uneven, short = Case(mesh, [19], **shapes), Case(mesh, [2], **shapes)
        packed = Case(mesh, [13, 1, 7], balanced=True, **shapes)
        for overlap, cache, local in combinations[(ranks + offset) % 3 :: 3]:
            layer = Layer(mesh, overlap=overlap, cache=cache, topk=topk, layout=layout, use_local_output=local)
            results = layer(uneven.local)
            assert all(isinstance(tensor, DTensor) != local for tensor in results.values())
            uneven.check(results)
            short.check(layer(short.local))
            packed.check(layer(packed.local, packed.layout))


@on_ranks(3)
def test_dtensor_inputs_and_a_value_of_its_own():
    mesh = cp_mesh()
    case = Case(mesh, [14], value=3)
    for overlap in EITHER:
        sharded = {name: as_dtensor(t, mesh, [Shard(1)], case.whole[name].shape) for name, t in case.local.items()}
        layer = Layer(mesh, overlap=overlap, use_local_output=False)
        with pytest.warns(UserWarning, match="value is not the unchanged") if overlap else torch.enable_grad():
            results = layer(sharded)
        assert [results[name].placements for name in ("output", "max", "loss")] == [
            (Shard(1),),
            (Shard(2),),
            (Partial(),),
        ]
        case.check(results)


@pytest.mark.parametrize(
    ("options", "gathers", "exchanges"),
    [({}, 7, 4), ({"cache": True}, 4, 3), ({"overlap": True}, 3, 3), ({"overlap": True, "cache": True}, 3, 3)],
    ids=str,
)
@on_ranks(2)
def test_counted_collectives(options, gathers, exchanges):
    mesh = cp_mesh()
    layer = Layer(mesh, **options)
    for case, layout in (
        (plain := Case(mesh, [12]), None),
        (packed := Case(mesh, [9, 4], balanced=True), packed.layout),
    ):
        with recorded_events() as events:  # a first call, whose probe adds no collective on the device
            case.check(layer(case.local, layout))
        assert events.count("c10d::_allgather_base_") == gathers
        assert events.count("c10d::alltoall_base_") == exchanges
    with recorded_events() as events, torch.no_grad():
        layer(plain.local)
    assert events.count("c10d::_allgather_base_") == gathers


class Reordered(nn.Module):
    def forward(self, scale, picks, q, kv, *, k_pe, q_pe):
        return dsa.sparse_attention(q, kv, kv, picks, q_pe, k_pe, scale=scale)[0]


@on_ranks(2)
def test_roles_by_position_and_keyword_in_a_plan():
    mesh = init_mesh(cp=2)
    case, places = Case(mesh["cp"], [11]), {"topk_index": 1, "query_index": 2, "key_index": 3, "value_index": None}
    ropes = {"query_rope_kwarg_name": "q_pe", "key_rope_kwarg_name": "k_pe", "query_rope_index": None}
    style = dsa.DSASparseAttentionContextParallel(use_local_output=True, **places, **ropes)
    model = parallelize_module(nn.ModuleDict({"attention": Reordered()}), mesh, {"attention": style})
    x, expected = case.local, case.expected()
    picks, rope = case.layout.shard(expected["indices"], 1), {"q_pe": x["query_rope"], "k_pe": x["key_rope"]}
    for output in (
        model.attention(SCALE, picks, x["query"], x["key"], **rope),
        model.attention(kv=x["key"], q=x["query"], scale=SCALE, picks=picks, **rope),
    ):
        assert_near(output, case.layout.shard(expected["output"], 1))


def test_a_style_shows_its_options():
    style = dsa.DSASparseAttentionContextParallel(key_index=3, key_rope_kwarg_name="k_pe")
    assert (style.seq_dim, style.key_index, style.key_rope_kwarg_name) == (1, 3, "k_pe")
    assert repr(style).startswith("DSASparseAttentionContextParallel(layout='BSND', mode='colossal'")


@pytest.mark.parametrize("names", [None, ("a", "b")])
@on_ranks(4)
def test_a_mesh_without_a_cp_dimension_means_all_its_ranks(names):
    case = Case(cp_mesh(), [15])
    case.check(Layer(init_device_mesh("cpu", (2, 2), mesh_dim_names=names), overlap=True)(case.local))


def vendor_loss(*tensors, mislabelled, **options):
    """As vendor kernels do, it returns the gradients with the loss."""
    index = [t.detach().requires_grad_() for t in tensors[2:5]]
    loss = dsa.sparse_indexer_loss(*tensors[:2], *index, *tensors[5:], **options)
    d_query, d_key, d_weights = torch.autograd.grad(loss, index)
    if mislabelled and isinstance(d_key, DTensor):
        d_key = DTensor.from_local(d_key.to_local(), d_key.device_mesh, [Replicate()])
    return d_query, d_key, d_weights, loss.detach(), "more"


@pytest.mark.parametrize(("balanced", "mislabelled"), [(False, False), (False, True), (True, False)])
@on_ranks(3)
def test_a_loss_that_returns_its_gradients_gets_them_summed_and_sharded(balanced, mislabelled):
    mesh = cp_mesh()
    case = Case(mesh, [9, 5] if balanced else [14], balanced=balanced)
    layer, expected = Layer(mesh, cache=True), case.expected()
    layer.sparse_indexer_loss.function = partial(vendor_loss, mislabelled=mislabelled)
    *gradients, loss, more = layer(case.local, case.layout if balanced else None)["loss"]
    for name, gradient in zip(("query_index", "key_index", "weights"), gradients, strict=True):
        assert_near(0.7 * gradient, case.layout.shard(expected[f"d_{name}"], 1), 1e-9, name)
    assert_near(loss, expected["loss"], 1e-9)
    assert more == "more"


@pytest.mark.parametrize("others", [1, 3])
@on_ranks(2)
def test_a_loss_may_come_first_in_a_tuple(others):
    mesh = cp_mesh()
    case, layer = Case(mesh, [9]), Layer(mesh)
    layer.sparse_indexer_loss.function = lambda *x, **options: (
        dsa.sparse_indexer_loss(*x, **options),
        *["aux"] * others,
    )
    results = layer(case.local)
    results["loss"], *rest = results["loss"]
    assert rest == ["aux"] * others
    case.check(results)


def test_the_dimension_of_the_statistics_tokens():
    assert [dsa.DSAIndexerLossContextParallel(layout=layout).stats_seq_dim for layout in ("BSND", "TND")] == [2, 1]


USES = {
    "to_local": lambda q, k: q.to_local().sum((1, 2), keepdim=True) * k.to_local(),
    "full_tensor": lambda q, k: q.to_local().sum((1, 2), keepdim=True) * k.full_tensor(),
    "view": lambda q, k: q.to_local().sum() * k.flatten(2).mT.to_local(),
    "nonlinear": lambda q, k: q.to_local().sum() * k.sin().float().to_local(),
    "dtensor_ops": lambda q, k: (q * k.tanh().sum(1, keepdim=True)).to_local(),
    "redistributed": lambda q, k: q.to_local().sum() * k.redistribute(placements=[Replicate()]).to_local(),
    "mixed": lambda q, k: (
        q.to_local().sum() * (v := k * 2).to_local().sum() + (q * v.sum(1, keepdim=True)).to_local().sum()
    ),
}


class Whole(torch.Tensor):
    """Stands in for a DTensor in one process."""

    def to_local(self):
        return self

    full_tensor = to_local

    def redistribute(self, placements):
        return self


@pytest.mark.parametrize("use", USES)
@on_ranks(2)
def test_a_gathered_keys_gradient_is_the_sum_however_it_is_used(use):
    mesh = cp_mesh()
    case, module = Case(mesh, [8]), dsa.DSAIndexerContextParallel().apply(Wrapped(USES[use]), mesh)
    module(case.local["query"], case.local["key"]).sum().backward()
    USES[use](*(case.whole[name].as_subclass(Whole) for name in ("query", "key"))).sum().backward()
    for name in ("query", "key"):
        assert_near(case.local[name].grad, case.layout.shard(case.whole[name].grad, 1), 1e-6, name)


@on_ranks(2)
def test_a_gradient_that_is_complete_counts_once():
    mesh = cp_mesh()
    key = Case(mesh, [8]).local["key"]
    dsa.DSAIndexerContextParallel().apply(Wrapped(lambda q, k: k.square().sum()), mesh)(key, key * 1).backward()
    assert_near(key.grad, 2 * key)
