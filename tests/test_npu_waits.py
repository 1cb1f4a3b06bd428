"""Whether an Ascend host would wait, on the pretend accelerator with the stand-in for the vendor's kernels."""

from functools import partial

import torch
from torch.utils._pytree import tree_map_only

from longshard import kernels
from longshard.dtensor import init_mesh
from longshard.kernels.npu import limits
from longshard.train import indexer_recall, parallelize, shard_batch
from tests.support import npu_stand_in, pretend
from tests.support.compare import relative_error, whole
from tests.support.dsa_inputs import FULL_SIZES, SCALE, leaves, sized_inputs
from tests.support.hf_models import one_process, packed, random_documents, tiny_model
from tests.support.pretend import memory


def install_stand_in():
    def run(kernel, *args, **kwargs):
        args, kwargs = tree_map_only(torch.Tensor, memory.backing, (args, kwargs))  # which refuses host tensors
        return tree_map_only(torch.Tensor, memory.to_device, kernel(*args, **kwargs))

    library = npu_stand_in.install()
    for name in npu_stand_in.KERNELS:
        library.impl(name, partial(run, getattr(torch.ops.npu, name)), "PrivateUse1")


def waits_in_attention(log):
    return [each for each in log.waits + log.pageable if each.site.startswith(("longshard.kernels", "longshard.dsa"))]


def flat(gradients):
    return torch.cat([whole(gradients[name]).cpu().flatten() for name in sorted(gradients)])


@pretend.on_ranks(2, "npu")
def test_a_models_dense_attention_runs_on_the_vendors_kernels_and_no_stage_waits():
    install_stand_in()
    mesh, documents = init_mesh(cp=2), random_documents([60, 3, 30])
    for stage in ("dense", "sparse"):
        model, half = tiny_model("glm_moe_dsa"), tiny_model("glm_moe_dsa").bfloat16()
        exact, hugging_face = (flat(one_process(each, documents, stage).gradients) for each in (model, half))
        parallelize(model, mesh, stage=stage, activation_checkpointing=True)
        batch = shard_batch(packed(documents), mesh)
        model(**batch).loss.backward()  # a backend's first use is checked, which does wait
        model.zero_grad()
        with pretend.recording() as log:
            model(**batch).loss.backward()
        assert not waits_in_attention(log)
        ours = flat({name: p.grad for name, p in model.named_parameters() if p.grad is not None})
        assert relative_error(ours, exact) <= 1.5 * relative_error(hugging_face, exact)
    assert indexer_recall(model, batch) is not None
    assert {each.backend for each in kernels.backend_choices() if each.operator.startswith("dense")} == {"npu"}


@pretend.on_ranks(1, "npu")
def test_the_vendors_sparse_kernels_wait_only_to_check_indices():
    install_stand_in()
    limits.MAX_KEYS = 1100  # the last two queries see more
    ranges = torch.tensor([[0, 1], [0, 2], [2, 5], [2, 9], [2, 1200], [2, 1201]])
    size = FULL_SIZES["deepseek"]._replace(heads=32, index_heads=8)
    x = leaves({name: each.to("npu") for name, each in sized_inputs(size, 6, 1201, torch.bfloat16).items()})
    pair, rope = (x["query"], x["key"]), (x["query_rope"], x["key_rope"])
    index, options = (x["query_index"], x["key_index"], x["weights"]), {"key_ranges": ranges, "backend": "npu"}
    for check in (False, True):
        with pretend.recording() as log:
            indices = kernels.lightning_indexer(*index, topk=1024, **options)
            given = {"scale": SCALE, "check_indices": check, **options}
            output, *stats = kernels.sparse_attention(*pair, x["key"], indices, *rope, **given)
            (output.sum() + kernels.sparse_indexer_loss(*pair, *index, indices, *stats, *rope, **given)).backward()
        assert bool(log.waits) == check
        assert not log.pageable
