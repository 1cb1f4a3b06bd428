"""The four stages of DSA training."""

from enum import StrEnum
from typing import NoReturn

from longshard.dtensor import UserError
from longshard.models import is_indexer


class Stage(StrEnum):
    """Which attention runs, and what trains. Every stage but `base` needs a model with indexers."""

    BASE = "base"
    """Dense attention; all but the indexers train."""
    DENSE = "dense"
    """Dense attention; only the indexers train, to imitate it. This is the indexers' warm-up."""
    SPARSE = "sparse"
    """Top-k attention; everything trains."""
    FROZEN = "frozen"
    """Top-k attention; all but the indexers train."""

    @classmethod
    def _missing_(cls, value: object) -> NoReturn:
        raise UserError(f"The stage must be one of {', '.join(cls)}, not {value!r}.")

    @property
    def attends_sparsely(self) -> bool:
        """Whether attention uses only the top-k keys."""
        return self in (Stage.SPARSE, Stage.FROZEN)

    @property
    def trains_indexers(self) -> bool:
        """Whether the indexers have a loss and get gradients."""
        return self in (Stage.DENSE, Stage.SPARSE)

    @property
    def trains_model(self) -> bool:
        """Whether the parameters outside the indexers get gradients."""
        return self is not Stage.DENSE

    def trains(self, name: str) -> bool:
        """Whether this stage trains the parameter or the module of this name."""
        return self.trains_indexers if is_indexer(name) else self.trains_model
