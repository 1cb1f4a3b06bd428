import pytest
import torch
import torch.distributed as dist

from longshard import dsa
from longshard.dtensor import SequenceLayout
from tests.support.ranks import on_ranks
from tests.support.styled_dsa import Case, Layer, Wrapped, cp_mesh


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"layout": "BNSD"}, ValueError, "BSND or TND"),
        ({"mode": "ulysses"}, ValueError, "whole heads"),
        ({"loss_variant": "soft"}, ValueError, "sparse or dense"),
        ({"key_index": "key"}, ValueError, "key_index cannot be"),
        ({"value_index": 2}, TypeError, "no option 'value_index'"),
    ],
)
def test_bad_options(options, error, message):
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
def test_other_mistakes():
    mesh, x = cp_mesh(), torch.ones(1, 2, 1, 4)
    module = dsa.DSASparseAttentionContextParallel().apply(Wrapped(lambda *_, **__: None), mesh)
    with pytest.raises(ValueError, match="already"):
        dsa.DSAIndexerContextParallel().apply(module, mesh)
    with pytest.raises(ValueError, match="no key_rope"):
        module(x, x, x, query_rope=x, k_pe=x)
    with pytest.raises(ValueError, match="under the keyword 'w'"):
        dsa.DSAIndexerContextParallel(weights_kwarg_name="w").apply(Wrapped(print), mesh)(x, x)
    with pytest.raises(ValueError, match="weights is plain"):
        dsa.DSAIndexerContextParallel(weights_index=None).apply(Wrapped(dsa.lightning_indexer), mesh)(x, x, x, topk=1)
    handoff = Wrapped(lambda: (x, x))
    dsa.AsyncDSAIndexerContextParallel().apply(Wrapped(print), mesh, key_handoff=handoff)
    with pytest.raises(ValueError, match="a sequence of one"):
        handoff()
