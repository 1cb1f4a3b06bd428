"""One forward and backward of a small DeepSeek-V3.2, on one thread, in fp32."""

from functools import partial
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.deepseek_v32 import modeling_deepseek_v32

from longshard.dtensor import init_mesh
from longshard.train import parallelize, shard_batch

from .measure import Cost, measure

SHAPE = {
    "vocab_size": 256,
    "hidden_size": 512,
    "num_hidden_layers": 2,
    "first_k_dense_replace": 1,
    "intermediate_size": 1024,
    "n_routed_experts": 8,
    "moe_intermediate_size": 128,
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "q_lora_rank": 256,
    "kv_lora_rank": 128,
    "qk_nope_head_dim": 64,
    "qk_rope_head_dim": 32,
    "v_head_dim": 64,
    "index_n_heads": 8,
    "index_head_dim": 64,
    "index_topk": 256,
    "use_cache": False,
}


class Step(NamedTuple):
    first: Cost
    later_seconds: list[float]
    """The first step also pays for every page of memory that the process has not touched before."""
    gradient: np.ndarray


def expected_gradient(tokens: int) -> np.ndarray:
    """Stock's, with its slower selection that gives a tie to the earlier key. With 8 indexer heads, ties are common."""
    stable = partial(modeling_deepseek_v32.select_topk_indices, deterministic=True)
    with mock.patch.object(modeling_deepseek_v32, "select_topk_indices", stable):
        return run_step(tokens, None).gradient


def run_step(tokens: int, stage: str | None, later: int = 0) -> Step:
    """With longshard in `stage`, or with stock transformers for `None`; then `later` more."""
    torch.set_num_threads(1)
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model("deepseek_v32", **SHAPE)).train()
    input_ids = torch.randint(SHAPE["vocab_size"], (1, tokens))
    if stage:
        mesh = init_mesh(device_type="cpu")
        parallelize(model, mesh, stage=stage)

    def step(length: int) -> None:
        model.zero_grad()
        batch = {"input_ids": input_ids[:, :length], "labels": input_ids[:, :length]}
        model(**(shard_batch(batch, mesh) if stage else batch)).loss.backward()

    step(16)  # loads the code that a first step imports
    first, *others = (measure(lambda: step(tokens)) for _ in range(1 + later))
    gradients = [p.grad.full_tensor() if stage else p.grad for p in model.parameters() if p.grad is not None]
    return Step(
        first, [cost.seconds for cost in others], torch.cat([gradient.flatten() for gradient in gradients]).numpy()
    )
