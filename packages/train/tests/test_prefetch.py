"""What FSDP gathers ahead in backward."""

from contextlib import nullcontext
from unittest import mock

import pytest
import torch

from longshard.dtensor import init_mesh
from longshard.fully_shard import MixedPrecisionPolicy
from longshard.train import parallelize, set_stage, shard_batch
from tests.support.compressed_models import TWO_LAYERS, tiny_compressed_model
from tests.support.hf_models import packed, random_documents, tiny_model
from tests.support.ranks import on_ranks
from tests.support.stages import STAGES

_MARKS = "torch.distributed.fsdp._fully_shard._fsdp_param_group.record_function"
"""What FSDP tells the profiler, which itself would take many times as long."""


@pytest.mark.parametrize(("offload", "compressed"), [(False, False), (True, False), (False, True)])
@on_ranks(4)
def test_backward_gathers_each_layer_ahead_and_nothing_in_vain(offload, compressed):
    mesh, model = (
        init_mesh(cp=4),
        tiny_compressed_model(**TWO_LAYERS) if compressed else tiny_model(num_hidden_layers=2),
    )
    policy = MixedPrecisionPolicy(torch.float32)  # which gives the routers and the head weights FSDP units
    parallelize(model, mesh, ep=2, mp_policy=policy, offload_activations=offload)
    micro = shard_batch(packed(random_documents([24])), mesh)
    for stage in STAGES:
        set_stage(model, stage)
        loss = model(**micro).loss
        with mock.patch(_MARKS, side_effect=nullcontext) as marks:
            loss.backward()
        events = [call.args[0] for call in marks.call_args_list]
        started, used = (
            sorted(name.split()[1] for name in events if name.startswith(f"FSDP::{kind} ("))
            for kind in ("all_gather", "all_gather_copy_out")
        )
        assert started == used, stage
        assert any("experts" in name for name in started) == (stage != "dense"), stage
        gathered = events.index("FSDP::all_gather (model.layers.0)")
        assert gathered < events.index("FSDP::post_backward_reshard (model.layers.1)"), stage
