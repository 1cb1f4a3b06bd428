"""Linear attention on real ranks, against one process that takes one document at a time."""

from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.nn.functional import conv1d, pad
from torch.utils.checkpoint import checkpoint

from longshard.dsa import start_convolution, start_delta_rule
from longshard.dsa.recurrence import convolution, delta_rule, summaries
from longshard.dtensor import Assignment, SequenceLayout, UserError, init_mesh
from longshard.kernels import delta_rule as on_one_device
from tests.support.compare import assert_near, relative_error
from tests.support.delta_inputs import delta_inputs, noise_like, with_gradients
from tests.support.ranks import on_ranks


def layouts(mesh):
    def owned_by(owners, documents):
        sizes = tuple(owners.bincount(minlength=mesh.size()).tolist())
        return SequenceLayout(Assignment(owners.argsort(stable=True), sizes, tuple(documents)), mesh)

    torch.manual_seed(0)
    runs = torch.randint(mesh.size(), (90,)).repeat_interleave(torch.tensor([1, 1, 2, 5, 23])[torch.randint(5, (90,))])
    return {
        "one document": SequenceLayout.balanced(150, mesh),
        "packed": SequenceLayout.balanced(213, mesh, [70, 1, 2, 131, 9]),
        "contiguous": SequenceLayout.contiguous(100, mesh, [5, 80, 6, 9]),
        "no document is cut": SequenceLayout.contiguous(10 * mesh.size(), mesh, [4, 6] * mesh.size()),
        "random runs": owned_by(runs[:160], [90, 3, 1, 66]),
        "every token a piece": owned_by(torch.arange(16) % mesh.size(), [9, 7]),
        "a rank without tokens": owned_by(torch.tensor([0, 0, 1, 0, 1]), [5]),
        "a rank with only whole documents": owned_by(torch.tensor([0, 1, 1, 2, 2, 2]), [3, 3]),
        "one token": SequenceLayout.balanced(1, mesh),
    }


def errors(layout, in_one_process, on_this_rank, tokens, weights=None):
    """Compare the output and each gradient, with the ranks' parts put together."""
    weights = weights or {}
    expected = with_gradients(in_one_process, {name: each.double() for name, each in (tokens | weights).items()})
    leaves = {name: layout.shard(each, 1) for name, each in tokens.items()} | weights
    leaves = {name: each.detach().requires_grad_() for name, each in leaves.items()}
    output = on_this_rank(**leaves)
    d_output = layout.shard(noise_like(expected["output"]), 1).to(output.dtype)
    gradients = torch.autograd.grad(output, [*leaves.values()], d_output)
    found = {}
    for name, own in {"output": output.detach(), **dict(zip(leaves, gradients, strict=True))}.items():
        total = own.double()
        if name not in weights:
            total = torch.zeros_like(expected[name]).index_copy(1, layout.positions, total)
        dist.all_reduce(total)
        found[name] = relative_error(total, expected[name]) if expected[name].any() else float(total.abs().max())
    return found


def delta_errors(layout, run=start_delta_rule, **options):
    definition = partial(on_one_device, lengths=layout.assignment.documents, backend="reference")
    inputs = delta_inputs(2, layout.length, key_heads=1, heads=2, **options)
    return errors(layout, definition, lambda **own: run(**own, layout=layout).wait(), inputs)


def convolution_errors(layout, width=4, dilation=1, dtype=torch.float32):
    def definition(hidden, weight):
        documents = (pad(each.mT, ((width - 1) * dilation, 0)) for each in hidden.split(layout.assignment.documents, 1))
        return torch.cat([conv1d(each, weight[:, None], dilation=dilation, groups=5).mT for each in documents], 1), None

    torch.manual_seed(0)
    hidden, weight = torch.randn(2, layout.length, 5).to(dtype), torch.randn(5, width).to(dtype)
    run = partial(start_convolution, layout=layout, dilation=dilation)
    return errors(layout, definition, lambda **own: run(**own).wait(), {"hidden": hidden}, {"weight": weight})


@on_ranks(3)
def test_the_delta_rule_has_the_gradients_of_one_process_under_any_layout():
    """With two heads, the third rank follows none."""
    for name, layout in layouts(init_mesh(cp=3)["cp"]).items():
        for by_channel in (False, True):
            found = delta_errors(layout, by_channel=by_channel)
            assert max(found.values()) < 1e-5, (name, by_channel, found)


@on_ranks(3)
def test_the_convolution_has_the_gradients_of_one_process_under_any_layout():
    for name, layout in layouts(init_mesh(cp=3)["cp"]).items():
        for width, dilation in [(4, 1), (4, 3), (1, 1)]:
            found = convolution_errors(layout, width, dilation)
            assert max(found.values()) < 1e-5, (name, width, dilation, found)


@on_ranks(2)
def test_bf16_under_autocast_is_about_as_near_as_rounding_allows():
    layout = SequenceLayout.balanced(400, init_mesh(cp=2)["cp"], [390, 10])
    with torch.autocast("cpu"):
        found = delta_errors(layout, by_channel=False, dtype=torch.bfloat16, rate=0.002)
        found |= {
            f"convolution's {name}": each for name, each in convolution_errors(layout, dtype=torch.bfloat16).items()
        }
    assert max(found.values()) < 2**-7, found


@on_ranks(3)
def test_the_comparison_sees_a_missing_halo_state_or_transition():
    layout = SequenceLayout.balanced(60, init_mesh(cp=3)["cp"])
    faults = {
        "state": mock.patch.object(delta_rule, "add_state", lambda output, reads, state: output + 0 * state.sum()),
        "transition": mock.patch.object(summaries, "advance", lambda state, added, transition: added),
    }
    for name, fault in faults.items():
        with fault:
            assert min(delta_errors(layout, by_channel=False).values()) > 1e-2, name
    fetch = convolution.start_fetch
    with mock.patch.object(convolution, "start_fetch", lambda tensors, *rest: fetch([0 * tensors[0]], *rest)):
        assert min(convolution_errors(layout).values()) > 1e-2


@on_ranks(2)
def test_a_layer_trains_under_a_checkpoint_after_inference_and_with_only_its_query_trained():
    def layer(hidden):
        query = start_convolution(hidden, weight, layout).wait()[:, :, None]
        return start_delta_rule(**own | {"query": query}, layout=layout, backend="torch").wait()

    layout = SequenceLayout.balanced(41, init_mesh(cp=2)["cp"], [37, 4])
    own = {name: layout.shard(each, 1) for name, each in delta_inputs(1, 41, by_channel=False, key_heads=1).items()}
    hidden, weight = own["query"][:, :, 0].clone().requires_grad_(), torch.ones(12, 4)
    with torch.inference_mode():
        inferred = layer(hidden)
    outputs = layer(hidden), checkpoint(layer, hidden, use_reentrant=False)
    plain, checkpointed = (torch.autograd.grad(each.square().sum(), hidden)[0] for each in outputs)
    assert_near(inferred, outputs[0].detach(), 1e-6)
    assert plain.any()
    assert torch.equal(plain, checkpointed)


@on_ranks(3)
def test_a_checkpoint_that_ends_with_the_wait_repeats_the_exchanges_on_every_rank():
    def checkpointed(layout, **own):
        output = checkpoint(lambda: start_delta_rule(**own, layout=layout).wait(), use_reentrant=False)
        return SimpleNamespace(wait=lambda: output)

    for name, layout in layouts(init_mesh(cp=3)["cp"]).items():
        found = delta_errors(layout, checkpointed, by_channel=False)
        assert max(found.values()) < 1e-5, (name, found)
        hidden = layout.shard(torch.ones(1, layout.length, 2), 1).requires_grad_()
        convolve = partial(start_convolution, hidden, torch.ones(2, 4), layout)
        outputs = convolve().wait(), checkpoint(lambda start: start().wait(), convolve, use_reentrant=False)
        assert torch.equal(*(torch.autograd.grad(each.sum(), hidden)[0] for each in outputs)), name


@on_ranks(2)
def test_nothing_is_sent_if_no_document_is_cut():
    layout = SequenceLayout.contiguous(12, init_mesh(cp=2)["cp"], [6, 2, 4])
    if dist.get_rank() == 1:  # the other rank takes no part
        own = {name: each.requires_grad_() for name, each in delta_inputs(1, 6, by_channel=True).items()}
        output = start_delta_rule(**own, layout=layout).wait()
        start_convolution(output.flatten(2), torch.ones(80, 4), layout).wait().sum().backward()
        assert own["key"].grad.any()


@pytest.mark.parametrize("ranks", [8, 64])
def test_a_rank_of_qwen3_5_27b_receives_at_most_24_mib_in_forward(ranks):
    assignment, (heads, width, channels) = Assignment.balanced(16384 * ranks, ranks), (48, 128, 10240)
    routes, halos = (
        summaries.StateRoutes(assignment, heads),
        convolution._edges(assignment, 0, 3, torch.device("cpu")).plan,
    )
    for rank in range(ranks):
        summary_rows, state_rows = (sum(splits(rank)[1]) for splits in (routes.summary_splits, routes.state_splits))
        received = 4 * width * width * (2 * summary_rows + state_rows) + 2 * channels * halos.sizes[rank]
        assert 0 < received <= 24 * 2**20
    assert not halos.takes_all_gather(8)


@on_ranks(1)
def test_wrong_arguments_are_named():
    layout, own = SequenceLayout.contiguous(8, init_mesh()["cp"]), delta_inputs(1, 8, by_channel=False)
    with pytest.raises(UserError, match="beta must have 3 dimensions, with this rank's 8 tokens"):
        start_delta_rule(**own | {"beta": own["beta"][:, :4]}, layout=layout)
    with pytest.raises(UserError, match=r"weight must be \[4, width\], not \[4, 1, 4\]"):
        start_convolution(own["beta"], torch.ones(4, 1, 4), layout)
    with pytest.raises(UserError, match="dilation must be at least 1"):
        start_convolution(own["beta"], torch.ones(4, 4), layout, dilation=0)
