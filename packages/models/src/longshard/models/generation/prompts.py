"""Generate several answers to a prompt, and read the prompt only once."""

import copy
from collections.abc import Mapping
from contextlib import nullcontext

import torch
from torch import Tensor
from transformers import Cache, DynamicCache, GenerationConfig, PreTrainedModel
from transformers.generation.configuration_utils import GenerationMode

from ..registry import spec_of
from .rereading import TurnRecorder

_INDEXER_CHUNK = 512
"""transformers' indexers hold each head's score for every query and key, so they get a prompt in chunks."""


@torch.no_grad()
def generate_answers(
    model: PreTrainedModel, ids: Tensor, mask: Tensor, settings: GenerationConfig, earlier: Mapping[str, Tensor] | None
) -> tuple[Tensor, dict[str, Tensor]]:
    """Do what `model.generate` does.

    Args:
        model: What `from_pretrained` or `longshard.train.gather_model` returned.
        ids: The prompts, `[rows, columns]`, padded on the left.
        mask: Their attention mask.
        settings: How to generate.
        earlier: As for `TurnRecorder`, or `None` to record nothing.

    Returns:
        The prompts with their answers, and the choices of both, as `ChoiceRecorder` returns them.
    """
    settings = copy.deepcopy(settings)
    settings.update(use_cache=True, defaults_only=True)  # a trainer has often turned it off in the model's own config
    settings.update(**model.generation_config.to_dict(), defaults_only=True)
    spec = spec_of(model.config)
    if _takes_cache(settings) and spec.sizes(model.config).topk and not spec.stores_indexers_apart:
        settings.update(prefill_chunk_size=_INDEXER_CHUNK, defaults_only=True)
    _, copies = ids.masked_fill(mask == 0, -1).cpu().unique(dim=0, return_inverse=True)
    rows = torch.arange(len(ids), device="cpu")
    distinct = rows.new_empty(int(copies.max()) + 1).scatter_(0, copies, rows)
    shares = len(distinct) < len(ids) and _takes_cache(settings) and bool((mask.sum(1) > 1).all())
    if earlier and shares:
        earlier = {name: each[distinct] for name, each in earlier.items()}
    with nullcontext() if earlier is None else TurnRecorder(model, earlier) as recorder:
        given = {"input_ids": ids, "attention_mask": mask, "generation_config": settings}
        if shares:  # `generate` must still run the last token, for its logits
            given["cache"] = cache = _read(model, ids[distinct, :-1], mask[distinct, :-1], settings.prefill_chunk_size)
            cache.reorder_cache(copies)
            if recorder:
                recorder.repeat_rows(copies)
        answered: Tensor = model.generate(**given)  # type: ignore[operator]
    return answered, recorder.choices(answered) if recorder else {}


def _takes_cache(settings: GenerationConfig) -> bool:
    """Return whether `generate` would use the default cache, with one row for each prompt."""
    is_plain = settings.get_generation_mode() in (GenerationMode.SAMPLE, GenerationMode.GREEDY_SEARCH)
    return bool(is_plain and settings.use_cache and settings.cache_implementation is None)


def _read(model: PreTrainedModel, ids: Tensor, mask: Tensor, chunk: int | None) -> Cache:
    decoder, cache = spec_of(model.config).decoder(model), DynamicCache(config=model.config)
    positions, step = (mask.cumsum(1) - 1).clamp_min(0), chunk or ids.shape[1]
    for first in range(0, ids.shape[1], step):
        new, seen = slice(first, first + step), mask[:, : first + step]
        decoder(input_ids=ids[:, new], attention_mask=seen, position_ids=positions[:, new], cache=cache, use_cache=True)
    return cache
