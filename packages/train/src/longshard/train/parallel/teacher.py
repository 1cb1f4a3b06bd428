"""`Teacher`, which holds what a student needs to compute its divergence from another model."""

from functools import partial
from typing import Self

import torch
from torch import Tensor, nn

from longshard.dtensor import UserError

from ..batches.sharding import MicroBatch
from ..lora.token_rows import whole_weight
from ..state import parallel_state


# This is not a dataclass, because FSDP2 copies the dataclasses among a module's arguments.
class Teacher:
    """A teacher's predictions for this rank's `n` tokens, as the two factors of its logits. Make one with `of`.

    Pass it to the student as `teacher`, and the output has the `divergence` of each labelled token.

    Args:
        hidden: The teacher's last hidden states, `[1, n, hidden size]`. Their width may differ from the student's.
        weight: The weight of its head, `[vocabulary, hidden size]`.
        beta: Chooses the divergence of the student's `p` and the teacher's `q`, as in TRL. It is KL(q || p) for 0, and
            KL(p || q) for 1. In between, it is `beta * KL(q || m) + (1 - beta) * KL(p || m)`, with the mixture
            `m = beta * q + (1 - beta) * p`.

    Raises:
        UserError: If `beta` is not from 0 to 1, or the shapes do not fit each other.
    """

    def __init__(self, hidden: Tensor, weight: Tensor, beta: float = 0.0) -> None:
        if not 0 <= beta <= 1:
            raise UserError(f"beta must be from 0 to 1, not {beta}.")
        if hidden.ndim != 3 or weight.ndim != 2 or hidden.shape[2] != weight.shape[1]:
            raise UserError(
                "A teacher has hidden states [1, n, hidden size] and a weight [vocabulary, hidden size], "
                f"not {list(hidden.shape)} and {list(weight.shape)}."
            )
        self.hidden, self.weight, self.beta = hidden.detach().to(weight.dtype), weight.detach(), beta

    @classmethod
    @torch.no_grad()
    def of(cls, model: nn.Module, micro: MicroBatch, beta: float = 0.0) -> Self:
        """Run a teacher on a micro-batch. Every rank makes this call, and then holds all of the teacher's head.

        Args:
            model: A parallelized model on the student's mesh, with the student's vocabulary. It attends as its own
                stage says, and makes its own choices even if the batch has some to replay.
            micro: The micro-batch that the student will get.
            beta: As for the class.

        Returns:
            The teacher's predictions.
        """
        state = parallel_state(model)
        run = partial(model, micro["input_ids"], position_ids=micro["position_ids"], shard=micro["shard"])
        hidden = run(output_hidden_states=True, replay=False).last_hidden_state
        head, device = state.spec.head(model), hidden.device.type
        dtype = head.weight.dtype if head in state.spec.fp32_parts(model) else state.compute_dtype
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else dtype
        return cls(hidden, whole_weight(head, dtype), beta)
