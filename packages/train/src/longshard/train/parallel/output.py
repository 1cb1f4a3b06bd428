"""What a parallelized model returns."""

from dataclasses import dataclass

from torch import Tensor
from transformers.utils.generic import ModelOutput


@dataclass
class ParallelOutput(ModelOutput):
    """What a parallelized model returns. `n` is the number of this rank's tokens.

    The losses have the same value on every rank. Those of a micro-batch are its share of the step's losses.
    What comes from the head, except for `logits`, needs labels in the batch, and is 0 for a token without one. The
    fields from `entropy` to `is_top1` need `output_statistics=True`, and have no gradient.

    Attributes:
        loss: `lm_loss`, plus each of the other losses times its weight.
        logits: `[1, n, vocabulary]`, with `output_logits=True`, or if the call has neither labels nor
            `output_hidden_states=True`, and the model has no `score` head.
        lm_loss: The cross-entropy, averaged over the step's labelled tokens.
        indexer_loss: The indexers' losses, summed over the layers and averaged over the step's tokens. It is 0 in a
            stage that does not train the indexers.
        log_probs: `[1, n]`, if the batch has labels: the log-probability of the label that each token predicts, and 0
            where there is none. With `support_ids`, it is normalized over those tokens.
        expert_load: int64 `[MoE layers, experts]`: how many of this micro-batch's tokens chose each expert, on all
            ranks together. A prediction layer has the last row.
        entropy: `[1, n]`: the entropy of each token's predicted distribution. `output_entropy=True` gives it with a
            gradient.
        mean_logits: `[1, n]`: the mean of each token's logits.
        log_sum_sq_probs: `[1, n]`: the logarithm of the sum of each token's squared probabilities.
        is_top1: `[1, n]`: 1 where the label is the most likely token, and otherwise 0.
        aux_loss: The routers' load-balancing loss, if it is on. It is transformers' loss for this micro-batch's tokens
            on all ranks, times their share of the step's tokens.
        prediction_loss: With a `prediction_loss_weight`, the prediction layer's cross-entropy for the token after the
            next, averaged over the step's labelled tokens that have two before them in their document.
        prediction_accuracy: The share of those tokens that it finds most likely. It needs `output_statistics=True`.
        score_log_probs: `[1, n, ids]`: the log-probabilities of the batch's `score_ids`, normalized as `log_probs` is.
            They are 0 for an id of -1.
        top_ids: `[1, n, k]`, with `output_top_k=k`: the most likely tokens, the best first.
        top_log_probs: `[1, n, k]`: their log-probabilities.
        divergence: `[1, n]`, with a `teacher`: the divergence of each token's distribution from the teacher's.
        last_hidden_state: `[1, n, hidden size]`, with `output_hidden_states=True`: the head's input.
        scores: `[1, n, outputs]` in fp32 or wider, if the model has a `score` head: each token's value or reward.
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
    score_log_probs: Tensor | None = None
    top_ids: Tensor | None = None
    top_log_probs: Tensor | None = None
    divergence: Tensor | None = None
    last_hidden_state: Tensor | None = None
    scores: Tensor | None = None
