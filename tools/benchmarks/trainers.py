"""A step of the trainers beside a step of the manual's own loop."""

import os
import statistics
import tempfile
import time
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from transformers import PrinterCallback, TrainerCallback, TrainingArguments

from longshard.data import byte_tokenizer
from longshard.dtensor import init_mesh
from longshard.fully_shard import clip_grad_norm_
from longshard.train import parallelize, shard_microbatches

from .measure import check, on_ranks
from .step import build_model

_ACCUMULATION, _RATE = 2, 1e-4


def trainers(tokens: int = 4096, vocabulary: int = 8192, steps: int = 6) -> None:
    """Steps of `Trainer` and `SFTTrainer` in stage sparse on 2 ranks. The loop makes a step after each of theirs."""
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    for name in ("Trainer", "SFTTrainer"):
        theirs, own, differences = on_ranks(2, _take_turns, name, tokens, vocabulary, steps)[0]
        ratio = statistics.median(a / b for a, b in zip(theirs, own, strict=True))
        print(f"{name:11}{statistics.median(theirs):7.3f} s, the loop {statistics.median(own):7.3f} s: {ratio:.3f}x")
        print("The steps' losses differ by", *(f"{each:.0e}" for each in differences))
        # Rounding later changes some top-k choices, and Adam makes whole steps of that.
        check("the losses after one update differ by", differences[1], 1e-4)


class _OwnLoop(TrainerCallback):
    """Times the trainer from the end of one call to the start of the next, and a step of the loop in each call."""

    def __init__(self, model: Any, mesh: Any, ids: Tensor) -> None:
        self.model, self.mesh, self.batches = model, mesh, [{"input_ids": ids, "labels": ids}] * _ACCUMULATION
        self.optimizer = torch.optim.AdamW(model.parameters(), lr=_RATE, weight_decay=0, fused=True)
        self.moments: list[float] = []
        self.losses: list[Tensor] = []

    def on_step_end(self, *_: object, **__: object) -> None:
        self._note_moment()
        self.losses.append(torch.zeros(()))
        for micro in shard_microbatches(self.batches, self.mesh):
            (out := self.model(**micro)).loss.backward()
            self.losses[-1] += out.lm_loss.detach()
        clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()
        self._note_moment()

    def _note_moment(self) -> None:
        dist.barrier()
        self.moments.append(time.perf_counter())


def _take_turns(name: str, tokens: int, vocabulary: int, steps: int) -> tuple[list[float], list[float], list[float]]:
    rank = str(dist.get_rank())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE="2", LOCAL_WORLD_SIZE="2", OMP_NUM_THREADS="1")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")  # accelerate asks, although the ranks have met
    from datasets import Dataset
    from trl import SFTConfig

    from longshard.integrations.transformers import Trainer
    from longshard.integrations.trl import SFTTrainer

    mesh = init_mesh(cp=2, device_type="cpu")
    model, twin = (parallelize(build_model(vocab_size=vocabulary), mesh) for _ in range(2))
    ids = torch.randint(vocabulary, (1, tokens))
    rows = Dataset.from_dict(dict.fromkeys(["input_ids", "labels"], ids.tolist() * _ACCUMULATION * (steps + 1)))
    settings: dict[str, Any] = {"use_cpu": True, "bf16": False, "activation_checkpointing": False, "logging_steps": 1}
    settings |= {"per_device_train_batch_size": 1, "gradient_accumulation_steps": _ACCUMULATION, "disable_tqdm": True}
    settings |= {"num_train_epochs": 1, "learning_rate": _RATE, "lr_scheduler_type": "constant", "save_strategy": "no"}
    given = {"train_dataset": rows, "callbacks": [loop := _OwnLoop(twin, mesh, ids)]}
    with tempfile.TemporaryDirectory() as folder:
        if name == "Trainer":
            trainer = Trainer(model, TrainingArguments(folder, **settings), **given)
        else:
            args = SFTConfig(folder, max_length=None, **settings)
            trainer = SFTTrainer(model, args, processing_class=byte_tokenizer(), **given)
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    intervals = torch.tensor(loop.moments, dtype=torch.float64).diff().tolist()[1:]  # without the first steps
    pairs = zip(trainer.state.log_history[:-1], loop.losses, strict=True)
    return intervals[::2], intervals[1::2], [abs(log["loss"] - float(loss)) for log, loss in pairs]
