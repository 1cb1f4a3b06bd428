"""`train` on hy_v4 and axk2."""

import shutil

import pytest
import torch

from longshard.models import from_pretrained
from tests.support.command import read_metrics, train_on_these_ranks
from tests.support.hf_models import GATED_TYPES, stored_weights, tiny_model
from tests.support.ranks import on_first_rank, on_ranks


@pytest.mark.parametrize("model_type", GATED_TYPES)
@on_ranks(2)
def test_a_run_in_bf16_resumes_to_the_same_export(tmp_path, text, model_type):
    on_first_rank(tiny_model(model_type, vocab_size=257).save_pretrained, tmp_path / "in")
    flags = {"model": tmp_path / "in", "tokenizer": "bytes", "data": text, "seq_len": 40, "cp": 2, "ep": 2}
    flags |= {"steps": 3, "dense_steps": 1, "save_every": 2, "precision": "bf16", "routing_bias_rate": 0.01}
    train_on_these_ranks(tmp_path / "whole", **flags)
    on_first_rank(shutil.copytree, tmp_path / "whole", tmp_path / "cut", ignore=shutil.ignore_patterns("*03", "model"))
    train_on_these_ranks(tmp_path / "cut", **flags)
    assert min(read_metrics(tmp_path / "whole", "indexer_loss")) > 0
    whole, resumed = (stored_weights(tmp_path / run / "model") for run in ("whole", "cut"))
    torch.testing.assert_close(resumed, whole, rtol=0, atol=0)
    exported, report = from_pretrained(tmp_path / "whole/model", output_loading_info=True)
    assert not any(report.values())
    assert exported.generate(torch.ones(1, 9, dtype=torch.long), min_new_tokens=2, max_new_tokens=2).shape == (1, 11)
