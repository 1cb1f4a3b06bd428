"""Choose a model's target, and tell which programs run it."""

from collections import defaultdict

from transformers import PreTrainedConfig

from longshard.dsa import Selector
from longshard.dtensor import UserError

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


def target_of(config: PreTrainedConfig, program: str) -> Target:
    """Return the way in which a sparse model is written for a program."""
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
