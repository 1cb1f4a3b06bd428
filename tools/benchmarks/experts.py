"""Large mixtures of experts: what a base in FP8 costs against one in bf16, and how the routers' loss balances them."""

import json
import subprocess
import sys
import tempfile
import time
from itertools import product
from pathlib import Path
from typing import Annotated

import torch
import typer
from transformers import AutoConfig, AutoModelForCausalLM

from longshard.dtensor import init_mesh
from longshard.train import export_pretrained, load_pretrained, parallelize, shard_batch

from .measure import alone, check, on_ranks, reset_peak

_SHAPE = {"vocab_size": 1024, "num_hidden_layers": 3, "num_attention_heads": 8, "num_key_value_heads": 2}
_TINY = {"vocab_size": 257, "hidden_size": 64, "num_hidden_layers": 3, "num_attention_heads": 4}
_TINY |= {"num_key_value_heads": 2, "num_experts": 16, "moe_intermediate_size": 32}
_DOCUMENT = 512
"""Short documents keep attention cheap, so that the weights' share of a step is as large as it can be."""


def quantized(
    tokens: Annotated[int, typer.Option(min=_DOCUMENT, help="The tokens on each rank.")] = 4096,
    ranks: Annotated[int, typer.Option(min=1, help="The ranks, which split the experts.")] = 2,
    experts: Annotated[int, typer.Option(min=8, help="The experts in a layer. Each token takes 8.")] = 128,
    hidden: Annotated[int, typer.Option(min=256, help="The model's width, which is twice an expert's.")] = 1024,
) -> None:
    """Compare LoRA on a base that stays in FP8 with LoRA on the same base in bf16: memory, and a step's time."""
    with tempfile.TemporaryDirectory() as folder:
        alone(_save, Path(folder), experts, hidden)
        files = sum(file.stat().st_size for file in Path(folder).glob("*.safetensors")) / 2**30
        kept, upcast = (on_ranks(ranks, _train, folder, keep, tokens) for keep in (True, False))
    check("the two losses differ by", abs(kept[0][2] / upcast[0][2] - 1), 1e-3)
    for name, results in (("in FP8", kept), ("upcast to bf16", upcast)):
        memory = sum(gib for gib, _, _ in results) / files
        print(f"The base {name}: {memory:.2f} times its {files:.2f} GiB of files, and {results[0][1]:.2f} s a step")
    print(f"A step in FP8 takes {kept[0][1] / upcast[0][1]:.2f} times as long")


def _save(folder: Path, experts: int, hidden: int) -> None:
    sizes = {"hidden_size": hidden, "moe_intermediate_size": hidden // 2, "num_experts": experts}
    config = AutoConfig.for_model("qwen3_moe", **_SHAPE, **sizes, num_experts_per_tok=8)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).requires_grad_(False)
    export_pretrained(parallelize(model, init_mesh(), stage="base"), folder, dtype="fp8")


def _train(folder: str, keep: bool, tokens: int) -> tuple[float, float, float]:
    """Return the GiB that loading has added to this rank, the seconds of the fastest step, and the loss."""
    from peft import LoraConfig

    mesh = init_mesh(cp=torch.distributed.get_world_size())
    options = {"stage": "base", "ep": mesh.size(), "lora": LoraConfig(r=16), "keep_quantized": keep}
    idle = reset_peak()
    model = load_pretrained(folder, mesh, dtype=torch.bfloat16, **options)  # type: ignore[arg-type]
    gib, seconds = reset_peak() - idle, []
    ids = torch.randint(
        1024, (mesh.size() * tokens // _DOCUMENT, _DOCUMENT), generator=torch.Generator().manual_seed(0)
    )
    for _ in range(4):
        began = time.perf_counter()
        (loss := model(**shard_batch({"input_ids": ids, "labels": ids}, mesh)).loss).backward()
        seconds.append(time.perf_counter() - began)
    return gib, min(seconds), float(loss.detach())


def balance(
    steps: Annotated[int, typer.Option(min=1, help="The steps of each run.")] = 120,
    rate: Annotated[float, typer.Option(min=0, help="The peak learning rate.")] = 6e-3,
    chosen: Annotated[int, typer.Option(min=1, max=16, help="The experts that each token takes, of a layer's 16.")] = 2,
    seed: Annotated[int, typer.Option(min=0, help="The seed of the weights and of the data's order.")] = 0,
) -> None:
    """Train a tiny qwen3_moe from scratch with several weights of the routers' loss, and count its idle experts."""
    with tempfile.TemporaryDirectory() as folder:
        torch.manual_seed(seed)
        AutoModelForCausalLM.from_config(
            AutoConfig.for_model("qwen3_moe", **_TINY, num_experts_per_tok=chosen)
        ).save_pretrained(folder)
        for weight, pooling in [(0, "pooled"), *product((0.001, 0.01, 0.1), ("pooled", "per layer"))]:
            flags: dict[str, object] = {
                "model": folder,
                "output": (run := Path(folder, f"run-{weight}-{pooling}")),
                "tokenizer": "bytes",
            }
            flags |= {"stage": "base", "steps": steps, "batch-size": 4, "base-lr": rate, "seed": seed}
            words = [f"--{name}={value}" for name, value in (flags | {"router-loss-weight": weight}).items()]
            words += ["--router-loss-per-layer"] if pooling == "per layer" else []
            subprocess.run(
                [Path(sys.executable).with_name("longshard"), "train", *words], check=True, stdout=subprocess.DEVNULL
            )
            last = json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])
            print(
                f"Weight {weight:g}, {pooling}: {last['idle_experts']} of 48 experts idle, the busiest at "
                f"{last['expert_overload']:.1f} times the mean, LM loss {last['lm_loss']:.3f}",
                flush=True,
            )
