"""Simulate one rank of a full-size run on the tests' pretend accelerator, and compare it with `longshard plan`."""

import sys
from typing import Annotated, Any

import typer

from longshard.planning import USABLE, host_memory, peak_memory, traffic
from longshard.train.stages import Stage

_GIB = 2**30
_TOLERANCE = 0.05
_LONG = "32K tokens a rank, offloaded"
_OFFLOADED: dict[str, Any] = {"tokens": 32768, "options": (("offload_activations", True),)}
_V4: dict[str, Any] = {"model": "deepseek_v4", "ranks": 128, "ep": 32}
_QUANTIZED: dict[str, Any] = {"lora": 16, "quantized": True}
_QWEN_LINEAR = {"linear_num_value_heads": 48, "num_attention_heads": 24}
_QWEN_27B = _QWEN_LINEAR | {"num_hidden_layers": 64, "hidden_size": 5120, "intermediate_size": 17408}
_POOLS = {"index_topk": 2048, "index_n_heads": 4, "index_head_dim": 128, "index_pool_size": 4, "added_indexers": True}
_FLASH_NEXT = _QWEN_LINEAR | {
    "num_hidden_layers": 48,
    "hidden_size": 2560,
    "partial_rotary_factor": 0.25,
    "eos_token_id": 0,
    "moe_intermediate_size": 640,
    "shared_expert_intermediate_size": 640,
    "ple_layer_ids": [2],
    "indexer_n_heads": 4,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 128,
    "indexer_budget": 2048,
    "indexer_compress_ratio": 4,
}
HYBRIDS: dict[str, dict[str, Any]] = {
    "Qwen3.5-27B": {"model": "qwen3_5_text", "stage": "base", "ep": 1, "changes": _QWEN_27B},
    "Qwen3.5-27B, converted": {"model": "qwen3_5_text", "ep": 1, "changes": _QWEN_27B | _POOLS},
    "Qwen3.5-35B-A3B": {"model": "qwen3_5_moe_text", "stage": "base", "ep": 8},
    "Kimi-Linear": {"model": "kimi_linear", "stage": "base", "ep": 8},
    "Qwen3.8-Flash-Next": {"model": "qwen4_exp_text", "ep": 8, "changes": _FLASH_NEXT},
    "GLM-5.3-Flash": {"model": "glm5_next_text", "ep": 32, "changes": {"index_kpool": 4}},
}
"""The sizes of the released hybrids, as changes to transformers' default configs."""
_HYBRID_LENGTHS = {"128K": {"ranks": 128}, "1M": {"ranks": 128, "cp": 64}}
CASES: dict[str, dict[str, Any]] = {
    **{f"{stage}, ep={ep}": {"stage": stage.value, "ep": ep} for ep in (256, 32, 8) for stage in Stage},
    "LoRA": {"lora": 16},
    "one expert at 4 times the mean": {"popular": 4},
    "documents of 8K": {"documents": 16},
    _LONG: _OFFLOADED,
    "GLM-5": {"model": "glm_moe_dsa"},
    "DeepSeek-V4-Flash": _V4,
    "DeepSeek-V4-Flash, dense": _V4 | {"stage": "dense"},
    "DeepSeek-V4-Flash, 32K tokens a rank, offloaded": _V4 | _OFFLOADED,
    "LoRA in FP4, DeepSeek-V4-Flash on 8": _V4 | _QUANTIZED | {"ranks": 8, "ep": 8},
    "LoRA in FP4, DeepSeek-V4-Flash on 4, offloaded": _V4 | _QUANTIZED | _OFFLOADED | {"ranks": 4, "cp": 4, "ep": 4},
    "LoRA in FP8, DeepSeek-V3.2 on 16": _QUANTIZED | {"ranks": 16, "cp": 16, "ep": 16, "tokens": 8192},
    "Ascend": {"device_type": "npu"},
    "Ascend, GLM-5, dense, documents of 8K": {
        "device_type": "npu",
        "model": "glm_moe_dsa",
        "stage": "dense",
        "documents": 16,
    },
    **{f"{name}, {length}": run | mesh for name, run in HYBRIDS.items() for length, mesh in _HYBRID_LENGTHS.items()},
}
"""How each differs from DeepSeek-V3.2 in stage sparse on 256 ranks: ep=256, cp=8, 16K tokens a rank, checkpointed."""


def cluster(
    layers: Annotated[int, typer.Option(min=0, help="Fewer layers, for a quicker run; 0 for all.")] = 0,
    only: Annotated[str, typer.Option(help="Run the cases that have this in their name.")] = "",
) -> None:
    """Count a full-size step's memory, bytes sent and host waits. It computes only shapes, and measures no time."""
    if not (names := [name for name in CASES if only in name]):
        raise typer.BadParameter(f"No case has this in its name. They are: {'; '.join(CASES)}.", param_hint="--only")
    if misses := [f"{name}: {miss}" for name in names for miss in _misses(name, layers)]:
        sys.exit("\n".join(["Missed:", *misses]))
    print("Every case meets its targets.")


def _misses(name: str, layers: int) -> list[str]:
    """Simulate a case, print its counts, and return the targets that it misses."""
    from tests.support.pretend.full_size import Run, simulate

    run = Run(layers=layers, **CASES[name])
    log, job = simulate(run), run.job()
    sent, stalls = log.sent(), log.stalls()
    errors = {"peak": peak_memory(job).total / log.peak - 1, "traffic": traffic(job).total / sent - 1}
    print(
        f"{name}\n  peak {log.peak / _GIB:.1f} GiB, plan {errors['peak']:+.1%}; "
        f"sent {sent / _GIB:.0f} GiB, plan {errors['traffic']:+.1%}\n"
        f"  host collectives inside layers {stalls.host_collectives}, host waits in a layer's forward "
        f"{stalls.waits_in_a_layer}, in all of backward {stalls.waits_in_backward}; "
        f"{len(log.pageable)} pageable copies, {log.launches.total():,} launches",
        flush=True,
    )
    if job.offloads_activations:
        errors["pinned memory"] = (
            host_memory(job).activations / min(job.devices, job.devices_per_machine) / log.pinned_peak - 1
        )
        print(f"  pinned {log.pinned_peak / _GIB:.1f} GiB, plan {errors['pinned memory']:+.1%}", flush=True)
    if run.popular != 1:
        del errors["traffic"]  # the plan is for the mean rank, and this rank returns its popular expert's results
    targets = {f"the plan's {kind} is off by {error:+.1%}": abs(error) <= _TOLERANCE for kind, error in errors.items()}
    targets |= {
        "a layer has a collective between the hosts": stalls.host_collectives == 0,
        "the host waits more than once in a layer": stalls.waits_in_a_layer <= 1,
        "the host waits in backward": stalls.waits_in_backward == 0,
        f"it does not fit in {USABLE:.0%} of 80 GiB": not (name == _LONG or run.quantized)
        or log.peak <= USABLE * 80 * _GIB,
    }
    return [miss for miss, met in targets.items() if not met]
