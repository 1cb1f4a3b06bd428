"""Checkpointed activations on the host, with the pretend accelerator."""

import pytest
import torch

from longshard.dtensor import init_mesh
from longshard.fully_shard import MixedPrecisionPolicy
from longshard.fully_shard.host_store import HostStore
from longshard.train import parallelize, shard_microbatches
from tests.support import pretend
from tests.support.compare import relative_error, whole
from tests.support.hf_models import one_process, packed, random_documents, tiny_model
from tests.support.stages import share_of, use_chunks_of


@pytest.mark.parametrize(("stage", "cp", "ep"), [("sparse", 1, 2), ("base", 2, 1)])
@pretend.on_ranks(2)
def test_offloaded_microbatches_have_the_gradients_of_one_process(stage, cp, ep):
    use_chunks_of(9)
    mesh, model, documents = init_mesh(cp=cp), tiny_model("glm_moe_dsa"), random_documents([30, 5, 12, 17])
    expected, policy = one_process(model, documents, stage).gradients, MixedPrecisionPolicy(torch.float32)
    parallelize(model, mesh, stage=stage, ep=ep, mp_policy=policy, offload_activations=True)
    mine = share_of(documents, mesh)
    with pretend.recording() as log:
        losses = [model(**micro).loss for micro in shard_microbatches([packed(mine[:1]), packed(mine[1:])], mesh)]
        for loss in losses:
            loss.backward()
    pretend.assert_same_collectives(log)
    assert log.pinned_peak > 0
    assert not [event for event in log.waits + log.pageable if "host_store" in event.site]
    found = {name: whole(p.grad).cpu() for name, p in model.named_parameters() if p.grad is not None}
    assert found.keys() == expected.keys()
    assert max(relative_error(found[name], expected[name]) for name in found) < 1e-3


@pretend.on_ranks(1)
def test_the_device_holds_two_layers_tensors_and_a_shared_one_moves_once():
    device, store, layers, size = init_mesh().device_type, HostStore(), 12, 4096
    first = torch.ones(size // 4, device=device, requires_grad=True)
    with pretend.recording() as log:
        hidden, shared = first, torch.full_like(first, 2.0)
        for _ in range(layers):
            with store.saving():
                hidden = (hidden * shared).clamp(min=0)  # saves one tensor of its own
        del shared
        hidden.sum().backward()
    assert log.pinned_peak == (layers + 1) * size
    assert log.peak < 9 * size
    assert not log.waits
    assert (first.grad.cpu() == 2**layers).all()
