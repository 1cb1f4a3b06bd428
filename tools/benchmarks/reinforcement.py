"""Reinforcement learning and distillation: what replay removes, and their time and memory beside TRL's."""

import os
import statistics
import tempfile
import time
from pathlib import Path
from typing import Annotated, Any

import torch
import torch.distributed as dist
import typer
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel, PrinterCallback, TrainerCallback
from transformers.utils import logging

from longshard.data import byte_tokenizer
from longshard.dtensor import init_mesh
from longshard.models import ChoiceRecorder
from longshard.train import Teacher, gather_model, load_pretrained, named_weights, parallelize, shard_batch, unshard
from longshard.train.internal import BF16

from .measure import Cost, alone, check, measure, on_ranks
from .step import build_model
from .v4 import build_v4

_NEW_TOKENS = 64
_FEW_TOKENS = 512
"""On a CPU, TRL's divergence takes many minutes for a long document."""


def replay(
    prompt: Annotated[int, typer.Option(min=1, help="The tokens of each prompt.")] = 192,
    rows: Annotated[int, typer.Option(min=1, help="The prompts.")] = 8,
    topk: Annotated[
        int, typer.Option(min=1, help="The keys, or in DeepSeek-V4 the entries, that a query selects.")
    ] = 16,
    std: Annotated[float, typer.Option(min=0, help="The standard deviation of the random weights.")] = 0.04,
) -> None:
    """Sample from small random models in bf16, and compare the log-probabilities with training's on two ranks."""
    print("| Model | Replayed | Mean difference | Largest |\n|---|---|---|---|")
    for name in ("DeepSeek-V3.2", "DeepSeek-V4"):
        for replayed, (mean, largest) in on_ranks(2, _gaps, name, prompt, rows, topk, std)[0].items():
            print(f"| {name} | {replayed} | {mean:.4f} | {largest:.3f} |", flush=True)


@torch.no_grad()
def _gaps(name: str, prompt: int, rows: int, topk: int, std: float) -> dict[str, tuple[float, float]]:
    build = build_v4 if name == "DeepSeek-V4" else build_model
    mesh, model = init_mesh(cp=2), build(index_topk=topk, initializer_range=std)
    copy: Any = gather_model(parallelize(model, mesh, stage="frozen", mp_policy=BF16))
    settings = {"max_new_tokens": _NEW_TOKENS, "min_new_tokens": _NEW_TOKENS, "do_sample": True, "use_cache": True}
    with ChoiceRecorder(copy) as recorder:
        prompts = torch.randint(3, model.config.vocab_size, (rows, prompt))
        out = copy.generate(
            prompts,
            attention_mask=torch.ones_like(prompts),
            output_logits=True,
            return_dict_in_generate=True,
            **settings,
        )
    ids, choices, gaps = out.sequences, recorder.choices(out.sequences), {}
    sampled = torch.stack(out.logits, 1).float().log_softmax(2).gather(2, ids[:, prompt:, None])[..., 0]
    for replayed, keys in {"Nothing": (), "Keys": ["selected_keys"], "Keys and experts": choices}.items():
        micro = shard_batch({"input_ids": ids, "labels": ids} | {key: choices[key] for key in keys}, mesh)
        gap = (unshard(model(**micro).log_probs, micro)[:, prompt - 1 : -1] - sampled).abs()
        gaps[replayed] = float(gap.mean()), float(gap.max())
    return gaps


def distill(
    tokens: Annotated[int, typer.Option(min=2, help="The tokens of the one document.")] = 8192,
    vocabulary: Annotated[int, typer.Option(min=256, help="The size of the vocabulary.")] = 2**17,
    hidden: Annotated[int, typer.Option(min=64, help="The width of both models, which have one layer.")] = 256,
    beta: Annotated[float, typer.Option(min=0, max=1, help="Which divergence, as in TRL.")] = 1.0,
) -> None:
    """Compare a step of distillation with one on labels, and on a short document with TRL's chunked divergence."""
    sizes, logits = (vocabulary, hidden, beta), tokens * vocabulary * 4 / 2**30
    (plain, _), (taught, _) = (alone(_distill, way, tokens, *sizes) for way in ("labels", "longshard"))
    for name, cost in (("On labels", plain), ("With a teacher", taught)):
        print(f"{name}: {cost.seconds:.1f} s, {cost.gib:.2f} GiB")
    print(f"That adds {(taught.gib - plain.gib) / logits:.3f} of the logits' {logits:.1f} GiB", flush=True)
    (ours, found), (theirs, expected) = (alone(_distill, way, _FEW_TOKENS, *sizes) for way in ("longshard", "TRL"))
    check("the two divergences differ by", abs(found / expected - 1), 1e-4)
    speed, memory = theirs.seconds / ours.seconds, theirs.gib / ours.gib
    print(f"At {_FEW_TOKENS} tokens: {speed:.1f}x as fast as TRL, in {memory:.1f}x less memory")


def _distill(way: str, tokens: int, vocabulary: int, hidden: int, beta: float) -> tuple[Cost, float]:
    from trl.kernels.chunked_divergence import ChunkedDivergenceFunction

    sizes = {"hidden_size": hidden, "intermediate_size": hidden, "num_attention_heads": hidden // 64}
    config, mesh, losses = (
        AutoConfig.for_model("llama", vocab_size=vocabulary, num_hidden_layers=1, **sizes),
        init_mesh(),
        [],
    )
    config.max_position_embeddings = tokens
    torch.manual_seed(0)
    student, teacher = (AutoModelForCausalLM.from_config(config) for _ in range(2))
    ids = torch.randint(vocabulary, (1, tokens))
    teacher.requires_grad_(False)
    for model in () if way == "TRL" else (student, teacher):
        parallelize(model, mesh, stage="base")

    def step(ids: torch.Tensor) -> None:
        student.zero_grad()
        if way == "TRL":
            own, taught = (each.model(ids, use_cache=False).last_hidden_state[0, :-1] for each in (student, teacher))
            weights = (own, student.lm_head.weight, None, taught, teacher.lm_head.weight, None)
            loss = ChunkedDivergenceFunction.apply(*weights, beta, 1.0, 1.0, None, 1.0, None, None)[0].sum()
        else:
            micro = shard_batch({"input_ids": ids, "labels": ids}, mesh)
            out = student(**micro, teacher=Teacher.of(teacher, micro, beta) if way == "longshard" else None)
            loss = out.divergence.sum() if way == "longshard" else out.loss
        loss.backward()
        losses.append(loss.item())

    step(ids[:, :16])
    student.zero_grad()
    return measure(lambda: step(ids)), losses[-1]


def grpo(
    prompt: Annotated[int, typer.Option(min=1, help="The tokens of each prompt.")] = 1024,
    answer: Annotated[int, typer.Option(min=2, help="The tokens of each of a step's 4 answers.")] = 32,
    steps: Annotated[int, typer.Option(min=1, help="The steps that are timed, after a first one.")] = 1,
) -> None:
    """Time GRPO on the benchmark model beside TRL's own trainer, with given answers and with generation."""
    os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", TRL_EXPERIMENTAL_SILENCE="1")
    with tempfile.TemporaryDirectory() as folder:
        build_model(vocab_size=8192, use_cache=True).save_pretrained(folder)
        for source, generates in (("Given answers", False), ("Generated answers", True)):
            stock, one, two = (
                on_ranks(ranks, _grpo, folder, is_ours, generates, prompt, answer, steps)[0]
                for ranks, is_ours in ((1, False), (1, True), (2, True))
            )
            print(
                f"{source}: TRL {stock:.2f} s a step; one rank {stock / one:.1f}x as fast, two {stock / two:.1f}x",
                flush=True,
            )
        seconds, gib = on_ranks(2, _stream, folder)[0]
        print(f"named_weights on two ranks: {gib / seconds:.2f} GiB/s")


def _grpo(folder: str, is_ours: bool, generates: bool, prompt: int, answer: int, steps: int) -> float:
    rank, ranks = str(dist.get_rank()), str(dist.get_world_size())
    if is_ours:  # TRL's own would wrap its model for DDP
        os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=ranks, LOCAL_WORLD_SIZE=ranks, OMP_NUM_THREADS="1")
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")  # accelerate asks, although the ranks have met
    import trl
    from datasets import Dataset

    from longshard.integrations.trl import GRPOTrainer

    def given(prompts: list[str], _trainer: object) -> dict[str, object]:
        answers = torch.randint(8192, (len(prompts), answer)).tolist()
        return {"prompt_ids": [list(each.encode()) for each in prompts], "completion_ids": answers, "logprobs": None}

    class Clock(TrainerCallback):
        def on_step_end(self, *_: object, **__: object) -> None:
            moments.append(time.perf_counter())

    logging.set_verbosity_error()
    moments: list[float] = []
    model: PreTrainedModel = (
        load_pretrained(folder, init_mesh(cp=int(ranks)), stage="frozen")
        if is_ours
        else AutoModelForCausalLM.from_pretrained(folder)
    )
    settings: dict[str, Any] = {"use_cpu": True, "bf16": False, "save_strategy": "no", "disable_tqdm": True}
    settings |= {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 4, "num_generations": 4}
    settings |= {"max_completion_length": answer, "generation_kwargs": {"min_new_tokens": answer}}
    text = bytes(torch.randint(97, 123, (prompt,), generator=torch.Generator().manual_seed(0)).tolist()).decode()
    trainer = (GRPOTrainer if is_ours else trl.GRPOTrainer)(
        model,
        lambda completion_ids, **_: [float(ids[0]) for ids in completion_ids],
        trl.GRPOConfig(str(Path(folder, "out")), max_steps=1 + steps, **settings),
        Dataset.from_dict({"prompt": [text] * (1 + steps)}),
        processing_class=byte_tokenizer(),
        callbacks=[Clock()],
        rollout_func=None if generates else given,
    )
    trainer.remove_callback(PrinterCallback)
    trainer.train()
    return statistics.median(torch.tensor(moments, dtype=torch.float64).diff().tolist())


def _stream(folder: str) -> tuple[float, float]:
    model, sizes = load_pretrained(folder, init_mesh(cp=2)), list[int]()
    seconds = min(
        measure(lambda: sizes.append(sum(t.nbytes for _, t in named_weights(model)))).seconds for _ in range(3)
    )
    return seconds, sizes[0] / 2**30
