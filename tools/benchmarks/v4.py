"""DeepSeek-V4: the bytes that a layer gathers, and a small model's step compared with transformers'."""

import numpy as np
import torch
import torch.distributed as dist
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel

from longshard.dsa import KeyPattern, context_parallel_attention
from longshard.dtensor import SequenceLayout, init_mesh
from longshard.models import spec_of
from tests.support.events import dispatched

from .keys import random_lengths
from .measure import alone, check, distance, on_ranks
from .scaling import memory_growth
from .step import SHAPE, Setup, run_step

_SHAPE = {
    "vocab_size": SHAPE["vocab_size"],
    "hidden_size": 256,
    "num_hidden_layers": 3,
    "layer_types": ["sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"],
    "mlp_layer_types": ["hash_moe", "moe", "moe"],
    "n_routed_experts": 8,
    "moe_intermediate_size": 128,
    "num_experts_per_tok": 2,
    "num_attention_heads": 4,
    "head_dim": 128,
    "q_lora_rank": 128,
    "o_groups": 2,
    "o_lora_rank": 128,
    "index_n_heads": 16,
    "index_head_dim": 32,
    "index_topk": 256,
    "use_cache": False,
}
"""The window of 128, the groups of 4 and 128, and the four residual streams are V4-Flash's."""
_REAL_KEYS = {"head_dim": 512, "index_head_dim": 128}
_FEW_QUERIES = {"hidden_size": 16, "num_attention_heads": 1, "o_groups": 1, "index_n_heads": 1, "index_topk": 16}


def v4(only: str = "bytes,stock,growth", tokens: int = 8192, ranks: int = 4) -> None:
    """Measure DeepSeek-V4's bytes gathered at 128K tokens, its step against transformers', and its memory's growth."""
    if "bytes" in only:
        _gathered_bytes(2**17, ranks)
    if "stock" in only:
        _compare_with_transformers(tokens)
    if "growth" in only:
        for stage in ("sparse", "dense"):
            check("the memory grows by", memory_growth(Setup(4096, stage, build=build_v4), 40960), 11)


def build_v4(dtype: torch.dtype = torch.float32, **changes: object) -> PreTrainedModel:
    """Build the small DeepSeek-V4 with these changes to its config. Every process gets the same weights."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model("deepseek_v4", **_SHAPE | changes))
    table = model.model.layers[0].mlp.gate.tid2eid  # which transformers leaves at zero
    table.copy_(torch.rand(len(table), model.config.n_routed_experts).argsort(1)[:, : table.shape[1]])
    return model.to(dtype).train()


def _compare_with_transformers(tokens: int) -> None:
    """Run one step of each, since transformers' takes a minute. Both times include their first page faults."""
    theirs, ours = (alone(run_step, Setup(tokens, stage, build=build_v4)) for stage in (None, "frozen"))
    for name, cost in (("transformers", theirs.first), ("longshard", ours.first)):
        print(f"{name:13}{tokens:7,} tokens {cost.seconds:7.1f} s  {cost.gib:5.2f} GiB")
    faster, smaller = np.divide(theirs.first, ours.first)
    print(f"{faster:.1f}x faster, in {smaller:.1f}x less memory")
    check("the gradients differ by", distance(ours.gradient, theirs.gradient), 1e-3)
    check("the share of transformers' time is", 1 / faster, 1 / 3)
    check("the share of transformers' memory is", 1 / smaller, 1 / 5)


def _gathered_bytes(tokens: int, ranks: int) -> None:
    print(f"{tokens:,} tokens on {ranks} ranks, with V4-Flash's keys in bf16. MiB, on the rank with the worst ratio:")
    print(f"{'':45}{'gathered':>10}{'entries and halos':>19}{'ratio':>7}")
    ratios = []
    for lengths in ([tokens], random_lengths(tokens, 12)):
        results = np.array(on_ranks(ranks, _layers_bytes, lengths)).swapaxes(0, 1) / 2**20
        for kind, by_rank in zip(_SHAPE["layer_types"], results, strict=True):
            gathered, needed = max(by_rank, key=lambda pair: pair[0] / pair[1])
            ratios.append(gathered / needed)
            print(f"{len(lengths):2} documents, {kind:31}{gathered:10.2f}{needed:19.2f}{ratios[-1]:7.2f}", flush=True)
    check("the largest ratio is", max(ratios), 1.1)


@torch.no_grad()
def _layers_bytes(lengths: list[int]) -> list[tuple[int, int]]:
    """Return, for each layer's forward, the bytes that its collectives fill on this rank, and the bytes needed."""
    model = build_v4(torch.bfloat16, **_REAL_KEYS, **_FEW_QUERIES)
    mesh = init_mesh(cp=dist.get_world_size(), device_type="cpu")
    layout, spec = SequenceLayout.balanced(sum(lengths), mesh["cp"], lengths), spec_of(model.config)
    hidden, positions = torch.randn(1, len(layout.positions), 16).bfloat16(), layout.key_ranges.diff().T - 1
    angles = {kind: spec.rotary(model)(hidden, positions, kind) for kind in ("main", "compress")}
    runs, results = len(layout.assignment.runs[dist.get_rank()]), []
    for layer in spec.layers(model):
        steps, selects = spec.attention(layer.attention, hidden, angles), layer.indexer is not None
        with dispatched("c10d") as calls:
            context_parallel_attention(steps, layout, pattern=layer.pattern, topk=16 if selects else None)
        needed = 2 * _values_needed(layer.pattern, lengths, runs, selects)
        results.append((sum(arguments[0].nbytes for _, arguments in calls), needed))
    return results


def _values_needed(pattern: KeyPattern, lengths: list[int], runs: int, selects: bool) -> int:
    """Count the values of all entries, and of the halo: the rows before each run of a rank's tokens that it needs."""
    key = _REAL_KEYS["head_dim"]
    entry = key + selects * _REAL_KEYS["index_head_dim"]
    pooled_row = 2 * (1 + pattern.overlap) * entry  # values and gates, for each entry that pools the token
    halo = (pattern.window - 1) * key + max(0, pattern.span - 1) * pooled_row
    return sum(map(pattern.entries, lengths)) * entry + runs * halo
