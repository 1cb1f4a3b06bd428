"""The time of a generated token with top-k attention, beside that of transformers' dense attention."""

import statistics
import tempfile
import time
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from transformers import AutoModelForCausalLM, PreTrainedModel
from transformers.generation.streamers import BaseStreamer

from longshard.models import convert, from_pretrained

_SETTLING_TOKENS = 3
"""The first tokens after the prompt are not timed, since they allocate buffers and load kernels."""


class _Clock(BaseStreamer):
    """Notes when each token arrives."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, value: Any) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def decoding(
    model: str = "HuggingFaceTB/SmolLM2-135M",
    topk: int = 128,
    context: Annotated[list[int], typer.Option(help="Repeat it for more lengths.")] = [2048, 8000],  # noqa: B006
    batch_size: int = 1,
    tokens: int = 24,
    rounds: int = 4,
) -> None:
    """Download a dense model, convert it, and time `generate` after a long prompt. The two models take turns."""
    with tempfile.TemporaryDirectory() as temporary:
        convert(model, folder := Path(temporary) / "sparse", topk=topk)
        dense = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
        models = [dense, from_pretrained(folder, dtype=torch.float32)]
    print(f"| Context | Dense | Top-{topk} | Speed-up |\n|---|---|---|---|")
    for length in context:
        prompt = torch.randint(dense.config.vocab_size, (batch_size, length))
        states, seconds = [(prompt, None)] * 2, [list[float](), list[float]()]
        for _ in range(rounds):
            for side, each in enumerate(models):
                states[side] = _generate(each, *states[side], tokens, seconds[side])
        stock, ours = map(statistics.median, seconds)
        print(f"| {length:,} | {stock * 1e3:.1f} ms | {ours * 1e3:.1f} ms | {stock / ours:.2f}x |", flush=True)


def _generate(model: PreTrainedModel, ids: torch.Tensor, cache: Any, tokens: int, seconds: list[float]) -> Any:
    """Go on generating, and add each token's time to `seconds`. Returns all the tokens, and the cache."""
    clock = _Clock()
    lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens}
    options = {"do_sample": False, "pad_token_id": 0, "return_dict_in_generate": True, "streamer": clock}
    result = model.generate(ids, attention_mask=torch.ones_like(ids), cache=cache, **lengths, **options)  # type: ignore[operator]
    seconds += torch.tensor(clock.times[_SETTLING_TOKENS:], dtype=torch.float64).diff().tolist()
    return result.sequences, result.cache
