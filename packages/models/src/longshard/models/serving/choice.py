"""Choose a model's target, and tell which programs run it."""

import copy
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from transformers import PreTrainedConfig

from longshard.dsa import Selector
from longshard.dtensor import UserError

from ..attention.indexer import has_added_indexers
from ..layers.added_heads import set_added_heads
from ..multimodal import TEXT_CONFIG
from ..registry import spec_of
from .grouped import GroupedAsMiniMax
from .minimax import MiniMax
from .native import Native
from .qwen import QwenAsQwen4
from .target import PROGRAMS, Target

_TARGETS: dict[str, type[Target]] = {"minimax_m3_vl_text": MiniMax}
"""The targets of single types. Any other type's depends on whether transformers has its indexers."""


def serving_report(config: PreTrainedConfig) -> str:
    """Say which programs will run a model with its sparsity, and why the others will not.

    Args:
        config: The sparse model's config, as `read_config` or `convert` returns it.

    Returns:
        A few lines, each of whole sentences.
    """
    by_obstacle = defaultdict[str | None, list[str]](list)
    for program in PROGRAMS:
        by_obstacle[_obstacle(config, program)].append(program)
    lines = []
    if able := by_obstacle.pop(None, None):
        lines.append(f"After longshard export --serving, {_listed(able, 'and')} will run this model sparsely.")
    for obstacle, unable in by_obstacle.items():
        lines.append(f"It will not run sparsely in {_listed(unable, 'or')}: {obstacle}.")
    return "\n".join(lines)


def check_servable(config: PreTrainedConfig, program: str) -> None:
    """Check that a program can run a model with its sparsity, without reading any weights.

    Args:
        config: The sparse model's config, as `read_config` returns it.
        program: "transformers", "vllm", "sglang" or "mlx".

    Raises:
        UserError: If the program would run the model wrongly or not at all. The message gives the reason.
    """
    if program not in PROGRAMS:
        raise UserError(f"The program must be one of {', '.join(PROGRAMS)}, not {program!r}.")
    if obstacle := _obstacle(config, program):
        able = [other for other in PROGRAMS if not _obstacle(config, other)]
        advice = f" It can be exported for {_listed(able, 'or')}." if able else ""
        raise UserError(f"This model would not run sparsely in {PROGRAMS[program]}: {obstacle}.{advice}")


def check_served_config(config: PreTrainedConfig, served: str, overrides: Mapping[str, Any]) -> None:
    """Raise `UserError` if a server would attend otherwise than a sparse model does.

    Args:
        config: The sparse model's config.
        served: The folder or the hub name that the server has loaded.
        overrides: The settings that the server has changed in its `config.json`.
    """
    advice = "Start the server on the result of longshard export --serving."
    try:
        stated = PreTrainedConfig.get_config_dict(served)[0]
    except OSError:
        stated = {}
    if not stated and has_added_indexers(config):  # only a converted model has a dense twin
        raise UserError(
            f"The server runs {served}, whose config.json cannot be read here, so it may be dense. {advice} "
            "That folder must have the same path on this machine."
        )
    stated = {**stated, **(stated.get(TEXT_CONFIG) or {}), **overrides}
    blocks, topk = stated.get("sparse_attention_config") or {}, spec_of(config).sizes(config).topk
    in_blocks = blocks.get("sparse_topk_blocks", 0) * blocks.get("sparse_block_size", 0)
    found = stated.get("index_topk", stated.get("indexer_budget", in_blocks or None))
    if found != topk and (found is not None or has_added_indexers(config)):
        attention = f"top-k {found}" if found else "dense attention"
        raise UserError(f"The server runs {served} with {attention}, and the model trains with top-k {topk}. {advice}")


def target_of(config: PreTrainedConfig, program: str) -> Target:
    """Return the way in which a sparse model is written for a program."""
    set_added_heads(config := copy.deepcopy(config), {})  # no program would know them
    usual: type[Target] = Native
    if (spec := spec_of(config)).stores_indexers_apart:
        usual = QwenAsQwen4 if spec.added_pool_size else GroupedAsMiniMax
    return _TARGETS.get(config.model_type, usual)(config, program)


def _obstacle(config: PreTrainedConfig, program: str) -> str | None:
    if not spec_of(config).sizes(config).topk:
        advice = ", and longshard convert adds indexers" if spec_of(config).stores_indexers_apart else ""
        return f"it has no indexers. Its own folder is a stock dense model{advice}"
    if spec_of(config).selector is not Selector:
        return "its spec has a selector that only longshard runs"
    return target_of(config, program).obstacle()


def _listed(programs: list[str], conjunction: str) -> str:
    *others, last = (PROGRAMS[program] for program in programs)
    return f"{', '.join(others)} {conjunction} {last}" if others else last
