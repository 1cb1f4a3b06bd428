"""Make DDP and the plain trainers of transformers and TRL refuse a parallelized model.

They would average gradients that are already summed, and give each rank of a CP group other data. Neither has a hook
for this, but each constructor reads a private attribute of the model that nothing else reads.
"""

from typing import NoReturn

from torch import nn

from longshard.dtensor import UserError

TRAINERS = "longshard.integrations.transformers.Trainer, or a trainer from longshard.integrations.trl"


class _Refusal:
    """A value that raises as soon as it is tested or iterated over."""

    def __init__(self, message: str) -> None:
        self._message = message

    def __bool__(self) -> NoReturn:
        raise UserError(self._message)

    __iter__ = __bool__


def refuse_foreign_trainers(model: nn.Module) -> None:
    """From now on, the constructors of DDP and of the plain trainers raise `UserError` for this model."""
    vars(model).update(
        _ddp_params_and_buffers_to_ignore=_Refusal(
            "A parallelized model reduces its own gradients, so it must not be wrapped in DistributedDataParallel. "
            f"Call it directly in your own loop, or train it with {TRAINERS}."
        ),
        _is_distributed_loading_by_transformers=_Refusal(
            f"The trainers of transformers and TRL cannot train a parallelized model. Use {TRAINERS}, "
            "which take the same arguments."
        ),
    )
