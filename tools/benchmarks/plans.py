"""Compare what `longshard plan` predicts with real runs, and measure what expert parallelism saves."""

import os
import tempfile
from pathlib import Path
from typing import Annotated, NamedTuple

import torch
import torch.distributed as dist
import typer
from peft import LoraConfig
from transformers import AutoConfig, AutoModelForCausalLM

from longshard.dtensor import init_mesh
from longshard.fully_shard import MixedPrecisionPolicy, clip_grad_norm_
from longshard.models import build_on_meta, convert, read_config, spec_of
from longshard.planning import Job, Weights, peak_memory, traffic
from longshard.train import load_pretrained, shard_batch
from longshard.train.lora.adding import add_lora
from longshard.train.options import BF16
from longshard.train.stages import Stage

from .link import bytes_sent, own_loopback
from .measure import alone, check, measure, on_ranks, peak_gib, reset_peak
from .step import SHAPE

GROUPED = {"hidden_size": 768, "num_hidden_layers": 4, "intermediate_size": 2048, "vocab_size": 32768, "head_dim": 64}
GROUPED |= {"num_attention_heads": 12, "num_key_value_heads": 4}
MODELS = {
    "llama": ("llama", GROUPED | {"tie_word_embeddings": True, "max_position_embeddings": 8192}),
    "qwen3": ("qwen3", GROUPED),
    "small": ("deepseek_v32", SHAPE),
    "experts": ("deepseek_v32", SHAPE | {"num_hidden_layers": 3, "n_routed_experts": 64, "moe_intermediate_size": 512}),
    "deep": (
        "glm_moe_dsa",
        SHAPE | {"num_hidden_layers": 6, "vocab_size": 65536, "hidden_size": 768, "v_head_dim": 96},
    ),
}


class Case(NamedTuple):
    model: str
    length: int
    ranks: int
    cp: int
    ep: int = 1
    replicas: int = 1
    stage: Stage = Stage.SPARSE
    bf16: bool = False
    checkpointed: bool = False
    refetch_keys: bool = False
    lora: bool = False

    def __str__(self) -> str:
        changed = [(name, v) for name, v in self._asdict().items() if v != self._field_defaults.get(name)]
        return " ".join(name if value is True else f"{name}={value}" for name, value in changed)


CASES = [
    Case("experts", 1024, 4, 4),
    Case("experts", 1024, 4, 4, ep=4),
    Case("experts", 2048, 4, 2, ep=2, bf16=True, checkpointed=True),
    Case("small", 12288, 2, 2),
    Case("small", 12288, 4, 4, ep=2, stage=Stage.FROZEN, bf16=True, refetch_keys=True),
    Case("small", 6144, 2, 2, stage=Stage.DENSE),
    Case("deep", 1024, 4, 2, replicas=2, bf16=True, checkpointed=True),
    Case("deep", 2048, 2, 2, bf16=True, lora=True),
    Case("llama", 2048, 2, 2, stage=Stage.BASE),
    Case("llama", 2048, 2, 2, stage=Stage.DENSE),
    Case("llama", 2048, 2, 2, bf16=True, checkpointed=True),
    Case("qwen3", 4096, 2, 2, stage=Stage.DENSE),
    Case("qwen3", 4096, 2, 2, lora=True),
]


def plans(inside: Annotated[bool, typer.Option(hidden=True)] = False) -> None:
    """Compare the plan's memory and bytes with those of real runs. It needs root, unshare and iproute2."""
    own_loopback(inside)
    # glibc must return what is freed, so that resident memory follows the tensors, as an accelerator's counters do.
    # oneDNN would keep some 300 MiB of generated code, for each number of tokens that an expert has had.
    os.environ.update(MALLOC_MMAP_THRESHOLD_="65536", ONEDNN_PRIMITIVE_CACHE_CAPACITY="32")
    with tempfile.TemporaryDirectory() as folder:
        alone(_save_models, Path(folder))
        results = []
        for case in CASES:
            job, found = _job(case, Path(folder)), on_ranks(case.ranks, _train, case, Path(folder))
            gib, added, sent, norm = max(found)
            planned = (peak_memory(job).total / 2**30, traffic(job).total / 2**20)
            results.append((gib, added, norm))
            print(
                f"{case}\n  memory {gib:.2f} GiB, plan {planned[0] / gib - 1:+.1%}; "
                f"sent {sent:.0f} MiB, plan {planned[1] / sent - 1:+.1%}",
                flush=True,
            )
    total, added, norm = (split / whole for whole, split in zip(*results[:2], strict=True))
    print(f"With ep=4, a step adds {added:.2f} of what it adds with ep=1; with weights and AdamW, {total:.2f} in all.")
    check("their gradients' norms differ by", abs(norm - 1), 1e-4)


def _save_models(folder: Path) -> None:
    for name, (model_type, shape) in MODELS.items():
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **shape))
        if "index_topk" in shape:
            model.save_pretrained(folder / name)
        else:
            model.save_pretrained(folder / f"{name}-dense")
            convert(folder / f"{name}-dense", folder / name, topk=256)


def _job(case: Case, folder: Path) -> Job:
    model = build_on_meta(read_config(folder / case.model))
    if case.lora:
        add_lora(model, LoraConfig())
    options = {name: getattr(case, name) for name in ("cp", "ep", "replicas", "lora", "checkpointed", "refetch_keys")}
    sizes = spec_of(model.config).sizes(model.config)
    weights, itemsize = Weights.of(model, case.stage), 2 if case.bf16 else 4
    return Job(sizes, weights, case.stage, case.length, case.ranks, itemsize=itemsize, device_type="cpu", **options)


def _train(case: Case, folder: Path) -> tuple[float, float, float, float]:
    """Return the second step's peak in GiB, how much of that it added, the MiB sent, and the gradient's norm."""
    mesh, sent, norms = init_mesh(cp=case.cp, dp_replicate=case.replicas, device_type="cpu"), [], []

    def train() -> tuple[float, float]:
        model = load_pretrained(
            folder / case.model,
            mesh,
            dtype=torch.bfloat16 if case.lora and case.bf16 else torch.float32,
            stage=case.stage,
            mp_policy=BF16 if case.bf16 else MixedPrecisionPolicy(),
            activation_checkpointing=case.checkpointed,
            refetch_keys=case.refetch_keys,
            ep=case.ep,
            lora=LoraConfig() if case.lora else None,
        )
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6, fused=True)
        input_ids = torch.randint(model.config.vocab_size, (1, case.length), generator=torch.Generator().manual_seed(0))

        def step() -> None:
            before = bytes_sent()
            model(**shard_batch({"input_ids": input_ids, "labels": input_ids}, mesh)).loss.backward()
            sent.append((bytes_sent() - before) / dist.get_world_size() / 2**20)
            norms.append(float(clip_grad_norm_(model.parameters(), 1.0)))
            optimizer.step()
            optimizer.zero_grad()

        step()
        added = measure(step).gib
        return peak_gib(), added

    peak, added = train()
    # What stays once the model is gone is the process's own: code, and the libraries' caches.
    return peak - reset_peak(), added, sent[-1], norms[-1]
