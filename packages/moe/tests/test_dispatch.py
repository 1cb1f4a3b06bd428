"""Tokens on their way to experts and back, against the same sum in one process."""

from itertools import pairwise

import pytest
import torch
import torch.distributed as dist

from longshard.moe.parallel import counts
from longshard.moe.parallel.dispatch import Dispatch
from longshard.moe.parallel.routing import Routing
from tests.support.events import recorded_events
from tests.support.experts import limit_chunks
from tests.support.ranks import on_ranks

OWN, WIDTH = 3, 4


class Scaling:
    """An expert scales the sine of a token."""

    def __init__(self, scales):
        self.scales, self.calls = scales.clone().requires_grad_(), []

    def parameters(self):
        return [self.scales]

    def __call__(self, tokens, experts, weights, sizes, *, backward_only):
        assert experts.bincount(minlength=len(self.scales)).tolist() == sizes
        self.calls.append((len(tokens), backward_only))
        return tokens.sin() * self.scales.float()[experts].to(tokens.dtype) * weights[:, None]


def run(experts, tokens, chosen, weights, keep=True):
    routing = Routing(chosen, OWN, WIDTH, dist.group.WORLD)
    dispatch = Dispatch(routing, experts)
    output = dispatch.attach(dispatch.connect(tokens, weights, send=True))
    dispatch.compute(output, keep=keep)
    return output, routing


def choices(kind, tokens, experts):
    if kind == "repeats":
        return torch.randint(experts, (tokens, 3))
    return torch.rand(tokens, OWN if kind == "one rank" else experts).argsort(1)[:, :3]


@on_ranks(3)
def test_any_routing_equals_one_process_within_the_limit():
    limit_chunks(40)
    rank = dist.get_rank()
    for kind, keep in [(kind, keep) for kind in ("even", "one rank", "repeats") for keep in (False, True)]:
        torch.manual_seed(0)
        scales, sizes = torch.randn(3 * OWN, WIDTH, requires_grad=True), [150, 0, 61]
        tokens, weights = (torch.randn(sum(sizes), width, requires_grad=True) for width in (WIDTH, 3))
        chosen, d_output = choices(kind, sum(sizes), 3 * OWN), torch.randn(sum(sizes), WIDTH)
        expected = (tokens.sin()[:, None] * scales[chosen] * weights[..., None]).sum(1)
        wanted = torch.autograd.grad(expected, [tokens, weights, scales], d_output)

        experts = Scaling(scales.detach().chunk(3)[rank])
        *inputs, d_output, expected = (
            each.split(sizes)[rank] for each in (tokens, chosen, weights, d_output, expected)
        )
        output, routing = run(experts, *inputs, keep)
        torch.testing.assert_close(output, expected)
        kept = sum(len(graph.tokens) for graph in routing.graphs.values() if graph)
        assert (bool(routing.graphs), kept <= counts.KEPT_SHARE * 3 * max(sizes)) == (keep, True)
        for _ in range(2):  # the second finds nothing kept
            found = torch.autograd.grad(output, [inputs[0], inputs[2], experts.scales], d_output, retain_graph=True)
            torch.testing.assert_close(found[:2], [each.split(sizes)[rank] for each in wanted[:2]])
            torch.testing.assert_close(found[2], wanted[2].chunk(3)[rank])
        assert all(pairs <= 40 for pairs, _ in experts.calls)
        owners = [len(set(row)) for row in (inputs[1] // OWN).tolist()]
        assert sum(sum(chunk.sent) for chunk in routing.chunks) == sum(owners), "a token goes to a rank once"


@on_ranks(2)
def test_each_chunk_computes_while_its_neighbours_travel():
    limit_chunks(100)
    tokens, weights = torch.randn(128, WIDTH, requires_grad=True), torch.rand(128, 3)
    with recorded_events() as forward:
        output, routing = run(Scaling(torch.ones(OWN, WIDTH)), tokens, choices("even", 128, 2 * OWN), weights)
    with recorded_events() as backward:
        output.sum().backward()
    assert len(routing.chunks) > 3
    for events, compute in ((forward, "aten::sin"), (backward, "aten::cos")):
        in_flight = [
            events[:end].count("longshard::experts.start") - events[:end].count("longshard::experts.wait")
            for end, name in enumerate(events)
            if name == compute
        ]
        assert in_flight == [1, *[2] * (len(routing.chunks) - 2), 1]


@on_ranks(2)
def test_bf16_is_summed_in_fp32():
    """In bf16, 256 + 1 is 256."""
    limit_chunks(6)
    tokens, chosen = torch.full((128, WIDTH), torch.pi / 2).bfloat16(), torch.arange(3).expand(128, 3)
    experts = Scaling(torch.ones(OWN, WIDTH).bfloat16())
    output, routing = run(experts, tokens, chosen, torch.tensor([256.0, 1, 1]).bfloat16().expand(128, 3))
    assert (output == 258).all()
    output.backward(torch.ones_like(output).index_fill(0, torch.tensor(0), 512))
    assert len(routing.chunks) == 128
    assert (experts.scales.grad[1] == (0 if dist.get_rank() else 1280)).all()  # 2 * (512 + 127), rounded once


@pytest.mark.parametrize(
    ("loads", "sizes"), [([0, 0], [2]), ([2, 2, 0, 1, 3], [3, 2]), ([0, 9, 0, 9, 1], [3, 1, 1])], ids=str
)
def test_chunks_are_filled_and_none_is_empty(loads, sizes):
    cuts = counts._cuts([0, *torch.tensor(loads).cumsum(0).tolist()], 4)
    assert [stop - start for start, stop in pairwise(cuts)] == sizes


@pytest.mark.parametrize(
    ("tokens", "own_experts", "pairs"), [(512, 1, 4681), (16384, 1, 16384), (2**20, 1, 18724), (16384, 32, 32768)]
)
def test_the_size_of_a_chunk_on_an_accelerator(tokens, own_experts, pairs):
    assert counts.chunk_pairs(8 * tokens, own_experts, 7168, on_cpu=False) == pairs
