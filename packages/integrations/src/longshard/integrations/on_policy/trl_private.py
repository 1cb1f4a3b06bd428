"""Replace the functions that TRL's modules have imported. Its trainers have no other way to choose them."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from types import ModuleType
from typing import Any

import torch.distributed as dist
from trl.generation import vllm_generation
from trl.trainer import distillation_trainer, grpo_trainer, rloo_trainer

from longshard.collectives import gather_objects


def replaced_in_trainers(**replacements: object) -> AbstractContextManager[None]:
    """Replace these names in the trainers' modules that have them, until the context ends."""
    return _replaced([grpo_trainer, rloo_trainer, distillation_trainer], replacements)


def generating_among(group: dist.ProcessGroup) -> AbstractContextManager[None]:
    """Make the client of a vLLM server collect prompts from these ranks, and not from all."""

    def broadcast(objects: list[Any], from_process: int = 0) -> list[Any]:
        objects[:] = gather_objects(group, objects if group.rank() == from_process else [])[from_process]
        return objects

    return _replaced(
        [vllm_generation], {"gather_object": partial(joined_lists, group), "broadcast_object_list": broadcast}
    )


def joined_lists(group: dist.ProcessGroup, own: list[Any]) -> list[Any]:
    """Do what accelerate's `gather_object` does, among these ranks."""
    return [each for theirs in gather_objects(group, own) for each in theirs]


@contextmanager
def _replaced(modules: Sequence[ModuleType], replacements: dict[str, object]) -> Iterator[None]:
    originals = [(each, name, vars(each)[name]) for each in modules for name in replacements if name in vars(each)]
    for module, name, _ in originals:
        setattr(module, name, replacements[name])
    try:
        yield
    finally:
        for module, name, original in originals:
            setattr(module, name, original)
