"""Ask the head about this rank's tokens, and name its results as the model's output does."""

import math
from dataclasses import dataclass
from numbers import Real

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from longshard.dtensor import UserError

from ..batches.documents import IGNORED_LABEL
from ..modules.head import HeadOptions, HeadResults
from ..modules.logit_statistics import STATISTICS
from .teacher import Teacher


@dataclass(kw_only=True)
class Scoring:
    """The arguments of a model's call that concern the head. `ParallelOutput` says what each gives."""

    temperature: float | Tensor = 1.0
    score_ids: Tensor | None = None
    support_ids: Tensor | None = None
    teacher: Teacher | None = None
    output_statistics: bool = False
    output_entropy: bool = False
    output_top_k: int = 0

    def check(self, shape: torch.Size, vocabulary: int, *, has_labels: bool) -> None:
        """Raise `UserError` unless the arguments suit `shape`, `[1, n]`. `shard_batch` has checked their values."""
        temperature, teacher = self.temperature, self.teacher
        if not (isinstance(temperature, Tensor) or (isinstance(temperature, Real) and 0 < temperature < math.inf)):
            raise UserError(f"temperature must be a positive number, not {temperature!r}.")
        if type(self.output_top_k) is not int or not 0 <= self.output_top_k <= vocabulary:
            raise UserError(f"output_top_k must be a number of tokens up to {vocabulary}, not {self.output_top_k!r}.")
        if not isinstance(teacher, Teacher | None):
            raise UserError("teacher takes the result of longshard.train.Teacher.of(teacher_model, micro).")
        if teacher and len(teacher.weight) != vocabulary:
            raise UserError(f"The teacher has a vocabulary of {len(teacher.weight)}, and the student {vocabulary}.")
        per_token = {
            "score_ids": self.score_ids,
            "support_ids": self.support_ids,
            "teacher": teacher and teacher.hidden,
        }
        for name, value in (per_token | {"temperature": temperature}).items():
            if isinstance(value, Tensor) and (value.shape[:2] != shape or value.ndim != 2 + (name in per_token)):
                raise UserError(
                    f"{name} is {list(value.shape)}, but this rank's tokens are {list(shape)}. Make it from this "
                    "micro-batch, or put it into the batch for shard_batch."
                )
        asked = [name for name, value in per_token.items() if value is not None]
        asked += [name for name in ("output_entropy", "output_top_k") if getattr(self, name)]
        if asked and not has_labels:
            raise UserError(f"{asked[0]} needs labels in the batch, which mark the tokens to score.")

    def tempered(self, hidden: Tensor) -> Tensor:
        """Divide hidden states `[B, n, width]` by the temperature, which divides their logits."""
        if isinstance(self.temperature, Tensor):
            return (hidden / self.temperature[..., None]).to(hidden.dtype)
        return hidden if self.temperature == 1 else hidden / self.temperature

    def __call__(self, head: nn.Module, hidden: Tensor, labels: Tensor, rows: Tensor | None) -> dict[str, Tensor]:
        """Compute the output's per-token fields, `[B, n, ...]`, with zeros where there is no label.

        Args:
            head: The model's head.
            hidden: `[B, n, width]`, already tempered. A second row is the prediction layer's.
            labels: `[B, n]`.
            rows: If given, the head runs only on these of the `B * n` tokens. They must include all labelled ones.
        """

        def taken(tensor: Tensor, filler: int = 0) -> Tensor:
            missing = len(labels) - len(tensor)
            flat = (pad(tensor, (0, 0, 0, 0, 0, missing), value=filler) if missing else tensor).flatten(0, 1)[None]
            return flat if rows is None else flat.index_select(1, rows)

        def placed(tensor: Tensor) -> Tensor:
            if rows is not None:
                tensor = tensor.new_zeros(1, labels.numel(), tensor.shape[2]).index_copy(1, rows, tensor)
            return tensor.view(*labels.shape, tensor.shape[2]).masked_fill(labels[..., None] == IGNORED_LABEL, 0)

        none, teacher = labels.new_zeros(*labels.shape, 0), self.teacher
        scored = taken(none if self.score_ids is None else self.score_ids, -1)
        support = taken(none if self.support_ids is None else _distinct(self.support_ids), -1)
        options = HeadOptions(self.output_statistics or self.output_entropy, self.output_top_k)
        options = options._replace(teacher_weight=teacher.weight, beta=teacher.beta) if teacher else options
        ids = torch.cat([taken(labels[..., None]), scored, support], 2)
        found: HeadResults = head(taken(hidden), ids, teacher and taken(self.tempered(teacher.hidden)), options)

        of_label, of_scored, of_support, of_top = found.log_probs.split(
            [1, scored.shape[2], support.shape[2], self.output_top_k], 2
        )
        if self.support_ids is not None:
            mass = _log_mass(of_support, support)
            of_label, of_scored = of_label - mass, (of_scored - mass).masked_fill(scored < 0, 0)
        columns = {"log_probs": of_label}
        if self.output_statistics:
            columns |= zip(STATISTICS, found.statistics.split(1, 2), strict=True)
        columns |= {"entropy": found.entropy} if self.output_entropy else {}
        columns |= {"divergence": found.divergence} if teacher else {}
        fields = {name: placed(column)[..., 0] for name, column in columns.items()}
        if self.score_ids is not None:
            fields["score_log_probs"] = placed(of_scored)
        if self.output_top_k:
            fields |= {"top_log_probs": placed(of_top), "top_ids": placed(found.top_ids)}
        return fields


def _distinct(ids: Tensor) -> Tensor:
    """Replace an id's repetitions along the last dimension with -1."""
    ordered = ids.sort(-1).values
    return ordered.masked_fill(pad(ordered.diff(dim=-1) == 0, (1, 0)), -1)


def _log_mass(log_probs: Tensor, ids: Tensor) -> Tensor:
    """Return the logarithm of the probability of each token's set of ids. An empty set stands for all ids."""
    is_empty = (ids < 0).all(-1, keepdim=True)
    return log_probs.masked_fill((ids < 0) & ~is_empty, -torch.inf).logsumexp(-1, keepdim=True) * ~is_empty
