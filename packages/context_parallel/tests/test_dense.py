import itertools
import warnings
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from longshard.context_parallel import AsyncContextParallel, ContextParallel
from longshard.context_parallel.styles.masking import _attend_lower_right
from longshard.dtensor import SequenceLayout, as_dtensor
from tests.support.compare import assert_near
from tests.support.events import recorded_events
from tests.support.meshes import cp_mesh
from tests.support.ranks import on_ranks

EITHER, DEGREES = (False, True), (1, 2, 4)
TABLE = torch.arange(50.0)[:, None, None]


def sdpa(query, key, value, layout=None, **options):
    heads_first = (t.transpose(1, 2) for t in (query, key, value))
    return scaled_dot_product_attention(*heads_first, enable_gqa=True, **options).transpose(1, 2)


causal = partial(sdpa, is_causal=True)


class Wrapped(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, q, k=None, v=None, **kwargs):
        return self.function(*(t for t in (q, k, v) if t is not None), **kwargs)


def styled(function, mesh, overlap=False, **options):
    """The module behind three producers, as one function."""
    module, producers = Wrapped(function), {name: Wrapped(torch.clone) for name in ("q_proj", "k_proj", "v_proj")}
    if overlap:
        AsyncContextParallel(**options).apply(module, mesh, **producers)
    else:
        ContextParallel(**options).apply(module, mesh)
    return lambda *tensors, **kwargs: module(
        *(p(t) for p, t in zip(producers.values(), tensors, strict=True)), **kwargs
    )


def inputs(layout, heads=(24, 12, 12)):
    whole = [torch.randn(2, layout.length, count, 4, dtype=torch.float64, requires_grad=True) for count in heads]
    return whole, [layout.shard(t, 1).detach().requires_grad_() for t in whole]


def check(run, one_process, layout):
    whole, local = inputs(layout)
    documents = zip(*(t.split(layout.assignment.documents, 1) for t in whole), strict=True)
    output, expected = run(*local), torch.cat([one_process(*document) for document in documents], 1)
    assert_near(output, layout.shard(expected, 1), 1e-9, "output")
    output.sin().sum().backward()
    expected.sin().sum().backward()
    for shard, tensor in zip(local, whole, strict=True):
        assert_near(shard.grad, layout.shard(tensor.grad, 1), 1e-9, "gradient")


@pytest.mark.parametrize(("ranks", "degree"), [(1, None), (2, None), (2, 1), (3, 3), (3, 1), (4, None), (4, 2), (4, 1)])
@on_ranks()
def test_every_degree_and_layout_equals_one_process(ranks, degree):
    warnings.simplefilter("error", UserWarning)
    mesh = cp_mesh()
    for function, overlap in itertools.product((sdpa, causal), EITHER):
        run = styled(function, mesh, overlap, ulysses_degree=degree)
        for length in (23, 2):
            check(run, function, SequenceLayout.contiguous(length, mesh))
        for documents in ([26], [14, 0, 1, 9], [2]):
            for make in (SequenceLayout.contiguous, SequenceLayout.balanced):
                layout = make(sum(documents), mesh, documents)
                check(partial(run, layout=layout), function, layout)


def with_own_mask(query, key, value, layout):
    keys, ranges = torch.arange(key.shape[1]), layout.key_ranges
    return sdpa(query, key, value, attn_mask=(keys >= ranges[:, :1]) & (keys < ranges[:, 1:]))


def by_hand(query, key, value, mask=lambda scores: scores):
    scores = torch.einsum("bsnd,btnd->bnst", query, key.repeat_interleave(2, 2)) / 2
    return torch.einsum("bnst,btnd->bsnd", mask(scores).softmax(-1), value.repeat_interleave(2, 2))


def head_by_head(query, key, value):
    output = torch.empty_like(query)
    for head in range(query.shape[2]):
        scores = query[:, :, head] @ key[:, :, head // 2].mT / 2
        output[:, :, head].copy_(scores.softmax(-1) @ value[:, :, head // 2])
    return output


@on_ranks(4)
def test_a_module_may_build_its_own_mask_from_the_layout():
    layout = SequenceLayout.balanced(21, cp_mesh(), [15, 6])
    for degree in DEGREES:
        check(partial(styled(with_own_mask, layout.mesh, ulysses_degree=degree), layout=layout), causal, layout)


@on_ranks(4)
def test_hand_written_attention_equals_one_process():
    layout = SequenceLayout.contiguous(14, cp_mesh())
    capped = partial(by_hand, mask=lambda scores: scores * scores.sigmoid())
    padded = partial(by_hand, mask=lambda scores: scores.masked_fill(torch.arange(14) > 9, -1e9))
    for degree in DEGREES:
        for function, expected in ((capped, capped), (head_by_head, sdpa), (padded, padded)):
            check(styled(function, layout.mesh, ulysses_degree=degree), expected, layout)


@on_ranks(4)
def test_the_first_output_may_have_flattened_heads_and_be_in_a_tuple():
    layout = SequenceLayout.contiguous(14, cp_mesh())
    for degree in DEGREES:
        run = styled(lambda *x: (causal(*x).flatten(2), None), layout.mesh, ulysses_degree=degree)
        check(lambda *x, run=run: run(*x)[0], lambda *x: causal(*x).flatten(2), layout)


@on_ranks(4)
def test_a_styled_module_may_be_checkpointed():
    layout = SequenceLayout.contiguous(14, cp_mesh())
    for degree, reentrant, overlap in itertools.product(DEGREES, EITHER, EITHER):
        run = styled(causal, layout.mesh, overlap, ulysses_degree=degree)
        check(partial(checkpoint, run, use_reentrant=reentrant), causal, layout)


@on_ranks(4)
def test_dtensor_inputs_give_a_dtensor():
    mesh = cp_mesh()

    def run(degree, *shards):
        tensors = (as_dtensor(t, mesh, [Shard(1)], (2, 14, *t.shape[2:])) for t in shards)
        output = styled(causal, mesh, ulysses_degree=degree)(*tensors)
        assert output.placements == (Shard(1),)
        return output.to_local()

    for degree in DEGREES:
        check(partial(run, degree), causal, SequenceLayout.contiguous(14, mesh))


@on_ranks(4)
def test_inputs_may_be_keywords_and_have_their_heads_first():
    mesh = cp_mesh()

    def run(degree, *shards):
        module = Wrapped(partial(scaled_dot_product_attention, is_causal=True, enable_gqa=True))
        ContextParallel(2, 1, degree, qkv_indices=(), qkv_kwarg_names=("q", "k", "v")).apply(module, mesh)
        return module(**{name: t.transpose(1, 2) for name, t in zip("qkv", shards, strict=True)}).transpose(1, 2)

    for degree in DEGREES:
        check(partial(run, degree), causal, SequenceLayout.contiguous(14, mesh))


@on_ranks(2)
def test_heads_and_channels_are_never_taken_for_positions():
    def attend(query, key, value):
        key, value = (tensor[:, :, torch.arange(24) // 2] for tensor in (key, value))
        query, key = (tensor[..., :2] * TABLE[:2, 0, 0] for tensor in (query * TABLE[:4, 0, 0] / 9, key))
        return causal(query, key, value)

    mesh = cp_mesh()
    for length in (3, 4, 7, 8, 24, 47, 48):
        check(styled(attend, mesh, ulysses_degree=1), attend, SequenceLayout.contiguous(length, mesh))


@on_ranks(4)
def test_a_mesh_made_from_a_process_group():
    mesh = DeviceMesh.from_group(dist.new_subgroups(2)[0], "cpu")
    torch.manual_seed(dist.get_rank() // 2)
    check(styled(causal, mesh), causal, SequenceLayout.contiguous(9, mesh))


@on_ranks(2)
def test_a_handoff_whose_output_is_reshaped_afterwards():
    mesh, handoff = cp_mesh(), Wrapped(lambda key: key.flatten(1))
    module = AsyncContextParallel().apply(Wrapped(causal), mesh, k_proj=handoff)
    with pytest.warns(UserWarning, match="key is not the unchanged output"):
        check(lambda q, k, v: module(q, handoff(k).view_as(k), v), causal, SequenceLayout.contiguous(7, mesh))


@on_ranks(2)
def test_no_mask_of_queries_times_keys_is_kept():
    mesh, sizes = cp_mesh(), []
    layout = SequenceLayout.balanced(2000, mesh)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.untyped_storage().nbytes()), lambda _: None):
        styled(causal, mesh, ulysses_degree=1)(*inputs(layout, (1, 1, 1))[1], layout=layout)
    assert max(sizes) <= 2 * 2000 * 4 * 8


@on_ranks(2)
def test_async_all_to_alls_start_at_the_handoffs():
    mesh = cp_mesh()
    module, handoff = Wrapped(causal), Wrapped(torch.clone)
    AsyncContextParallel().apply(module, mesh, k_proj=handoff)
    query, key, value = inputs(SequenceLayout.contiguous(8, mesh))[1]
    with recorded_events() as events:
        key = handoff(key)
        module(query.tanh(), key, value).sum().backward()
    story = [
        name.removeprefix("longshard::all_to_all.") for name in events if "all_to_all." in name or "::tanh" in name
    ]
    assert story[:2] == ["start", "aten::tanh"]
    assert story[-2:] == ["aten::tanh_backward", "backward_wait"]
    assert story.count("start") == story.count("backward_start") == 4


@on_ranks(4)
def test_a_degree_that_does_not_divide_the_heads_or_ranks_is_refused():
    mesh = cp_mesh()
    layout = SequenceLayout.contiguous(28, mesh)
    for overlap in EITHER:
        with pytest.raises(ValueError, match="ulysses_degree=4 does not divide 6 heads"):
            styled(causal, mesh, overlap)(*inputs(layout, (12, 6, 6))[1])
    with pytest.raises(ValueError, match="does not divide the 4 CP ranks"):
        styled(causal, mesh, ulysses_degree=3)


@on_ranks(4)
def test_a_module_that_cannot_be_made_right_is_refused():
    mesh = cp_mesh()
    local = inputs(SequenceLayout.contiguous(28, mesh))[1]
    for message, function in [
        ("mask of its own", lambda q, k, v: sdpa(q, k, v, attn_mask=torch.ones(q.shape[1], 28).bool().tril())),
        ("differs by", lambda *x: causal(*x) + by_hand(*x, mask=lambda s: s * torch.ones(s.shape[-2:]).tril())),
        ("differs by", lambda q, k, v: causal(q * torch.arange(q.shape[1]).to(q)[:, None, None].cos(), k, v)),
        ("differs by", lambda q, k, v: causal(q * TABLE[: q.shape[1]], k, v)),
        ("in one call", lambda q, k, v: causal(q[:, :2], k, v)),
        ("checkpointed inside", partial(checkpoint, causal, use_reentrant=False)),
        ("checkpointed inside", partial(checkpoint, causal, use_reentrant=True)),
        ("Transpose it back", lambda *x: causal(*x).permute(0, 3, 2, 1)),
    ]:
        for degree in (1, 2):
            with pytest.raises(ValueError, match=message):
                styled(function, mesh, ulysses_degree=degree)(*local)
    assert_near(causal(*local)[:, 0], local[2][:, 0].repeat_interleave(2, 1))  # no mask is left in force


@on_ranks(2)
def test_a_layout_in_a_container_and_a_missing_value_are_refused():
    mesh = cp_mesh()
    layout = SequenceLayout.contiguous(28, mesh)
    local = inputs(layout)[1]
    with pytest.raises(ValueError, match="argument of its own"):
        styled(causal, mesh)(*local, extras={"layout": layout})
    with pytest.raises(ValueError, match="The call has no value"):
        ContextParallel().apply(Wrapped(causal), mesh)(*local[:2])


def test_the_causal_mask_for_cuda_takes_no_memory_for_each_query_and_key():
    class OnCuda(torch.Tensor):
        is_cuda = True

    query, key = torch.randn(1, 2, 30, 8), torch.randn(1, 2, 70, 8)
    mask = _attend_lower_right(lambda *arguments: arguments[3], query.as_subclass(OnCuda), key, key)
    assert mask.untyped_storage().nbytes() <= 8
    found = scaled_dot_product_attention(query, key, key, mask)
    assert_near(found, scaled_dot_product_attention(query, key, key, torch.ones(30, 70).tril(40).bool()))
