"""Teach a converted chat model, by GRPO, to answer with just the number that its prompt gives for a name.

longshard convert --model HuggingFaceTB/SmolLM2-135M-Instruct --output runs/chat-converted --topk 64
torchrun --nproc-per-node 2 docs/examples/grpo_lookups.py runs/chat-converted runs/chat-grpo
"""

import argparse
import random
import re

import torch.distributed as dist
from datasets import Dataset
from trl import GRPOConfig

from longshard.dtensor import init_mesh
from longshard.integrations.trl import GRPOTrainer
from longshard.train import load_pretrained

TRAINED = [
    "apple",
    "river",
    "candle",
    "garden",
    "window",
    "pencil",
    "mirror",
    "forest",
    "button",
    "ladder",
    "castle",
    "basket",
    "rocket",
    "violin",
]
HELD_OUT = [
    "anchor",
    "blanket",
    "desert",
    "engine",
    "feather",
    "hammer",
    "island",
    "jacket",
    "lemon",
    "magnet",
    "needle",
    "orange",
]


def make_prompts(names, count):
    """Each prompt is about twice as long as top-k, so the indexers must find the fact."""
    draw, rows = random.Random(0), []  # every rank must make the same data
    for _ in range(count):
        numbers = {name: str(draw.randrange(100, 1000)) for name in draw.sample(names, 8)}
        facts, asked = " ".join(f"The {name} has number {n}." for name, n in numbers.items()), draw.choice([*numbers])
        question = {"role": "user", "content": f"{facts}\nWhat number does the {asked} have?"}
        rows.append({"prompt": [question], "number": numbers[asked]})
    return Dataset.from_list(rows)


def correct(completions, number, **_):
    """Give 1 to an answer that names the right number, and no other."""
    answers = (re.findall(r"\d+", turns[0]["content"]) for turns in completions)
    return [float(found == [wanted]) for found, wanted in zip(answers, number, strict=True)]


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", help="the folder that `longshard convert` wrote")
parser.add_argument("output", help="a folder for the trained model")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--held-out", type=int, default=64, help="how many prompts to test on")
options = parser.parse_args()

mesh = init_mesh(cp=2)
trainer = GRPOTrainer(
    model=load_pretrained(options.model, mesh),
    reward_funcs=correct,
    args=GRPOConfig(
        options.output,
        max_steps=options.steps,
        learning_rate=2e-5,
        per_device_train_batch_size=16,
        num_generations=8,
        per_device_eval_batch_size=16,
        num_generations_eval=1,
        max_completion_length=12,
        logging_steps=5,
        save_strategy="no",
        activation_checkpointing=False,
        use_cpu=mesh.device_type == "cpu",
        bf16=mesh.device_type != "cpu",
    ),
    train_dataset=make_prompts(TRAINED, 2 * options.steps),
    eval_dataset=make_prompts(HELD_OUT, options.held_out),
)
before = trainer.evaluate()["eval_reward"]
trainer.train()
after = trainer.evaluate()["eval_reward"]
trainer.save_model()
if trainer.is_world_process_zero():
    print(f"Correct answers to held-out prompts: {before:.0%} before, and {after:.0%} after")
dist.destroy_process_group()
