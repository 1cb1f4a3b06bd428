import copy

import pytest
import torch
from transformers import AutoModelForCausalLM

from longshard.dtensor import init_mesh
from longshard.fully_shard import MixedPrecisionPolicy
from longshard.train import parallelize, shard_batch
from longshard.train.options import default_precision
from tests.support.compare import relative_error, whole
from tests.support.hf_models import LATENT_TYPES, TOPK, one_process, packed, random_documents, tiny_model
from tests.support.ranks import on_first_rank, on_ranks
from tests.support.stages import check_stages


def joined(gradients):
    return torch.cat([whole(gradient).flatten().float() for gradient in gradients if gradient is not None])


@pytest.mark.parametrize("model_type", LATENT_TYPES)
@pytest.mark.parametrize("stage", ["base", "dense", "sparse"])
@on_ranks(2)
def test_bf16_gradients_are_as_close_to_fp32_as_those_of_transformers(model_type, stage, tmp_path):
    # Enough tokens that the few routing and top-k choices which rounding flips average out.
    mesh, model, documents = init_mesh(cp=2), tiny_model(model_type), random_documents([90, 120, 70, 110, 100])
    on_first_rank(model.save_pretrained, tmp_path)
    reference = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.bfloat16)
    exact, theirs = (joined(one_process(m, documents, stage).gradients.values()) for m in (model, reference))
    parallelize(model, mesh, stage=stage, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    model(**shard_batch(packed(documents), mesh)).loss.backward()
    ours = joined(p.grad for p in model.parameters())
    assert relative_error(ours, exact) <= 1.5 * relative_error(theirs, exact)


@pytest.mark.parametrize("checkpointing", [None, {"use_reentrant": False}], ids=str)
@on_ranks(2)
def test_a_data_rank_with_only_short_documents_runs_the_same_collectives(checkpointing):
    # As under bf16, the indexers' head weights get an FSDP unit of their own, but the results stay exact.
    policy, documents = MixedPrecisionPolicy(torch.float32), random_documents([TOPK, 40])
    check_stages(tiny_model(), init_mesh(), documents, checkpointing=checkpointing, mp_policy=policy)


@on_ranks(2)
def test_the_bf16_loss_matches_with_short_documents_on_one_data_rank():
    mesh, model, documents = init_mesh(), tiny_model(), random_documents([TOPK, 200])
    expected = one_process(model, documents, "frozen")
    parallelize(model, mesh, stage="frozen", mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    out = model(**shard_batch(packed([documents[mesh.get_rank()]]), mesh))
    out.loss.backward()
    assert relative_error(out.lm_loss, expected.lm_loss) < 0.02


@on_ranks(1)
def test_sums_over_many_tokens_are_not_made_in_bf16():
    mesh, model = init_mesh(), tiny_model().bfloat16()
    batch = {"input_ids": torch.tensor([[1, 2, 3]] * 3000)}
    found = []
    for rows in (1, 3000):  # the mean over equal rows is one row's
        trained = parallelize(copy.deepcopy(model), mesh)
        trained(**shard_batch(dict.fromkeys(["input_ids", "labels"], batch["input_ids"][:rows]), mesh)).loss.backward()
        found.append(
            [trained.model.embed_tokens.weight.grad, trained.model.layers[0].self_attn.indexer.k_norm.weight.grad]
        )
    assert max(map(relative_error, *found)) < 0.1


def test_accelerators_compute_in_bf16_from_fp32_weights():
    cases = [("cuda", torch.float32), ("npu", torch.float32), ("cuda", torch.float16), ("cpu", torch.float32)]
    assert [default_precision(*case).param_dtype for case in cases] == [torch.bfloat16, torch.bfloat16, None, None]
