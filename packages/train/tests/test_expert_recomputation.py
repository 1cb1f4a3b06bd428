"""Split experts in many chunks, under every kind of checkpoint."""

import re
import sys
from collections import Counter
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    apply_activation_checkpointing,
    checkpoint_wrapper,
)
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from longshard.collectives import in_backward
from longshard.dtensor import init_mesh
from longshard.fully_shard import MixedPrecisionPolicy, local_part
from longshard.models import spec_of
from longshard.moe.parallel import counts
from longshard.train import parallelize, set_stage, shard_batch, shard_microbatches
from tests.support import pretend
from tests.support.compare import assert_same_gradients
from tests.support.compiling import compile_layers
from tests.support.events import recorded_events
from tests.support.experts import limit_chunks
from tests.support.hf_models import one_process, packed, random_documents, tiny_model
from tests.support.ranks import on_ranks
from tests.support.stages import share_of, use_chunks_of

SAVING = partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default, torch.ops.aten.topk.default])
CHECKPOINTS = {
    "non-reentrant": {"use_reentrant": False},
    "reentrant": {"use_reentrant": True},
    "selective": {"use_reentrant": False, "context_fn": SAVING},
}
KINDS = [*CHECKPOINTS, "block"]
PAIRS = 20


def one_layer():
    return tiny_model(num_hidden_layers=1, first_k_dense_replace=0)


def moes(model):
    return spec_of(model.config).moes(model)


def checkpointed(model, mesh, kind, **options):
    if kind in CHECKPOINTS:
        model.activation_checkpointing_enable(CHECKPOINTS[kind])
    parallelize(model, mesh, ep=2, **options)
    if kind == "block":
        blocks = [moe.block for moe in moes(model)]
        apply_activation_checkpointing(model, check_fn=lambda module: module in blocks)
    return model


def renamed(model):
    """With the parameters' names from before any wrapping."""
    for layer in model.model.layers:
        layer.mlp = getattr(layer.mlp, "_checkpoint_wrapped_module", layer.mlp)
    return model


@pytest.mark.parametrize(("model_type", "kinds"), [("deepseek_v32", KINDS), ("qwen3_moe", ["non-reentrant"])])
@on_ranks(2)
def test_recomputation_keeps_each_forwards_routing_even_if_the_router_would_choose_otherwise(model_type, kinds):
    limit_chunks(PAIRS)
    mesh, documents = init_mesh(cp=2), random_documents([24, 24, 9])
    build = one_layer if model_type == "deepseek_v32" else partial(tiny_model, model_type, num_hidden_layers=2)
    expected = one_process(build(), documents, "sparse")

    def topk(scores, *args, real=torch.topk, **kwargs):
        in_router = sys._getframe(1).f_code.co_qualname.endswith("Router.forward")
        return real(scores, *args, **kwargs | {"largest": False} if in_router and in_backward() else kwargs)

    torch.topk = topk
    for kind in kinds:
        model = checkpointed(build(), mesh, kind)
        sum(model(**micro).loss for micro in shard_microbatches([packed([d]) for d in documents], mesh)).backward()
        assert_same_gradients(renamed(model), expected.gradients)


@on_ranks(4)
def test_backward_takes_two_trips_and_the_experts_are_gathered_and_reduced_once():
    limit_chunks(12)
    mesh = init_mesh(cp=4)
    micro = shard_batch(packed(random_documents([32])), mesh)
    for kind in [None, "non-reentrant", "reentrant"]:
        model = one_layer()
        moes(model)[0].router.e_score_correction_bias[:2] = -9  # half of the ranks get no tokens
        checkpointed(model, mesh, kind)
        with recorded_events() as forward:
            loss = model(**micro).loss
        with recorded_events() as backward:
            loss.backward()
        trips = [events.count("longshard::experts.start") for events in (forward, backward)]
        assert trips[0] == trips[1] > 4, kind
        assert [events.count("longshard::experts.count") for events in (forward, backward)] == [1, 0], kind
        assert "longshard::agree" not in forward + backward
        for events, step in ((forward, "all_gather"), (backward, "all_gather"), (backward, "post_backward_reduce")):
            assert sum(name.startswith(f"FSDP::{step} (") and name.endswith(".experts)") for name in events) == 1, kind
        if kind in CHECKPOINTS:
            set_stage(model, "dense")
            loss = model(**micro).loss
            with recorded_events() as backward:
                loss.backward()
            assert not [name for name in backward if name.startswith("longshard::experts")], kind


@pytest.mark.parametrize("reentrant", [False, True])
@on_ranks(2)
def test_an_output_that_backward_needs_is_recomputed(reentrant):
    limit_chunks(PAIRS)
    mesh, model, documents = init_mesh(cp=2), one_layer(), random_documents([30])
    for layer in model.model.layers:
        layer.mlp.register_forward_hook(lambda _block, _args, output: output.tanh())
    expected = one_process(model, documents, "sparse")
    checkpointed(model, mesh, "reentrant" if reentrant else "non-reentrant")
    loss = model(**shard_batch(packed(documents), mesh)).loss
    with recorded_events() as backward:
        loss.backward()
    assert "longshard::experts.count" not in backward
    assert_same_gradients(model, expected.gradients)


@on_ranks(2)
def test_hooks_on_one_rank_leave_the_ranks_in_step():
    limit_chunks(PAIRS)
    mesh, documents = init_mesh(cp=2), random_documents([30])
    expected, is_first = one_process(one_layer(), documents, "frozen"), mesh.get_rank() == 0
    cases = [(kind, "mlp") for kind in CHECKPOINTS] + [("reentrant", "mlp.experts"), ("layer", ""), (None, "mlp")]
    for kind, name in cases:
        model, norms = checkpointed(one_layer(), mesh, kind, stage="frozen"), []
        layer = model.model.layers[0]
        if is_first:
            layer.get_submodule(name).register_forward_hook(lambda *call, seen=norms: seen.append(call[2].norm()))
        if kind == "layer":
            model.model.layers[0] = checkpoint_wrapper(layer)
        with torch.autograd.graph.save_on_cpu() if is_first and kind is None else nullcontext():
            loss = model(**shard_batch(packed(documents), mesh)).loss
        loss.backward()
        model.model.layers[0] = layer
        assert {bool(norm.isfinite()) for norm in norms} == ({True} if is_first else set()), (kind, name)
        assert_same_gradients(model, expected.gradients)


@pytest.mark.parametrize("inner", [None, "reentrant", "non-reentrant"])
@on_ranks(2)
def test_gradients_match_under_a_reentrant_checkpoint_that_goes_on_after_the_layer(inner):
    mesh, model, documents = init_mesh(cp=2), one_layer(), random_documents([30])
    layer = model.model.layers[0]
    hook = layer.register_forward_hook(lambda _layer, _args, output: output.tanh())
    expected = one_process(model, documents, "frozen")
    hook.remove()
    checkpointed(model, mesh, inner, stage="frozen")
    inside = layer.forward
    layer.forward = lambda hidden, **kwargs: checkpoint(
        lambda hidden: inside(hidden, **kwargs).tanh(), hidden, use_reentrant=True
    )
    model(**shard_batch(packed(documents), mesh)).loss.backward()
    assert_same_gradients(model, expected.gradients)


@on_ranks(2)
def test_gradients_match_under_a_checkpoint_around_the_decoder():
    mesh, model, documents = init_mesh(cp=2), one_layer(), random_documents([20, 20, 5])
    expected = one_process(model, documents, "frozen")
    parallelize(model, mesh, stage="frozen", ep=2)
    model.model.forward = partial(checkpoint, model.model.forward, use_reentrant=False)
    sum(model(**micro).loss for micro in shard_microbatches([packed([d]) for d in documents], mesh)).backward()
    assert_same_gradients(model, expected.gradients)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [None, "non-reentrant"])
@on_ranks(2)
def test_gradients_match_in_a_compiled_layer(kind):
    limit_chunks(PAIRS)
    mesh, model, documents = init_mesh(cp=2), one_layer(), random_documents([23])
    expected = one_process(model, documents, "frozen")
    graphs_run = compile_layers(checkpointed(model, mesh, kind, stage="frozen"))
    model(**shard_batch(packed(documents), mesh)).loss.backward()
    assert graphs_run
    assert_same_gradients(model, expected.gradients)


@pytest.mark.parametrize("precision", ["policy", "autocast"])
@on_ranks(2)
def test_bf16_gradients_repeat_bit_for_bit_whether_activations_are_kept_or_not(precision):
    limit_chunks(PAIRS)
    mesh, found = init_mesh(cp=2), []
    micro = shard_batch(packed(random_documents([50])), mesh)
    for counts.KEPT_SHARE in (9, 0):
        model = one_layer()
        model.set_experts_implementation("eager" if precision == "autocast" else "grouped_mm")
        policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32) if precision == "policy" else None
        parallelize(model, mesh, stage="base", ep=2, mp_policy=policy)
        with torch.autocast("cpu", enabled=precision == "autocast"):
            loss = model(**micro).loss
        loss.backward()
        found.append([local_part(p.grad) for p in model.parameters() if p.requires_grad])
    torch.testing.assert_close(*found, rtol=0, atol=0)


@on_ranks(2)
def test_a_router_gets_the_blocks_other_arguments():
    """As a router that looks its experts up by token id does."""
    mesh, model, seen = init_mesh(cp=2), one_layer(), []
    moe = moes(parallelize(model, mesh, ep=2))[0]
    moe.block.register_forward_pre_hook(lambda _block, args: (*args, "ids"))
    moe.router.register_forward_pre_hook(lambda _router, args: seen.append(args[1]) or args[:1])
    model(**shard_batch(packed(random_documents([9])), mesh))
    assert seen == ["ids"]


@pytest.mark.parametrize("kind", ["non-reentrant", "reentrant", "offloaded chunks"])
@pretend.on_ranks(2)
def test_the_host_waits_once_in_forward_and_backward_repeats_no_trip(kind):
    """With two micro-batches of unlike sizes in flight, and a hook on the layer, which is outside its checkpoint."""
    limit_chunks(PAIRS)
    mesh, model, offloads = init_mesh(), one_layer(), kind == "offloaded chunks"
    if offloads:
        use_chunks_of(6)
    checkpointed(model, mesh, kind, stage="base", offload_activations=offloads)
    model.model.layers[0].register_forward_hook(lambda *_: None)
    batches = [packed([document]) for document in share_of(random_documents([25, 3, 7, 16]), mesh)]
    micros = shard_microbatches(batches, mesh)
    with pretend.recording() as log:
        sum(model(**micro).loss for micro in micros).backward()
    pretend.assert_same_collectives(log)
    waits = [each for each in log.waits + log.pageable if re.search("expert|moe|grouped|exchange|rows", each.site)]
    assert [(each.layer, each.backward) for each in waits] == [(0, False)] * 2
    assert not [each for each in log.collectives if each.on_host and (each.layer is not None or each.backward)]
    trips = Counter(each.backward for each in log.collectives if each.site.startswith("longshard.collectives.rows"))
    assert trips[False] == trips[True] > 4
