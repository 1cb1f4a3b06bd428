"""What converting a model of over 2 GiB adds to the process's memory."""

import tempfile
from functools import partial
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from longshard import models
from longshard.models.files.weight_files import WeightFiles
from longshard.storage import Item, model_files, write_weights

from .measure import Cost, alone, check, measure

_WIDTHS = {"vocab_size": 128256, "hidden_size": 2048, "num_hidden_layers": 16, "tie_word_embeddings": True}
CASES = {
    "Llama-3.2-1B's shape": ("llama", {"intermediate_size": 8192, "num_attention_heads": 32, "num_key_value_heads": 8}),
    "Half of Youtu-2B": ("youtu", {}),
    "The same, with its rotary rows reordered": ("youtu", {"rope_interleave": False}),
}


def convert() -> None:
    """Measure the time and the peak memory of converting dense models of real widths, each in one file of bf16."""
    for name, (model_type, changes) in CASES.items():
        with tempfile.TemporaryDirectory() as temporary:
            dense, sparse = Path(temporary, "dense"), Path(temporary, "sparse")
            gib, cost = _save_random(dense, model_type, _WIDTHS | changes), alone(_convert, dense, sparse)
            print(f"{name}, {gib:.2f} GiB: {cost.seconds:.0f} s, {cost.gib:.2f} GiB")
            key, rows = "model.layers.15.self_attn.o_proj.weight", slice(0, 2048)
            before, after = (WeightFiles(folder).read(key, rows) for folder in (dense, sparse))
            check("the last layer's output weights differ by", float((after - before).abs().max()), 0)


def _convert(dense: Path, sparse: Path) -> Cost:
    return measure(lambda: models.convert(dense, sparse))


def _save_random(folder: Path, model_type: str, settings: dict[str, object]) -> float:
    """Save a model with random weights, and return their size in GiB."""
    config = AutoConfig.for_model(model_type, **settings)
    config.save_pretrained(folder)
    with torch.device("meta"):
        shapes = {key: tuple(p.shape) for key, p in AutoModelForCausalLM.from_config(config).named_parameters()}

    def read(shape: tuple[int, ...], rows: slice) -> torch.Tensor:
        return torch.rand(rows.stop - rows.start, *shape[1:]) - 0.5

    items = [Item(key, shape, torch.bfloat16, partial(read, shape)) for key, shape in shapes.items()]
    write_weights(folder / model_files.SINGLE, items)
    return sum(item.size for item in items) / 2**30
