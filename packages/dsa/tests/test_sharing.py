"""Handoffs and the cache give the plain styles' results in every order of events, and hold nothing afterwards."""

import gc
import warnings
import weakref
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import Replicate
from torch.utils.checkpoint import checkpoint

from longshard import dsa
from tests.support.compare import assert_near
from tests.support.dsa_inputs import leaves
from tests.support.events import recorded_events
from tests.support.meshes import cp_mesh
from tests.support.ranks import on_ranks
from tests.support.styled_dsa import KEYS, Case, Layer, Wrapped

SHARING = pytest.mark.parametrize(
    "sharing", [{"overlap": True}, {"cache": True}, {"overlap": True, "cache": True}], ids="+".join
)


def setting(sharing):
    """A layer, and two batches of one shape."""
    warnings.simplefilter("error", UserWarning)
    mesh = cp_mesh()
    first, second = Case(mesh, [13]), Case(mesh, [13])
    for tensors in (second.whole, second.local):
        tensors.update(leaves({name: -0.7 * tensor for name, tensor in tensors.items()}))
    return Layer(mesh, **sharing), first, second


@SHARING
@on_ranks(2)
def test_a_second_consumer_of_the_handoffs_output(sharing):
    def query_uses_key(tensors):
        return tensors | {"query": tensors["query"] * tensors["key"].cos()}

    layer, case, _ = setting(sharing)
    case.check(layer.consume(query_uses_key(layer.produce(case.local))), query_uses_key)


@SHARING
@on_ranks(2)
def test_handoffs_that_run_ahead_or_without_gradients(sharing):
    layer, first, second = setting(sharing)
    ahead = [layer.produce(case.local) for case in (first, second)]
    layer.produce(first.local)
    with torch.no_grad():
        layer.produce(second.local)
    results = [layer.consume(tensors) for tensors in reversed(ahead)]
    first.check(results[1])
    second.check(results[0])
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            loss = layer(first.local)["loss"]
        assert_near(loss, results[1]["loss"], 0)


@SHARING
@on_ranks(2)
def test_an_exception_between_the_modules(sharing):
    layer, first, second = setting(sharing)
    for module in (layer.lightning_indexer, layer.sparse_attention, layer.sparse_indexer_loss):
        function, module.function = module.function, lambda *_, **__: 1 / 0
        with pytest.raises(ZeroDivisionError):
            layer(first.local)
        module.function = function
        second.check(layer(second.local))


def checkpointed(function, reentrant, *arguments):
    """`checkpoint` around a function from named tensors to named tensors."""

    def run(tensors):
        names = []

        def flat(*values):
            results = function(dict(zip(tensors, values, strict=True)), *arguments)
            names[:] = results
            return tuple(results.values())

        values = checkpoint(flat, *tensors.values(), use_reentrant=reentrant)
        return dict(zip(names, values, strict=True))

    return run


@SHARING
@pytest.mark.parametrize("reentrant", [False, True])
@on_ranks(2)
def test_activation_checkpointing_around_either_or_both(sharing, reentrant):
    layer, first, _ = setting(sharing)
    packed = Case(first.layout.mesh, [5, 11], balanced=True)
    around = partial(checkpointed, reentrant=reentrant)
    for wrap in (
        lambda produce, consume: lambda x: consume(around(produce)(x)),
        lambda produce, consume: lambda x: around(consume)(produce(x)),
        lambda produce, consume: lambda x: around(consume)(around(produce)(x)),
        lambda produce, consume: around(lambda x: consume(produce(x))),
    ):
        results = wrap(layer.produce, layer.consume)(first.local)
        packed.check(wrap(layer.produce, partial(layer.consume, layout=packed.layout))(packed.local))
        first.check(results)


@pytest.mark.parametrize("in_place", [False, True])
@on_ranks(2)
def test_a_key_changed_after_its_handoff_is_gathered_again_with_one_warning(in_place):
    def change(tensors):
        return tensors | {"key_rope": tensors["key_rope"] * 3}

    layer, case, _ = setting({"overlap": True})
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            tensors = layer.produce(case.local)
            if in_place:
                tensors["key_rope"] *= 3
            case.check(layer.consume(tensors if in_place else change(tensors)), change)
    assert [str(warning.message)[:8] for warning in caught] == ["key_rope"] * 2  # attention's, and the loss's


@SHARING
@on_ranks(2)
def test_identity_that_differs_by_rank(sharing):
    layer, case, _ = setting(sharing)
    warnings.simplefilter("ignore")
    for copy in (torch.clone, lambda key: key.view_as(key)):
        tensors = layer.produce(case.local)
        case.check(layer.consume(tensors | {"value": copy(tensors["key"]) if dist.get_rank() else tensors["key"]}))


@on_ranks(2)
def test_the_exchange_overlaps_with_the_work_after_the_handoff():
    layer, case, _ = setting({"overlap": True})
    with recorded_events() as events:
        tensors = layer.produce(case.local)
        layer.consume(tensors | {"query": tensors["query"].tanh()})["output"].sum().backward()
    story = [name.removeprefix("longshard::gather.") for name in events if "gather." in name or "aten::tanh" in name]
    assert story[:4] == ["start"] * 3 + ["aten::tanh"]
    assert story[-5:] == ["backward_start"] * 2 + ["aten::tanh_backward"] + ["backward_wait"] * 2


@on_ranks(2)
def test_a_handoff_may_return_a_leaf_in_a_sequence_and_be_detached():
    mesh = cp_mesh()
    warnings.simplefilter("error", UserWarning)
    key, handoff, module = Case(mesh, [6]).local["key"], Wrapped(lambda k: [k]), Wrapped(lambda q, k: k.to_local())
    dsa.AsyncDSAIndexerContextParallel().apply(module, mesh, key_handoff=handoff)
    with recorded_events() as events:
        module(key, handoff(key)[0]).sum().backward()
        assert not module(key, handoff(key)[0].detach()).requires_grad
    assert events.count("c10d::_allgather_base_") == 2
    assert (key.grad == 2).all()


@on_ranks(2)
def test_one_modules_write_to_a_gathered_key_does_not_reach_another():
    mesh, handoff = cp_mesh(), Wrapped(torch.clone)
    writer, reader = Wrapped(lambda q, k: k.to_local().mul_(2)), Wrapped(lambda q, k: k.to_local())
    for module in (writer, reader):
        dsa.AsyncDSAIndexerContextParallel().apply(module, mesh, key_handoff=handoff)
    key = handoff(torch.ones(1, 2, 1, 3))
    assert (writer(key, key).unique().item(), reader(key, key).unique().item()) == (2, 1)


def watch_gathered(layer, length):
    """Weak references to the memory of every gathered tensor that the layer's modules see."""
    seen = []

    def note(_module, args):
        whole = [t.to_local() for t in args if torch.is_tensor(t) and t.placements == (Replicate(),)]
        seen.extend((weakref.ref(t.untyped_storage()), t.numel() // length) for t in whole)

    for module in (layer.lightning_indexer, layer.sparse_attention, layer.sparse_indexer_loss):
        module.register_forward_pre_hook(note)
    return seen


@SHARING
@pytest.mark.parametrize("with_loss", [True, False])
@on_ranks(2)
def test_buffers_are_freed_without_the_garbage_collector(sharing, with_loss):
    gc.disable()
    layer, case, _ = setting(sharing)
    seen = watch_gathered(layer, 13)
    if not with_loss:
        layer.sparse_indexer_loss = Wrapped(lambda *_, **__: 0)
    tensors = layer.produce(case.local)
    results = layer.consume(tensors)
    (results["output"].sum() + results["loss"]).backward()
    if "overlap" in sharing and not with_loss:
        del tensors["key_index"]  # backward never reaches its handoff, so it goes with the tensor
    assert seen
    assert not any(storage() is not None for storage, _ in seen)
    for mode in (torch.no_grad, torch.enable_grad):
        with mode():
            layer(case.local)
        assert not any(storage() is not None for storage, _ in seen)


@pytest.mark.parametrize(("options", "values"), [({}, 1920), ({"cache": True}, 832), ({"overlap": True}, 704)], ids=str)
@on_ranks(2)
def test_gathered_values_a_token_at_full_width(options, values):
    layer, held = Layer(cp_mesh(), **options), []
    widths = {"query": 512, "query_rope": 64, "query_index": 128} | dict(zip(KEYS, (512, 64, 128), strict=True))
    tensors = {name: torch.randn(1, 3, 1, width) for name, width in widths.items()} | {"weights": torch.ones(1, 3, 1)}
    seen = watch_gathered(layer, 6)
    for module in layer.children():
        module.register_forward_pre_hook(lambda _, args: held.append(args))  # so that no address is used twice
    layer(leaves(tensors))
    assert sum({storage().data_ptr(): width for storage, width in seen}.values()) == values


@on_ranks(2)
def test_each_of_a_shared_key_and_value_gets_its_own_gradient():
    mesh = cp_mesh()
    style = dsa.DSASparseAttentionContextParallel(
        shared_replicate_cache=dsa.DSASequenceReplicateCache(), share_key_value=True, use_local_output=True
    )
    module, (key, value) = style.apply(Wrapped(lambda q, k, v: (k, v)), mesh), torch.ones(2, 1, 3, 1, 4).unbind()
    with pytest.raises(ValueError, match="declares key and value equal"):
        module(key, key, value * (1 + dist.get_rank()))
    gathered = module(key, key.requires_grad_(), value.requires_grad_())
    (gathered[0] + 5 * gathered[1]).sum().backward()
    assert gathered[0].data_ptr() == gathered[1].data_ptr()
    assert (key.grad.unique().item(), value.grad.unique().item()) == (2, 10)


@on_ranks(2)
def test_replicate_reuses_a_gather_only_for_the_same_unchanged_tensor():
    mesh, cache, key = cp_mesh(), dsa.DSASequenceReplicateCache(), torch.full((1, 2, 3), float(dist.get_rank()))

    def address(tensor):
        return (held.append(cache.replicate("key", tensor, mesh, 1)) or held[-1]).to_local().data_ptr()

    held = []
    assert cache.replicate("key", None, mesh, 1) is None
    assert address(key) == address(key.detach())
    assert held[0].placements == (Replicate(),)
    assert held[0].to_local()[0, :, 0].tolist() == [0, 0, 1, 1]
    assert address(key) != address(key.add_(1)) != address(key.clone())


@on_ranks(2)
def test_a_slot_refuses_another_kind_of_tensor_until_the_cache_is_emptied():
    mesh, cache, key = cp_mesh(), dsa.DSASequenceReplicateCache(), torch.ones(1, 2, 3)
    cache.replicate("key", key, mesh, 1)
    for other, seq_dim in ((key[..., :2], 1), (key.double(), 1), (key, 2)):
        with pytest.raises(ValueError, match="slot 'key' holds"):
            cache.replicate("key", other, mesh, seq_dim)
    cache.begin()
    assert cache.replicate("key", key, mesh, 2).shape == (1, 2, 6)
