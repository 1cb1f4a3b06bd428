"""Make TRL's generation batch count CP groups. Its configs have counted ranks, which would skip and repeat prompts."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from longshard.dtensor import UserError
from longshard.train import ParallelState

_GIVES_ROWS = "longshard_gives_generation_batch_size"


def note_given_batch_size(*configs: Any) -> None:
    """Make these config classes note whether they were given `generation_batch_size`.

    A config derives that and `steps_per_generation` from each other, and afterwards nothing shows which the user meant.
    """

    def noting(complete: Callable[[Any], None]) -> Callable[[Any], None]:
        @wraps(complete)
        def note_and_complete(args: Any) -> None:
            setattr(args, _GIVES_ROWS, args.generation_batch_size is not None)
            complete(args)

        return note_and_complete

    for config in configs:
        config.__post_init__ = noting(config.__post_init__)


def count_cp_groups(args: Any, state: ParallelState) -> None:
    """Derive the setting that the user has left out again, in place, and check that the answers fill whole groups."""
    cp = state.mesh["cp"].size()
    groups, gives_rows = state.mesh.size() // cp, getattr(args, _GIVES_ROWS, None)
    if gives_rows is None and cp > 1 and args.steps_per_generation != args.gradient_accumulation_steps:
        raise UserError(f"Import longshard.integrations.trl before you make the {type(args).__name__}.")
    if gives_rows:
        args.steps_per_generation = args.generation_batch_size // (args.per_device_train_batch_size * groups)
    args.generation_batch_size = args.per_device_train_batch_size * groups * args.steps_per_generation
    sizes = {"A generation batch": (args.generation_batch_size, args.num_generations)}
    if args.eval_strategy != "no":
        answers = args.num_generations_eval or args.num_generations
        sizes["An evaluation batch"] = args.per_device_eval_batch_size * groups, answers
    for name, (rows, answers) in sizes.items():
        if rows % answers:
            raise UserError(
                f"{name} has {rows} rows, which is no multiple of the {answers} answers to a prompt. "
                f"The batch size counts once for the {cp} ranks that share a sequence, so raise it."
            )
