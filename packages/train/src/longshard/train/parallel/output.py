"""What a parallelized model returns."""

from dataclasses import dataclass

from torch import Tensor
from transformers.utils.generic import ModelOutput


@dataclass
class ParallelOutput(ModelOutput):
    """What a parallelized model returns. `n` is the number of this rank's tokens.

    The losses have the same value on every rank. Those of a micro-batch are its share of the step's losses.
    The fields from `entropy` to `is_top1` need labels and `output_statistics=True`. They have no gradient, and are 0
    without a label.

    Attributes:
        loss: `lm_loss`, plus each of the other losses times its weight.
        logits: `[1, n, vocabulary]`, if the batch has no labels or with `output_logits=True`.
        lm_loss: The cross-entropy, averaged over the step's labelled tokens.
        indexer_loss: The indexers' losses, summed over the layers and averaged over the step's tokens. It is 0 in a
            stage that does not train the indexers.
        log_probs: `[1, n]`, if the batch has labels: the log-probability of the label that each token predicts, and 0
            where there is none.
        expert_load: int64 `[MoE layers, experts]`: how many of this micro-batch's tokens chose each expert, on all
            ranks together. A prediction layer has the last row.
        entropy: `[1, n]`: the entropy of each token's predicted distribution.
        mean_logits: `[1, n]`: the mean of each token's logits.
        log_sum_sq_probs: `[1, n]`: the logarithm of the sum of each token's squared probabilities.
        is_top1: `[1, n]`: 1 where the label is the most likely token, and otherwise 0.
        aux_loss: The routers' load-balancing loss, if it is on. It is transformers' loss for this micro-batch's tokens
            on all ranks, times their share of the step's tokens.
        prediction_loss: With a `prediction_loss_weight`, the prediction layer's cross-entropy for the token after the
            next, averaged over the step's labelled tokens that have two before them in their document.
        prediction_accuracy: The share of those tokens that it finds most likely. It needs `output_statistics=True`.
    """

    loss: Tensor | None = None
    logits: Tensor | None = None
    lm_loss: Tensor | None = None
    indexer_loss: Tensor | None = None
    log_probs: Tensor | None = None
    expert_load: Tensor | None = None
    entropy: Tensor | None = None
    mean_logits: Tensor | None = None
    log_sum_sq_probs: Tensor | None = None
    is_top1: Tensor | None = None
    aux_loss: Tensor | None = None
    prediction_loss: Tensor | None = None
    prediction_accuracy: Tensor | None = None
