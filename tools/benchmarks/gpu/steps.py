"""One forward and backward of a model at its real widths, in every stage, beside transformers."""

import gc
from collections.abc import Callable

import torch
import typer
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel

from longshard import kernels
from longshard.dtensor import init_mesh
from longshard.models.indexer import add_indexers, has_added_indexers
from longshard.train import parallelize, set_stage, shard_batch

from .timing import print_profile, seconds

# Two layers, of which the second has experts if the model has any.
# The vocabulary is cut alike, so that the head keeps its share of a step.
_CUT = {"num_hidden_layers": 2, "first_k_dense_replace": 1, "n_routed_experts": 16, "vocab_size": 4096}
_QWEN3_8B = {"hidden_size": 4096, "intermediate_size": 12288, "num_attention_heads": 32, "num_key_value_heads": 8}
_ADDED_INDEXERS = {"added_indexers": True, "index_n_heads": 8, "index_head_dim": 128, "index_topk": 2048}
_CONFIGS = {
    "glm": ("glm_moe_dsa", _CUT),
    "deepseek": ("deepseek_v32", _CUT | {"n_group": 1, "topk_group": 1}),
    "qwen3": ("qwen3", _QWEN3_8B | _ADDED_INDEXERS | {"num_hidden_layers": 2, "vocab_size": 8192}),
}
_STAGES = ["base", "dense", "sparse", "frozen"]


def main(model: str, small: bool = False, profile: bool = False) -> None:
    """With `profile`, also print where the device's time goes in each stage at the greatest length."""
    lengths = [2304] if small else [4096, 32768]
    network, mesh = _build(model), init_mesh()
    ids = torch.randint(network.config.vocab_size, (1, lengths[-1]))
    print(f"\n{model}, two layers in bf16 on {torch.cuda.get_device_name()}")
    print(f"{'A step of':24}{'tokens':>8}{'ms':>9}{'tokens/s':>10}{'GiB':>7}{'LM loss':>9}")

    def report(name: str, tokens: int, batch: dict[str, object]) -> Callable[[], None]:
        losses = []

        def step() -> None:
            network.zero_grad()
            out = network(**batch)
            out.loss.backward()
            losses.append(out.get("lm_loss", out.loss).detach())

        network.zero_grad()
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
        idle, took = torch.cuda.memory_allocated(), seconds(step)
        added = (torch.cuda.max_memory_allocated() - idle) / 2**30
        print(f"{name:24}{tokens:8,}{1000 * took:9.1f}{tokens / took:10,.0f}{added:7.1f}{losses[-1]:9.4f}")
        return step

    if not small:
        report("transformers", lengths[0], dict.fromkeys(["input_ids", "labels"], ids[:, : lengths[0]].cuda()))
    parallelize(network, mesh)
    for tokens in lengths:
        batch = shard_batch(dict.fromkeys(["input_ids", "labels"], ids[:, :tokens]), mesh)
        for stage in _STAGES:
            set_stage(network, stage)
            step = report(f"longshard, {stage}", tokens, dict(batch))
            if profile and tokens == lengths[-1]:
                print_profile(step)
    torch.distributed.destroy_process_group()
    if others := [choice for choice in kernels.backend_choices() if choice.backend != "triton"]:
        raise SystemExit(f"These calls did not run on Triton: {others}")


def _build(model: str) -> PreTrainedModel:
    model_type, changes = _CONFIGS[model]
    config = AutoConfig.for_model(model_type, **changes, use_cache=False)
    torch.manual_seed(0)
    with torch.device("cuda"):
        network = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()
    if has_added_indexers(config):
        add_indexers(network)
    return network


if __name__ == "__main__":
    typer.run(main)
