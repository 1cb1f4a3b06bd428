"""Users' hooks and callbacks: what they see, and losses that are made from it."""

import copy
from functools import partial

import pytest
import torch
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.utils.checkpoint import CheckpointPolicy, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

from longshard.dtensor import init_mesh
from longshard.fully_shard import MixedPrecisionPolicy
from longshard.train import parallelize, shard_batch
from tests.support.compare import assert_near, assert_same_gradients, relative_error, whole
from tests.support.hf_models import one_process, packed, random_documents, tiny_model
from tests.support.ranks import on_ranks
from tests.support.stages import share_of, use_chunks_of

LAYER = "model.layers.1"
PLACES = ["model.norm", "model.embed_tokens", LAYER, f"{LAYER}.mlp", f"{LAYER}.mlp.gate", f"{LAYER}.self_attn.q_a_proj"]
PLACES += [f"{LAYER}.self_attn"]
OWN_UNITS = MixedPrecisionPolicy(torch.float32)
"""The routers get units of their own, as in bf16, but the results stay exact."""


def hooked_losses(model, place, run, inputs=False):
    """Call `run`, and return a loss that a hook has computed for each call of a module."""
    module, losses = model.get_submodule(place), []

    def hook(_module, args, output=None):
        seen = args if inputs else output
        losses.append((seen[0] if isinstance(seen, tuple) else seen).float().sin().sum())

    handle = module.register_forward_pre_hook(hook) if inputs else module.register_forward_hook(hook)
    run()
    return handle, list(losses)


def whole_gradients(model):
    return {name: whole(torch.zeros_like(p) if p.grad is None else p.grad) for name, p in model.named_parameters()}


def gradients_from_a_hook(model, place, run, inputs=False):
    model.zero_grad()
    handle, losses = hooked_losses(model, place, run, inputs)
    with handle:  # a checkpoint recomputes the hook too
        sum(losses).backward()
    return whole_gradients(model)


def one_by_one(model, documents):
    return lambda: [model(document["input_ids"][None]) for document in documents]


@pytest.mark.filterwarnings("ignore:A module inside")
@pytest.mark.parametrize(
    ("cp", "tied", "options"),
    [
        (2, False, {"refetch_keys": True}),
        (1, True, {"activation_checkpointing": True, "mp_policy": OWN_UNITS}),
        (2, False, {"activation_checkpointing": True, "ep": 2}),
        (2, False, {"offload_activations": True}),
    ],
    ids=["plain", "checkpointed", "split experts", "chunks"],
)
@on_ranks(2)
def test_a_loss_from_a_hook_alone_has_the_gradients_of_one_process(cp, tied, options):
    mesh, documents = init_mesh(cp=cp), random_documents([19, 12])
    reference = tiny_model(tie_word_embeddings=tied)
    usual = one_process(reference, documents, "sparse")
    model = parallelize(copy.deepcopy(reference), mesh, **options)
    micro = shard_batch(packed(share_of(documents, mesh)), mesh)
    cases = [(place, False) for place in PLACES] + [(f"{LAYER}.self_attn.o_proj", True), ("model.layers.2", True)]
    for place, inputs in cases:
        expected = gradients_from_a_hook(reference, place, one_by_one(reference, documents), inputs)
        for name, gradient in gradients_from_a_hook(model, place, lambda: model(**micro), inputs).items():
            assert_near(gradient, expected[name], 2e-4, f"{name}, from {place},")
    model.zero_grad()
    model(**micro).loss.backward()
    assert_same_gradients(model, usual.gradients)


class SumOfSines(torch.autograd.Function):
    @staticmethod
    def forward(ctx, values, weight):
        ctx.save_for_backward(values, weight)
        return (values @ weight).sin().sum()

    @staticmethod
    def backward(ctx, gradient):
        values, weight = ctx.saved_tensors
        d_product = gradient * (values @ weight).cos()
        return d_product @ weight.T, values[0].T @ d_product[0]


@pytest.mark.filterwarnings("ignore:A module inside")
@pytest.mark.parametrize("checkpointed", [False, True], ids=["plain", "checkpointed"])
@on_ranks(2)
def test_a_hook_may_compute_with_the_weights_of_the_units_around_it(checkpointed):
    def gradients(model, run, loss_of):
        model.zero_grad()
        module, losses = model.get_submodule(f"{LAYER}.self_attn.o_proj"), []
        with module.register_forward_hook(lambda _module, _args, output: losses.append(loss_of(model, module, output))):
            run()
            sum(losses).backward()
        return whole_gradients(model)

    mesh, documents, reference = init_mesh(cp=2), random_documents([19, 12]), tiny_model()
    model = parallelize(copy.deepcopy(reference), mesh, activation_checkpointing=checkpointed)
    micro = shard_batch(packed(documents), mesh)
    for name, loss_of in {
        "its own weight": lambda _, module, output: (output @ module.weight).sin().sum(),
        "the final norm": lambda model, _, output: model.model.norm(output).sin().sum(),
        "an autograd function": lambda _, module, output: SumOfSines.apply(output, module.weight),
        "a weight alone": lambda _, module, output: module.weight.sum() * output.shape[1],
    }.items():
        expected = gradients(reference, one_by_one(reference, documents), loss_of)
        for parameter, gradient in gradients(model, lambda: model(**micro), loss_of).items():
            assert_near(gradient, expected[parameter], 2e-4, f"{parameter}, from {name},")


@on_ranks(2)
def test_a_loss_from_an_observer_alone_has_the_gradients_that_it_adds_to_the_models():
    def gradients(loss_of):
        model.zero_grad()
        keys = []
        loss = model(**micro, observer=lambda _queries, fetched, _selection: keys.append(fetched[0])).loss
        loss_of(loss, keys[1].sin().sum()).backward()
        return whole_gradients(model)

    model = parallelize(tiny_model(), mesh := init_mesh(cp=2))
    micro = shard_batch(packed(random_documents([31])), mesh)
    expected = gradients(lambda loss, observed: 0 * loss + observed)
    for name, gradient in gradients(lambda _, observed: observed).items():
        assert_near(gradient, expected[name], 2e-4, name)


@on_ranks(2)
def test_a_hook_on_one_rank_that_touches_an_earlier_layers_tensor_adds_no_collective():
    mesh, model, documents, seen = init_mesh(cp=2), tiny_model(), random_documents([30]), []
    expected = one_process(model, documents, "sparse")
    first, _, last = parallelize(model, mesh).model.layers
    if mesh.get_rank() == 0:
        first.mlp.register_forward_hook(lambda _module, _args, output: seen.append(output))
        last.mlp.register_forward_hook(lambda _module, _args, output: seen.append(seen[0].float() - output))
    model(**shard_batch(packed(documents), mesh)).loss.backward()
    assert_same_gradients(model, expected.gradients)


@on_ranks(2)
def test_a_loss_from_hooks_in_two_calls_is_as_near_to_fp32_in_bf16_as_in_one_process():
    mesh, documents, place = init_mesh(cp=2), random_documents([90, 120]), f"{LAYER}.post_attention_layernorm"
    model = parallelize(tiny_model().bfloat16(), mesh, activation_checkpointing=True)
    micros = [shard_batch(packed([document]), mesh) for document in documents]
    found = [gradients_from_a_hook(m, place, one_by_one(m, documents)) for m in (tiny_model(), tiny_model().bfloat16())]
    found.append(gradients_from_a_hook(model, place, lambda: [model(**micro) for micro in micros]))
    exact, theirs, ours = (torch.cat([each.flatten().float() for each in gradients.values()]) for gradients in found)
    assert relative_error(ours, exact) <= 1.5 * relative_error(theirs, exact)


@on_ranks(1)
def test_a_second_backward_from_a_hook_does_not_repeat_the_indexer_loss():
    model, outputs = parallelize(tiny_model(), mesh := init_mesh()), []
    micro = shard_batch(packed(random_documents([20])), mesh)
    _, (hooked,) = hooked_losses(model, "model.norm", lambda: outputs.append(model(**micro)))
    outputs[0].loss.backward(retain_graph=True)
    model.zero_grad()
    hooked.backward()
    assert not any(
        whole(p.grad).any() for name, p in model.named_parameters() if "indexer" in name and p.grad is not None
    )


@pytest.mark.parametrize("register", [register_module_forward_hook, register_module_forward_pre_hook])
@on_ranks(2)
def test_a_global_hook_on_one_rank_sees_all_its_tokens_with_their_graph(register):
    use_chunks_of(4)
    mesh, model, documents, seen = init_mesh(cp=2), tiny_model(), random_documents([40]), []
    expected = one_process(model, documents, "sparse")
    parallelize(model, mesh, activation_checkpointing=True, mp_policy=OWN_UNITS)
    if mesh.get_rank() == 0:
        register(lambda module, args, *_: seen.extend(args if module is model.model.layers[1].mlp else ()))
    with pytest.warns(UserWarning, match="has a hook"):
        loss = model(**shard_batch(packed(documents), mesh)).loss
    assert [(each.shape[1], each.requires_grad) for each in seen] == [(20, True)] * (mesh.get_rank() == 0)
    loss.backward()
    assert_same_gradients(model, expected.gradients)


@on_ranks(1)
def test_counting_operations_leaves_the_chunks_as_they_are():
    use_chunks_of(4)
    model, tokens = parallelize(tiny_model(), mesh := init_mesh(), activation_checkpointing=True), set()
    mlp = model.model.layers[0].mlp
    mlp.forward = lambda hidden: (tokens.add(hidden.shape[1]), type(mlp).forward(mlp, hidden))[1]
    with FlopCounterMode(display=False):
        model(**shard_batch(packed(random_documents([12])), mesh))
    assert tokens == {4}


def save_matmuls(_context, operator, *_args, **_kwargs):
    return CheckpointPolicy.MUST_SAVE if operator is torch.ops.aten.mm.default else CheckpointPolicy.PREFER_RECOMPUTE


@pytest.mark.parametrize("kind", ["plain", "reentrant", "selective"])
@on_ranks(1)
def test_callbacks_fire_once_under_a_checkpoint(kind):
    mesh, model, documents = init_mesh(), tiny_model(), random_documents([20])
    expected, selected, observed = one_process(model, documents, "sparse"), [], []
    selective = {"context_fn": partial(create_selective_checkpoint_contexts, save_matmuls)}
    model.activation_checkpointing_enable(
        {"use_reentrant": kind == "reentrant"} | (selective if kind == "selective" else {})
    )

    def observe(_queries, keys, _indices):
        rows = keys[0].flatten(0, -2)
        observed.append(rows @ rows.T)  # a checkpoint would expect this product in its recomputation too

    micro = shard_batch(packed(documents), mesh)
    out = parallelize(model, mesh)(**micro, observer=observe, on_selection=lambda layer, _: selected.append(layer))
    out.loss.backward()
    assert (selected, len(observed)) == ([0, 1, 2], 3)
    assert_same_gradients(model, expected.gradients)
