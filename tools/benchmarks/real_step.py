"""Compare a real grouped-query model's step with top-k attention with its dense step in transformers."""

import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

from longshard.dtensor import init_mesh
from longshard.models.converting import convert
from longshard.train import load_pretrained, shard_batch

from .measure import Cost, alone, check, measure


def real_step(model: str = "HuggingFaceTB/SmolLM2-135M", tokens: int = 8192, topk: int = 256) -> None:
    """Download and convert a dense model. Compare a step in stage sparse with transformers' dense one, in fp32."""
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary, "converted")
        convert(model, folder, topk=topk)
        (theirs, their_loss), (ours, our_loss) = (
            alone(_steps, folder, tokens, topk, stage) for stage in (None, "sparse")
        )
    print(f"{'':15}{'first step':>12}{'second step':>13}{'peak memory':>14}")
    rows = [torch.tensor([first.seconds, second.seconds, first.gib]) for first, second in (theirs, ours)]
    for name, row in zip(("transformers", "longshard"), rows, strict=True):
        print("{:15}{:10.1f} s{:11.1f} s{:10.2f} GiB".format(name, *row))
    print("{:>15}{:10.2f} x{:11.2f} x{:10.2f} x".format("ratio", *rows[0] / rows[1]))
    check("on as many tokens as top-k, the losses differ by", abs(our_loss / their_loss - 1), 1e-4)


def _steps(folder: Path, tokens: int, topk: int, stage: str | None) -> tuple[list[Cost], float]:
    """Return the costs of two steps, and the loss of a short one. Without a stage, transformers runs the model."""
    mesh = init_mesh(device_type="cpu")
    if stage:
        model = load_pretrained(folder, mesh, stage=stage).train()
    else:
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, use_cache=False).train()
    input_ids = torch.randint(model.config.vocab_size, (1, tokens), generator=torch.Generator().manual_seed(0))

    def step(length: int) -> float:
        model.zero_grad()
        batch = dict.fromkeys(["input_ids", "labels"], input_ids[:, :length])
        out = model(**shard_batch(batch, mesh)) if stage else model(**batch)
        out.loss.backward()
        return (out.lm_loss if stage else out.loss).item()

    loss = step(topk)
    step(topk + 1)  # loads the sparse kernels
    return [measure(lambda: step(tokens)) for _ in range(2)], loss
