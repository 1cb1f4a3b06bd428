import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from longshard import dsa
from longshard.dtensor import SequenceLayout
from tests.support.meshes import cp_mesh
from tests.support.ranks import on_ranks
from tests.support.styled_dsa import Case, Layer, Wrapped


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"layout": "BNSD"}, ValueError, "BSND or TND"),
        ({"mode": "ulysses"}, ValueError, "whole heads"),
        ({"loss_variant": "soft"}, ValueError, "sparse or dense"),
        ({"key_index": "key"}, ValueError, "key_index cannot be"),
        ({"value_index": 2}, TypeError, "unexpected keyword argument 'value_index'"),
    ],
)
def test_invalid_options_are_refused(options, error, message):
    with pytest.raises(error, match=message):
        dsa.DSAIndexerLossContextParallel(**options)


def test_sharing_key_and_value_needs_a_cache():
    with pytest.raises(ValueError, match="shared_replicate_cache"):
        dsa.DSASparseAttentionContextParallel(share_key_value=True)


@pytest.mark.parametrize("overlap", [False, True])
@on_ranks(3)
def test_one_ranks_mistake_raises_on_all_and_the_next_call_works(overlap):
    mesh = cp_mesh()
    layer, case, wrong = Layer(mesh, overlap=overlap, cache=True), Case(mesh, [12]), dist.get_rank() == 1
    for message, spoil in [
        (
            r"disagree on the shape of .*\[2, any, 1, 7\] on rank 0, but \[2, any, 1, 3\] on rank 1",
            lambda t: t[..., :3],
        ),
        ("disagree on the dtype", torch.Tensor.float),
        ("needs a gradient", torch.Tensor.detach),
        (r"hold \[4, 3, 4\] tokens of key, where torch.chunk would cut \[4, 4, 3\]", lambda t: t[:, :3]),
        ("On rank 1: .* no dimension for its tokens", torch.sum),
    ]:
        with pytest.raises(ValueError, match=message):
            layer(case.local | {"key_index": (spoil if wrong else torch.clone)(case.local["key_index"])})
    with pytest.raises(ValueError, match="On rank 1: The call has no key"):
        layer.lightning_indexer(*[case.local["query_index"]] * (1 if wrong else 3), topk=2)
    with pytest.raises(ValueError, match="disagree on the layout"):
        layer(case.local, SequenceLayout.contiguous(12, mesh, [5, 7] if wrong else [7, 5]))
    with pytest.raises(ValueError, match=r"the layout gives them \[5, 5, 3\]"):
        layer(case.local, SequenceLayout.contiguous(13, mesh))
    case.check(layer(case.local))


@on_ranks(2)
def test_a_second_style_is_refused():
    mesh = cp_mesh()
    module = dsa.DSASparseAttentionContextParallel().apply(Wrapped(print), mesh)
    with pytest.raises(ValueError, match="already"):
        dsa.DSAIndexerContextParallel().apply(module, mesh)


@on_ranks(2)
def test_a_role_that_the_style_cannot_find_is_refused():
    mesh, x = cp_mesh(), torch.ones(1, 2, 1, 4)
    with pytest.raises(ValueError, match="no key_rope"):
        dsa.DSASparseAttentionContextParallel().apply(Wrapped(print), mesh)(x, x, x, query_rope=x, k_pe=x)
    with pytest.raises(ValueError, match="under the keyword 'w'"):
        dsa.DSAIndexerContextParallel(weights_kwarg_name="w").apply(Wrapped(print), mesh)(x, x)
    with pytest.raises(ValueError, match="weights is plain"):
        dsa.DSAIndexerContextParallel(weights_index=None).apply(Wrapped(dsa.lightning_indexer), mesh)(x, x, x, topk=1)
    with pytest.raises(ValueError, match="no key_rope, which the style looks for at position 7"):
        dsa.DSASparseAttentionContextParallel(key_rope_index=7).apply(Wrapped(print), mesh)(x, x, x)


@on_ranks(2)
def test_the_wrong_tensor_layout_is_refused():
    mesh, x = cp_mesh(), torch.ones(1, 2, 1, 4)
    for layout, tensor, right in (("BSND", torch.ones(2, 1, 4), "TND"), ("TND", x, "BSND")):
        module = dsa.DSASparseAttentionContextParallel(layout=layout).apply(Wrapped(dsa.dense_attention), mesh)
        with pytest.raises(ValueError, match=f'layout="{right}"'):
            module(tensor, tensor.clone(), tensor.clone(), scale=1.0)


class Vendor(torch.autograd.Function):
    """Labels this rank's part of the key's gradient like the key."""

    @staticmethod
    def forward(ctx, key):
        ctx.key = key
        return key.to_local() * 1

    @staticmethod
    def backward(ctx, gradient):
        return DTensor.from_local(gradient, ctx.key.device_mesh, ctx.key.placements)


def rewrapped(query, key):
    key = DTensor.from_local(key.to_local() * 2, key.device_mesh, key.placements)
    return dsa.dense_attention(query, key, key, scale=1.0)[0].to_local()


@on_ranks(2)
def test_an_ambiguous_key_gradient_is_refused():
    mesh = cp_mesh()
    for message, function in [
        ("labelled Replicate", lambda q, k: Vendor.apply(k)),
        ("labelled Replicate", lambda q, k: Vendor.apply(k * 2) + k.to_local()),
        ("summed over the ranks twice", rewrapped),
    ]:
        x = Case(mesh, [6]).local
        with pytest.raises((RuntimeError, ValueError), match=message):
            dsa.DSAIndexerContextParallel().apply(Wrapped(function), mesh)(x["query"], x["key"]).sum().backward()
