"""Distill a sparse model from a teacher with dense attention, on text that you have.

torchrun --nproc-per-node 2 docs/examples/distill_text.py runs/smol/model manual/train.jsonl runs/smol-distilled
"""

import argparse

import torch
import torch.distributed as dist
from datasets import load_dataset
from transformers import AutoTokenizer

from longshard.dtensor import init_mesh
from longshard.train import Teacher, clip_gradients, export_pretrained, load_pretrained, shard_batch

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", help="a model with trained indexers")
parser.add_argument("data", help="a JSON Lines file with the column `text`")
parser.add_argument("output", help="a new folder for the distilled model")
parser.add_argument("--teacher", help="a model with the same vocabulary; by default the model itself, as it is now")
parser.add_argument("--seq-len", type=int, default=4096)
parser.add_argument("--steps", type=int, default=8)
parser.add_argument("--lr", type=float, default=2e-5)
options = parser.parse_args()

texts = load_dataset("json", data_files=options.data, split="train")["text"]
ids = torch.tensor(AutoTokenizer.from_pretrained(options.model)("\n\n".join(texts), verbose=False).input_ids)
rows = ids.unfold(0, options.seq_len, options.seq_len)

mesh = init_mesh(cp=2)
student = load_pretrained(options.model, mesh, stage="sparse")
teacher = load_pretrained(options.teacher or options.model, mesh, stage="base", trainable=False)
optimizer = torch.optim.AdamW(student.parameters(), options.lr, weight_decay=0)
schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, options.steps)
for step in range(options.steps):
    row = rows[step % len(rows)][None]
    micro = shard_batch({"input_ids": row, "labels": row}, mesh)
    out = student(**micro, teacher=Teacher.of(teacher, micro))
    divergence = out.divergence.sum() / row.numel()  # this rank's share; the ranks' gradients are added up
    (divergence + out.indexer_loss).backward()
    clip_gradients(student, 1.0)
    optimizer.step()
    schedule.step()
    optimizer.zero_grad()
    dist.all_reduce(divergence := divergence.detach())
    if dist.get_rank() == 0:
        print(f"step {step + 1}  divergence {divergence:.4f}", flush=True)
export_pretrained(student, options.output)
dist.destroy_process_group()
