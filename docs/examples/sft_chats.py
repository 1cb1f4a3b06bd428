"""Teach a converted model to answer questions about Python's built-in types, and to stop after its answer.

longshard convert --model HuggingFaceTB/SmolLM2-135M --output runs/smol-converted --topk 128
torchrun --nproc-per-node 2 docs/examples/sft_chats.py runs/smol-converted runs/smol-chat
"""

import argparse
import inspect
import random

import torch.distributed as dist
from datasets import Dataset
from transformers import AutoTokenizer
from trl import SFTConfig

from longshard.dtensor import init_mesh
from longshard.integrations.transformers import StageCallback
from longshard.integrations.trl import SFTTrainer
from longshard.models import from_pretrained
from longshard.train import load_pretrained

# The base model has no chat template. This one marks the answers, so that only they count in the loss.
CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.role == 'assistant' %}{% generation %}{{ message.content }}<|im_end|>{% endgeneration %}"
    "{% else %}{{ message.content }}<|im_end|>{% endif %}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
HELD_OUT = "str.upper"


def question(method):
    return {"role": "user", "content": f"What does {method} do?"}


def make_chats(count, turns):
    """Each answer is the first sentence of a method's docstring."""
    answers = {
        f"{kind.__name__}.{name}": " ".join(inspect.getdoc(method).split("\n\n")[0].split())
        for kind in (str, list, dict, set, int, float)
        for name, method in inspect.getmembers(kind, callable)
        if not name.startswith("_") and name not in inspect.getdoc(method).split("(")[0]
    }
    answers.pop(HELD_OUT, None)
    draw = random.Random(0).sample  # every rank must make the same data
    return [
        [
            message
            for method in draw(sorted(answers), turns)
            for message in (question(method), {"role": "assistant", "content": answers[method]})
        ]
        for _ in range(count)
    ]


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", help="the folder that `longshard convert` wrote")
parser.add_argument("output", help="a folder for the trained model")
parser.add_argument("--steps", type=int, default=30)
options = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(options.model)
tokenizer.chat_template = CHATML
mesh = init_mesh(cp=2)
trainer = SFTTrainer(
    model=load_pretrained(options.model, mesh),
    args=SFTConfig(
        options.output,
        max_steps=options.steps,
        learning_rate=5e-4,
        per_device_train_batch_size=1,
        assistant_only_loss=True,
        logging_steps=5,
        save_strategy="no",
        use_cpu=mesh.device_type == "cpu",
        bf16=mesh.device_type != "cpu",
    ),
    train_dataset=Dataset.from_dict({"messages": make_chats(options.steps, turns=10)}),
    processing_class=tokenizer,
    callbacks=[StageCallback({0: "dense", options.steps // 6: "sparse"}, learning_rates={"dense": 1e-3})],
)
trainer.train()
trainer.save_model()
dist.destroy_process_group()

if trainer.is_world_process_zero():
    model = from_pretrained(options.output)
    prompt = tokenizer.apply_chat_template([question(HELD_OUT)], add_generation_prompt=True, return_tensors="pt")
    tokens = model.generate(**prompt, max_new_tokens=60)
    print(tokenizer.decode(tokens[0]))
