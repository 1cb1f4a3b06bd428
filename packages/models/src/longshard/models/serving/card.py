"""The model card of a served folder, which says how to run it and how to check the program."""

from pathlib import Path

import yaml

from longshard.storage import QuantizationCost

from ..attention.indexer import has_added_indexers
from ..causal_lm import has_causal_lm
from ..exporting.model_card import SOURCE_HEADING, read_card
from .target import GPU_SERVERS, PROGRAMS, Target

REFERENCE = "reference/logits.safetensors"
"""It lies in a subfolder, because servers take every safetensors file beside `config.json` for weights."""

_RUN = {
    "transformers": """```python
from transformers import pipeline

print(pipeline("text-generation", model="FOLDER")("Once upon a time", max_new_tokens=20))
```""",
    "mlx": '```sh\nmlx_lm.generate --model FOLDER --prompt "Once upon a time"\n```',
    "sglang": "```sh\npython -m sglang.launch_server --model-path FOLDER --dtype bfloat16\n```",
}
_LOGITS = {
    "transformers": """import torch
from transformers import AutoModelForCausalLM

model = AutoModelForCausalLM.from_pretrained("FOLDER", dtype=torch.float32)
with torch.no_grad():
    found = model(torch.tensor(ids)[None], logits_to_keep=len(expected)).logits[0].numpy()""",
    "mlx": """import mlx.core as mx
from mlx_lm import load

model, _ = load("FOLDER")
model.set_dtype(mx.float32)
found = np.array(model(mx.array(ids)[None])[0, -len(expected) :])""",
}
_CHECK = f"""```python
import numpy as np
from safetensors.numpy import load_file

reference = load_file("FOLDER/{REFERENCE}")
ids, expected = reference["input_ids"], reference["logits"]

{{logits}}
print(np.median(np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1)))
```"""


def write_card(
    target: Target, source: Path, folder: Path, *, is_checked: bool, error: float | None, cost: QuantizationCost | None
) -> None:
    """Write `README.md`, with the licence and the text of the source's card.

    Args:
        target: What was written.
        source: The trained model's folder.
        folder: The served folder.
        is_checked: Whether it has reference logits.
        error: The largest difference of a rewritten branch from the trained one, if they were compared.
        cost: What quantizing has cost, if the folder is quantized.
    """
    header, earlier = read_card(source / "README.md")
    sizes, name = target.sizes, PROGRAMS[target.program]
    chosen = f"{sizes.topk:,} keys"
    if sizes.block_size:
        chosen = f"{sizes.topk // sizes.block_size:,} blocks of {sizes.block_size} keys for each key head"
    if sizes.pool_size:
        chosen = f"{sizes.topk // sizes.pool_size:,} pools of {sizes.pool_size} keys, and to its latest few keys"
    paragraphs = [
        f"---\n{yaml.safe_dump(header | {'tags': ['longshard']}, sort_keys=False)}---",
        f"# A sparse `{target.config.model_type}` model for {name}",
        f"Each query attends to {chosen}. The model runs that way in {name}, without longshard.",
    ]
    if target.rewrites:
        paragraphs.append(
            f"It is stored as a `{target.stock_config().model_type}` that computes the same. For that, some weights "
            "are scaled up or down. **Run it in bf16 or fp32, never in fp16**, and check it again after quantizing "
            "it. To train on, use the folder that it was exported from."
        )
    if error is not None:
        paragraphs.append(f"Beyond top-k, each layer agreed with the trained one to {error:.0e} when it was exported.")
    if cost is not None:
        checked = " The reference logits are those of the quantized weights." if is_checked else ""
        paragraphs.append(f"{cost if cost.error else 'The weights keep their quantization.'}{checked}")
    paragraphs += ["## Running", "`FOLDER` is this folder.", _how_to_run(target)]
    if sizes.block_size and target.program == "transformers":
        paragraphs.append(
            "transformers counts blocks from a row's first slot. In a batch, pad each row on the left by a multiple "
            f"of {sizes.block_size} tokens, or it selects among other blocks than it would alone."
        )
    if is_checked:
        paragraphs += ["## Checking", *_how_to_check(target.program)]
    text = "\n\n".join(paragraphs)
    if not has_causal_lm(target.stock_config()):
        text = text.replace("AutoModelForCausalLM", "AutoModelForImageTextToText")
        text = text.replace('"text-generation", model="FOLDER")(', '"image-text-to-text", model="FOLDER")(text=')
    text += "\n" + (SOURCE_HEADING + earlier if earlier else "")
    (folder / "README.md").write_text(text, encoding="utf-8")


def _how_to_run(target: Target) -> str:
    if target.program == "vllm":
        # vLLM would otherwise use DeepSeek-V3.2's chat format in place of the model's own template.
        is_converted = target.config.model_type == "deepseek_v32" and has_added_indexers(target.config)
        return f"```sh\nvllm serve FOLDER --dtype bfloat16{' --tokenizer-mode hf' if is_converted else ''}\n```"
    return _RUN[target.program]


def _how_to_check(program: str) -> list[str]:
    content = (
        f"`{REFERENCE}` has `input_ids`, which are random tokens that reach beyond top-k, and the trained model's "
        "`logits` at the last of them, computed in fp32."
    )
    if program in GPU_SERVERS:
        return [
            f"{content} Send those tokens as a prompt, and compare the log-probabilities of the next token with the "
            "log-softmax of the last row. A server's 16 bits make them differ a little."
        ]
    return [f"{content} This prints their typical relative error.", _CHECK.format(logits=_LOGITS[program])]
