"""The first call refuses a module that is wrong on its shards, lets a right one through, and leaves no trace."""

import random
from collections import deque
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import Shard
from torch.nn.functional import dropout, scaled_dot_product_attention
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

from longshard.context_parallel import ALL_HEADS, ContextParallel, HeadShard
from longshard.dtensor import SequenceLayout, as_dtensor, init_mesh
from tests.support.compare import assert_near
from tests.support.meshes import cp_mesh
from tests.support.ranks import on_ranks

HEADS, WIDTH = 4, 8
WRONG = "wrong under its context-parallel style"


class Module(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, query, key, value, *args, **kwargs):
        return self.function(query, key, value, *args, **kwargs)


def attend(query, key, value, bias=0.0, change=lambda weights: weights):
    scores = torch.einsum("bsnd,btnd->bnst", query, key) / WIDTH**0.5 + bias
    return torch.einsum("bnst,btnd->bsnd", change(scores.softmax(-1)).to(value.dtype), value)


def causal(query, key, value, **options):
    heads_first = (tensor.transpose(1, 2) for tensor in (query, key, value))
    return scaled_dot_product_attention(*heads_first, is_causal=True, **options).transpose(1, 2)


def own_mask(query, key, offset=0):
    return torch.full((query.shape[1], key.shape[1]), -torch.inf).triu(1 + offset)


def mask_of(layout):
    keys, ranges = torch.arange(layout.length), layout.key_ranges
    return torch.where((keys >= ranges[:, :1]) & (keys < ranges[:, 1:]), 0.0, -torch.inf)


def slopes(heads):
    return 2.0 ** (-8 * torch.arange(1, heads + 1) / heads)


def alibi(query, key, value, slope):
    return attend(query, key, value, slope[:, None, None] * torch.arange(key.shape[1]) + own_mask(query, key))


def angles(positions):
    return (positions[:, None] / torch.arange(1, WIDTH + 1)).cos()


def whole_inputs(length, dtype=torch.float32):
    return list(torch.randn(3, 2, length, HEADS, WIDTH).to(dtype))


def run(function, layout, *args, whole=None, degree=None, probe=True, **kwargs):
    module = function if isinstance(function, nn.Module) else Module(function)
    ContextParallel(ulysses_degree=degree, probe=probe).apply(module, layout.mesh)
    return module(*(layout.shard(tensor, 1) for tensor in whole or whole_inputs(layout.length)), *args, **kwargs)


def assert_right(function, expected, split, *args, **kwargs):
    whole = whole_inputs(split.length)
    module = function if isinstance(function, nn.Module) else Module(function)
    options = {name: kwargs.pop(name) for name in ("degree", "probe") if name in kwargs}
    assert_near(run(module, split, *args, whole=whole, **options, **kwargs), split.shard(expected(*whole), 1), 1e-4)


class Alibi(nn.Module):
    def forward(self, query, key, value, layout=None, heads=ALL_HEADS):
        slope = heads.shard(slopes(query.shape[2] * heads.count))
        mask = own_mask(query, key) if layout is None else mask_of(layout)
        return attend(query, key, value, slope[:, None, None] * torch.arange(key.shape[1]) + mask)


@on_ranks(2)
def test_a_module_that_numbers_its_heads_is_refused():
    def numbered(query, key, value):
        return alibi(query, key, value, slopes(query.shape[2]))

    def sized_for_its_share(query, key, value):
        return alibi(query, key, value, slopes(HEADS // 2))

    for length, dtype in ((16, torch.float32), (601, torch.bfloat16)):
        for function in (numbered, sized_for_its_share, lambda *x: causal(*x) - x[0].mean(2, keepdim=True)):
            with pytest.raises(ValueError, match=f"{WRONG}.*heads=ALL_HEADS"):
                run(function, SequenceLayout.contiguous(length, cp_mesh()), whole=whole_inputs(length, dtype))


@on_ranks(2)
def test_a_module_that_flattens_its_share_of_the_heads_is_refused_only_if_it_numbers_them():
    def flattened(slope, query, key, value):
        return alibi(query, key, value, slope).flatten(2)

    layout = SequenceLayout.contiguous(16, cp_mesh())
    assert_right(partial(flattened, slopes(HEADS).chunk(2)[dist.get_rank()]), partial(flattened, slopes(HEADS)), layout)
    with pytest.raises(ValueError, match="its heads apart by their number"):
        run(partial(flattened, slopes(HEADS // 2)), layout)


class Gated(nn.Module):
    def __init__(self, first, count):
        super().__init__()
        self.first, self.gates = first, nn.Parameter(torch.zeros(count, 1))

    def forward(self, query, key, value):
        return causal(query, key, value) * self.gates[self.first : self.first + query.shape[2]].exp()


@on_ranks(2)
def test_parameters_that_start_alike_hide_no_mistake():
    layout = SequenceLayout.contiguous(16, cp_mesh())
    for right in (Gated(dist.get_rank() * HEADS // 2, HEADS), Gated(0, HEADS // 2)):
        assert_right(right, causal, layout)
    with pytest.raises(ValueError, match=WRONG):
        run(Gated(0, HEADS), layout)


@on_ranks(4)
def test_a_module_learns_which_heads_it_holds():
    layout = SequenceLayout.balanced(21, cp_mesh())
    for degree in (1, 2, 4):
        assert_right(Alibi(), Alibi(), layout, layout, degree=degree)


@on_ranks(4)
def test_a_module_learns_which_heads_it_holds_under_tensor_parallelism():
    mesh, whole = init_mesh(cp=2, tp=2), whole_inputs(12)
    layout, mine = SequenceLayout.contiguous(12, mesh["cp"]), HeadShard(mesh["tp"].get_local_rank(), 2)
    plain = [mine.shard(layout.shard(tensor, 1), 2) for tensor in whole]
    sharded = [as_dtensor(tensor, mesh["tp"], [Shard(2)], (2, 6, HEADS, WIDTH)) for tensor in plain]
    expected = mine.shard(layout.shard(Alibi()(*whole), 1), 2)
    assert_near(ContextParallel(use_local_output=True).apply(Alibi(), mesh)(*sharded), expected, 1e-4)
    assert_near(ContextParallel().apply(Alibi(), mesh)(*plain, heads=mine), expected, 1e-4)
    numbered = Module(lambda q, k, v: attend(q, k, v, slopes(q.shape[2])[:, None, None] * torch.arange(k.shape[1])))
    with pytest.raises(ValueError, match=WRONG):
        ContextParallel(ulysses_degree=1).apply(numbered, mesh)(*sharded)


@on_ranks(2)
def test_a_module_that_numbers_its_tokens_is_refused_at_any_size():
    def numbered(query, key, value, *_):
        query, key = (tensor * angles(torch.arange(tensor.shape[1]))[:, None] for tensor in (query, key))
        return causal(query, key, value)

    def looping(query, key, value):
        return torch.cat([attend(query[:, [i]], key[:, : i + 1], value[:, : i + 1]) for i in range(query.shape[1])], 1)

    for tokens in (WIDTH, HEADS, 2, 300):
        layout = SequenceLayout.contiguous(2 * tokens, cp_mesh())
        zeros = [torch.zeros_like(tensor) for tensor in whole_inputs(layout.length)]  # they would hide the mistake
        for others in ((), (torch.ones(tokens, WIDTH), SimpleNamespace(length=2 * tokens))):
            with pytest.raises(ValueError, match=WRONG):
                run(numbered, layout, *others, whole=zeros, degree=1)
    with pytest.raises(ValueError, match=WRONG):
        run(looping, SequenceLayout.contiguous(8, cp_mesh()), degree=1)


@on_ranks(2)
def test_a_module_that_takes_a_layout_but_makes_its_own_mask_is_refused():
    def ignoring(query, key, value, layout):
        return attend(query, key, value, own_mask(query, key))

    def offsetting(query, key, value, layout):
        return attend(query, key, value, own_mask(query, key, int(layout.positions[0])))

    mesh = cp_mesh()
    plain, balanced = SequenceLayout.contiguous(24, mesh), SequenceLayout.balanced(24, mesh)
    packed, long = SequenceLayout.contiguous(24, mesh, [15, 9]), SequenceLayout.balanced(600, mesh, [400, 200])
    for layout, degree in ((plain, 1), (balanced, 1), (packed, 1), (packed, None), (long, None)):
        with pytest.raises(ValueError, match=WRONG):
            run(ignoring, layout, layout, degree=degree)

    module = Module(offsetting)
    assert_right(module, causal, plain, plain, degree=1)
    for later in (balanced, packed):
        with pytest.raises(ValueError, match=WRONG):
            module(*(later.shard(tensor, 1) for tensor in whole_inputs(24)), later)


@pytest.mark.parametrize("length", [2 * WIDTH, 301])
@on_ranks(2)
def test_right_modules_with_other_arguments_or_sizes_of_their_own_pass(length):
    layout, rank = SequenceLayout.contiguous(length, cp_mesh()), dist.get_rank()
    table, mask = angles(torch.arange(length)), torch.full((length, length), -torch.inf).triu(1)

    def rotated(query, key, value, for_queries=table, for_keys=table):
        return causal(query * for_queries[:, None], key * for_keys[:, None], value)

    def cumulative(query, key, value, ends):
        documents = zip(*(tensor.tensor_split(ends, 1) for tensor in (query, key, value)), strict=True)
        return torch.cat([causal(*document) for document in documents], 1)

    assert_right(rotated, rotated, layout, table, table)
    assert_right(rotated, rotated, layout, layout.shard(table, 0), table, degree=1)
    assert_right(attend, causal, layout, mask)
    assert_right(partial(attend, bias=mask), causal, layout)
    assert_right(lambda *x: attend(*x[:4]), causal, layout, mask_of(layout), layout, degree=1)
    ends = torch.tensor([5, length])
    assert_right(cumulative, partial(cumulative, ends=ends[:1]), layout, ends)
    offset = int(layout.positions[0])
    assert_right(lambda q, k, v, at: attend(q, k, v, own_mask(q, k, at)), causal, layout, offset, degree=1)
    uneven = SequenceLayout.of_sizes([3, length - 3], layout.mesh)
    assert_right(lambda q, k, v, _: attend(q, k, v, own_mask(q, k, 3 * rank)), causal, uneven, uneven, degree=1)
    whole = partial(alibi, slope=slopes(HEADS))
    assert_right(partial(alibi, slope=slopes(HEADS).chunk(2)[rank]), whole, layout)
    assert_right(alibi, whole, layout, slopes(HEADS).chunk(2)[rank])
    assert_right(lambda q, k, v: alibi(q, k, v, slopes(2 * q.shape[2]).chunk(2)[rank]), whole, layout)
    assert_right(lambda *x: causal(*(t.view(2, -1, HEADS // 2, WIDTH) for t in x)), causal, layout)


@on_ranks(2)
def test_where_no_probe_can_be_built_the_style_asks_for_one():
    def hidden_mask(query, key, value, layout, bias):
        return attend(query, key, value, bias())

    layout = SequenceLayout.balanced(20, cp_mesh())
    arguments = (layout, partial(mask_of, layout))
    with pytest.warns(match=r"cannot check Module.*probe=function"):
        assert_right(hidden_mask, causal, layout, *arguments, degree=1)
    for probe in (False, lambda short: {"bias": partial(mask_of, short)}):
        assert_right(hidden_mask, causal, layout, layout, bias=arguments[1], degree=1, probe=probe)


@on_ranks(2)
def test_a_mask_beside_gathered_keys_needs_a_layout():
    with pytest.raises(ValueError, match="mask of its own"):
        run(attend, SequenceLayout.contiguous(20, cp_mesh()), torch.full((10, 20), -torch.inf).triu(1), degree=1)


@on_ranks(1)
def test_an_invalid_probe_option_is_refused():
    with pytest.raises(ValueError, match="probe must be"):
        run(causal, SequenceLayout.contiguous(4, cp_mesh()), probe="yes")


@on_ranks(2)
def test_a_module_that_runs_only_on_its_shard_is_refused_if_it_numbers_from_zero():
    layout = SequenceLayout.contiguous(40, cp_mesh())
    table, mask = angles(torch.arange(40))[:, None], torch.full((40, 40), -torch.inf).triu(1)

    def rotated(for_queries, query, key, value):
        return causal(query * for_queries, key * table, value)

    for function, expected in [
        (partial(rotated, layout.shard(table, 0)), partial(rotated, table)),
        (lambda query, *others: causal(query.view(2, 20, HEADS, WIDTH), *others), causal),
    ]:
        with pytest.warns(match="cannot check"):
            assert_right(function, expected, layout, degree=1)
    for function, others in [(partial(rotated, table[:20]), ()), (lambda *x: attend(*x[:3], mask[:20]), [layout])]:
        with pytest.raises(ValueError, match="same numbers on every rank"):
            run(function, layout, *others, degree=1)


class Stateful(nn.Module):
    """It draws random numbers in several ways, and changes all the state that it can reach."""

    def __init__(self):
        super().__init__()
        self.linear, self.calls, self.history = nn.Linear(WIDTH, WIDTH), 0, []
        self.generator = torch.Generator().manual_seed(1)
        self.register_buffer("largest", torch.zeros(()))

    def forward(self, query, key, value, cache):
        self.calls += 1
        self.history.append(random.random())
        cache.keys.append(key.shape)
        cache.recent.append(self.calls)
        self.linear.bias.data.mul_(0.5)
        self.largest.add_(query.detach().max())
        self.scale = getattr(self, "scale", key.shape[1] ** -0.1)
        output = dropout(causal(self.linear(query), key, value * self.scale, dropout_p=0.3), 0.2)
        output = output * (torch.rand(output.shape, generator=self.generator) > 0.1)
        # As in a fused kernel, the probe cannot turn these draws off.
        return output * torch.randint(2, output.shape) if self.training else output


def saving_everything():
    return create_selective_checkpoint_contexts(
        lambda _, op, *args, **kwargs: (
            CheckpointPolicy.MUST_SAVE if op == torch.ops.aten.addmm.default else CheckpointPolicy.PREFER_RECOMPUTE
        )
    )


@on_ranks(2)
def test_the_probe_leaves_no_trace():
    mesh = cp_mesh()
    layout = SequenceLayout.contiguous(301, mesh)

    def step(probe, wrap, autocast, degree):
        torch.manual_seed(0)
        random.seed(0)
        module, cache = Stateful(), SimpleNamespace(keys=[], recent=deque())
        ContextParallel(ulysses_degree=degree, probe=probe).apply(module, mesh)
        shards = [layout.shard(tensor, 1).requires_grad_() for tensor in whole_inputs(301)]
        with torch.autocast("cpu", enabled=autocast), FlopCounterMode(display=False) as counter:
            output = wrap(module, *shards, cache)
        output.sum().backward()
        tensors = [output, module.largest, torch.get_rng_state(), module.generator.get_state()]
        tensors += [tensor.grad for tensor in (*shards, *module.parameters())]
        return tensors, (module.calls, module.history, cache, random.random(), counter.get_total_flops())

    for case in [
        (lambda module, *x: module(*x), True, None),
        (partial(checkpoint, use_reentrant=True), False, 1),
        (partial(checkpoint, use_reentrant=False), True, 1),
        (partial(checkpoint, use_reentrant=False, context_fn=saving_everything), False, None),
    ]:
        (tensors, others), (expected_tensors, expected_others) = step(True, *case), step(False, *case)
        torch.testing.assert_close(tensors, expected_tensors, rtol=0, atol=0)
        assert others == expected_others


@on_ranks(2)
def test_dropout_does_not_hide_a_mistake():
    def masked(query, key, value):
        return attend(query, key, value, own_mask(query, key), partial(dropout, p=0.5))

    with pytest.raises(ValueError, match=WRONG):
        run(masked, SequenceLayout.contiguous(12, cp_mesh()), degree=1)


@on_ranks(2)
def test_only_the_first_call_is_probed_and_the_probe_is_short():
    mesh, lengths = cp_mesh(), []
    module = Module(lambda q, k, v, layout: lengths.append(k.shape[1]) or causal(q, k, v))
    ContextParallel(ulysses_degree=1).apply(module, mesh)
    for layout in (SequenceLayout.contiguous(1000, mesh), SequenceLayout.balanced(31, mesh, [9, 22])):
        module(*(layout.shard(tensor, 1) for tensor in whole_inputs(layout.length)), layout)
    assert lengths == [256, 256, 256, 1000, 31]


@on_ranks(2)
def test_a_first_call_for_evaluation_does_not_vouch_for_training():
    module = Module(lambda q, k, v: attend(q, k, v, own_mask(q, k)) if module.training else causal(q, k, v))
    with torch.inference_mode():
        run(module.eval(), SequenceLayout.contiguous(8, cp_mesh()), degree=1)
    with pytest.raises(ValueError, match=WRONG):
        module.train()(*whole_inputs(4))


@on_ranks(2)
def test_the_probe_compiles_nothing():
    layout, graphs = SequenceLayout.contiguous(300, cp_mesh()), []
    compiled = torch.compile(attend, backend=lambda graph, _: graphs.append(graph) or graph)
    assert_right(compiled, attend, layout)
    assert len(graphs) == 1


@on_ranks(2)
def test_a_first_call_too_short_to_tell_is_not_trusted():
    mesh = cp_mesh()
    module = Module(lambda q, k, v: attend(q, k, v, own_mask(q, k)))
    run(module, SequenceLayout.contiguous(1, mesh), degree=1)
    with pytest.raises(ValueError, match=WRONG):
        module(*whole_inputs(4))
