"""Hand-written DSA modules: the first call refuses the wrong ones, and lets the right ones through."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.distributed.tensor import DTensor, distribute_module

from longshard import dsa, kernels
from tests.support.compare import assert_near
from tests.support.dsa_inputs import SCALE, leaves
from tests.support.meshes import cp_mesh
from tests.support.ranks import on_ranks
from tests.support.styled_dsa import Case, Layer

WRONG = "wrong under its context-parallel style"


def local(tensor):
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


class Indexer(nn.Module):
    """`positions(query, layout)` says where it takes its queries to lie."""

    def __init__(self, positions, topk=5):
        super().__init__()
        self.positions, self.topk = positions, topk

    def forward(self, query, key, weights, layout=None):
        positions = self.positions(query, layout)
        scores = torch.einsum("bsid,btd->bsit", local(query), local(key)[:, :, 0]).relu() * local(weights)[..., None]
        future = torch.arange(key.shape[1]) > positions[:, None]
        return scores.sum(2).masked_fill(future, -torch.inf).topk(self.topk).indices[:, :, None]


def from_zero(query, _):
    return torch.arange(local(query).shape[1])


def from_the_mesh(query, _):
    mesh = query.device_mesh
    return torch.arange(query.shape[1]).chunk(mesh.size())[mesh.get_local_rank()]


def select(module, case, **arguments):
    dsa.DSAIndexerContextParallel(use_local_output=True).apply(module, case.layout.mesh)
    return module(*(case.local[name] for name in ("query_index", "key_index", "weights")), **arguments)


@on_ranks(2)
def test_an_indexer_passes_only_if_its_mask_uses_global_positions():
    mesh = cp_mesh()
    for length, topk in ((14, 5), (640, 300)):
        case = Case(mesh, [length], batch=(1,))
        for arguments in ({}, {"layout": case.layout}):
            with pytest.raises(ValueError, match=WRONG):
                select(Indexer(from_zero, topk), case, **arguments)
        expected = Indexer(from_zero, topk)(*(case.whole[name] for name in ("query_index", "key_index", "weights")))
        for indices in (
            select(Indexer(from_the_mesh, topk), case),
            select(Indexer(lambda _, layout: layout.positions, topk), case, layout=case.layout),
        ):
            assert torch.equal(indices, case.layout.shard(expected, 1))


@on_ranks(2)
def test_an_indexer_that_mixes_documents_is_refused():
    packed = Case(cp_mesh(), [12, 14], balanced=True)
    with pytest.raises(ValueError, match="values of another"):
        select(Indexer(lambda _, layout: layout.positions), packed, layout=packed.layout)


class Rotating(nn.Module):
    def forward(self, query, key, weights, layout):
        query = query * torch.arange(query.shape[1])[:, None, None].cos()
        return dsa.lightning_indexer(query, key, weights, topk=300, key_ranges=layout.key_ranges)


@on_ranks(2)
def test_the_probe_is_longer_than_top_k():
    case = Case(cp_mesh(), [700], batch=(1,))
    with pytest.raises(ValueError, match="probe of 600 tokens"):
        select(Rotating(), case, layout=case.layout)


@on_ranks(2)
def test_attention_and_the_loss_are_probed_too():
    def numbering(query, *others, **options):
        return dsa.sparse_attention(query * torch.arange(query.shape[1])[:, None, None].cos(), *others, **options)

    def squaring(*tensors, **options):
        return dsa.sparse_indexer_loss(*tensors, **options).square()

    mesh = cp_mesh()
    case = Case(mesh, [9, 5], balanced=True)
    for name, function in (("sparse_attention", numbering), ("sparse_indexer_loss", squaring)):
        layer = Layer(mesh, overlap=True, cache=True)
        layer.get_submodule(name).function = function
        with pytest.raises(ValueError, match=WRONG):
            layer(case.local, case.layout)
    layer.sparse_indexer_loss.function = dsa.sparse_indexer_loss
    case.check(layer(case.local, case.layout))


class Gathering(nn.Module):
    """Attention written by hand. It masks the spare slots of a selection, which hold later keys."""

    def __init__(self, positions):
        super().__init__()
        self.positions = positions

    def forward(self, query, key, value, topk_indices, layout):
        indices = topk_indices[0, :, 0]
        scores = torch.einsum("snd,skd->snk", query[0], key[0, :, 0][indices])
        hidden = (indices > self.positions(query, layout)[:, None]) | (indices < layout.key_ranges[:, :1])
        weights = scores.masked_fill(hidden[:, None], -1e4).softmax(-1)
        return torch.einsum("snk,skd->snd", weights, value[0, :, 0][indices])[None]


@on_ranks(2)
def test_attention_is_probed_on_a_selection_that_points_beyond_the_probe():
    case = Case(cp_mesh(), [600], batch=(1,))
    layout, style = case.layout, dsa.DSASparseAttentionContextParallel(query_rope_index=None, key_rope_index=None)
    indices = torch.stack([layout.positions // 2, layout.positions, torch.full_like(layout.positions, 599)], 1)
    inputs = [case.local["query"], case.local["key"], case.local["key"], indices[None, :, None], layout]
    right = style.apply(Gathering(lambda _, layout: layout.positions), layout.mesh)
    assert right(*inputs).shape == case.local["query"].shape
    with pytest.raises(ValueError, match=f"{WRONG}: on a probe of 256 tokens"):
        style.apply(Gathering(from_zero), layout.mesh)(*inputs)


@on_ranks(2)
def test_a_loss_that_is_a_mean_is_refused_at_every_call():
    def averaging(query, *others, **options):
        return dsa.sparse_indexer_loss(query, *others, **options) / query.shape[1]

    mesh = cp_mesh()
    case, layer = Case(mesh, [9, 5], balanced=True), Layer(mesh)
    layer.sparse_indexer_loss.function = averaging
    for _ in range(2):
        with pytest.raises(ValueError, match="about 2 times the loss of one process"):
            layer(case.local, case.layout)


@on_ranks(3)
def test_a_layer_longer_than_its_probe_passes_in_bf16():
    mesh = cp_mesh()
    for topk, documents in ((5, [400]), (5, [290, 110]), (None, [400])):
        case = Case(mesh, documents, balanced=len(documents) > 1, batch=(1,), topk=topk, dtype=torch.bfloat16)
        layer = Layer(mesh, overlap=True, cache=True, topk=topk)
        results = layer(leaves(case.local), case.layout if len(documents) > 1 else None)
        assert_near(results["output"], case.layout.shard(case.expected()["output"], 1), 0.03)


class DenseLoss(nn.Module):
    """Written by hand. It returns a scalar, so no row of its result shows which documents it mixes."""

    def __init__(self, packed):
        super().__init__()
        self.packed = packed

    def forward(self, query, key, query_index, key_index, weights, layout):
        keys, (starts, ends) = torch.arange(layout.length), layout.key_ranges.split(1, 1)
        hidden = (keys >= ends) | (keys < starts * self.packed)
        target = torch.einsum("bsnd,btd->bst", query, key[:, :, 0]).masked_fill(hidden, -1e4).softmax(-1)
        scores = (torch.einsum("bsid,btd->bsit", query_index, key_index[:, :, 0]).relu() * weights[..., None]).sum(2)
        return -(target * scores.masked_fill(hidden, -1e4).log_softmax(-1)).sum() / layout.length


@on_ranks(2)
def test_a_loss_that_mixes_documents_is_refused():
    mesh = cp_mesh()
    case, style = Case(mesh, [12, 14], balanced=True), dsa.DSAIndexerLossContextParallel(topk_index=None)
    tensors = [case.local[name] for name in ("query", "key", "query_index", "key_index", "weights")]
    assert style.apply(DenseLoss(packed=True), mesh)(*tensors, layout=case.layout) > 0
    with pytest.raises(ValueError, match="values of another"):
        style.apply(DenseLoss(packed=False), mesh)(*tensors, layout=case.layout)


class Projecting(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.rand(10, dtype=torch.float64))

    def forward(self, query, key, value, operators=dsa):
        return operators.dense_attention(query * self.gain, key, value, scale=SCALE)[0]


@on_ranks(2)
def test_a_module_whose_parameters_are_dtensors_passes():
    mesh = cp_mesh()
    case, module = Case(mesh, [9]), Projecting()
    expected = partial(module, operators=kernels)(*(case.whole[name] for name in ("query", "key", "key")))
    dsa.DSASparseAttentionContextParallel(use_local_output=True).apply(distribute_module(module, mesh), mesh)
    assert_near(module(*(case.local[name] for name in ("query", "key", "key"))), case.layout.shard(expected, 1), 1e-9)
