"""DeepSeek-V4 against stock transformers, which runs one document at a time."""

import pytest
import torch

from longshard.dtensor import init_mesh
from longshard.fully_shard import MixedPrecisionPolicy
from tests.support.compressed_models import tiny_compressed_model
from tests.support.ranks import on_ranks
from tests.support.stages import check_stages
from tests.support.stock_models import random_documents

OWN_UNITS = MixedPrecisionPolicy(torch.float32)
"""As under bf16, the fp32 modules and parameters get FSDP units of their own, but the results stay exact."""


@on_ranks(3)
def test_every_stage_with_documents_shorter_than_a_group_or_a_window():
    check_stages(tiny_compressed_model(), init_mesh(cp=3), random_documents([45, 1, 3, 5, 22, 8]), refetch_keys=True)


@pytest.mark.parametrize("lengths", [[3, 2, 3], [2], [4, 1]], ids=["no entry", "no token", "one entry"])
@on_ranks(3)
def test_ranks_without_entries(lengths):
    documents = random_documents(lengths, unlabelled=0)
    check_stages(tiny_compressed_model(), init_mesh(cp=3), documents, ["dense", "sparse"], refetch_keys=True)


@pytest.mark.parametrize("reentrant", [False, True])
@on_ranks(4)
def test_checkpointing_with_split_experts_and_a_data_rank_without_entries(reentrant):
    options = {"checkpointing": {"use_reentrant": reentrant}, "ep": 2, "mp_policy": OWN_UNITS}
    check_stages(tiny_compressed_model(), init_mesh(cp=2), random_documents([41, 3, 10, 2]), **options)
