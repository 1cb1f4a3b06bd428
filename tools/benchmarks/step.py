"""One forward and backward of a small model, by default a DeepSeek-V3.2 with one thread on each rank."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel
from transformers.models.deepseek_v32 import modeling_deepseek_v32

from longshard.dtensor import init_mesh
from longshard.kernels import fast_cpu_products
from longshard.models import spec_of
from longshard.models.rope import keep_frequencies_exact
from longshard.train import parallelize, shard_batch

from .measure import Cost, measure, peak_gib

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


def build_model(dtype: torch.dtype = torch.float32, **changes: object) -> PreTrainedModel:
    """Build the benchmark model with these changes to its config. Every process gets the same weights."""
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model("deepseek_v32", **SHAPE | changes)).to(dtype).train()


class Setup(NamedTuple):
    """One case to measure."""

    tokens: int
    stage: str | None
    """`None` runs the model as transformers has it, without longshard."""
    dtype: torch.dtype = torch.float32
    documents: tuple[int, ...] = ()
    checkpointed: bool = False
    compiled: bool = False
    later_steps: int = 0
    threads: int = 1
    fast_matmuls: bool = False
    """Whether transformers gets the faster fp32 matmuls that longshard always uses."""
    build: Callable[[torch.dtype], PreTrainedModel] = build_model


class Step(NamedTuple):
    """The measurements and the results of one case."""

    first: Cost
    later_seconds: list[float]
    """The later steps' times. The first step also pays for the page faults of memory that is new to the process."""
    loss: float
    gradient: np.ndarray
    process_gib: float
    """The peak of all resident memory, in the last step."""


def expected_gradient(tokens: int) -> np.ndarray:
    """Return transformers' gradient, with its slower top-k that breaks ties as longshard does. Ties are common here."""
    stable = partial(modeling_deepseek_v32.select_topk_indices, deterministic=True)
    with mock.patch.object(modeling_deepseek_v32, "select_topk_indices", stable):
        return run_step(Setup(tokens, None)).gradient


def run_step(setup: Setup) -> Step:
    """Measure a case on all ranks, which form one CP group."""
    torch.set_num_threads(setup.threads)
    model, stage = setup.build(setup.dtype), setup.stage
    for rotary in spec_of(model.config).rotaries(model):
        keep_frequencies_exact(rotary, model.config)  # the cast has rounded them
    input_ids, losses = torch.randint(SHAPE["vocab_size"], (1, setup.tokens)), []
    if stage:
        mesh = init_mesh(cp=dist.get_world_size(), device_type="cpu")
        parallelize(model, mesh, stage=stage, activation_checkpointing=setup.checkpointed, compile=setup.compiled)

    def step(documents: tuple[int, ...]) -> None:
        model.zero_grad()
        batch = dict.fromkeys(["input_ids", "labels"], input_ids[:, : sum(documents)])
        if stage:
            batch = shard_batch(batch | {"cu_seq_lens_q": torch.tensor([0, *documents]).cumsum(0)}, mesh)
        with fast_cpu_products() if setup.fast_matmuls else nullcontext():
            out = model(**batch)
            out.loss.backward()
        losses.append(out.loss.item())

    step((300 if stage else 16,))  # loads the code that a first step imports, and compiles if asked to
    work = partial(step, setup.documents or (setup.tokens,))
    first, *others = (measure(work) for _ in range(1 + setup.later_steps))
    gradients = [p.grad.full_tensor() if stage else p.grad for p in model.parameters() if p.grad is not None]
    gradient = torch.cat([gradient.flatten().float() for gradient in gradients]).numpy()
    return Step(first, [cost.seconds for cost in others], losses[-1], gradient, peak_gib())
