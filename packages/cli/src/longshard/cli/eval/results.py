"""Sum the losses and the recall over sequences and ranks, and show them."""

from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist
from rich.console import Console
from rich.table import Column, Table
from torch import Tensor

from longshard.dtensor import UserError
from longshard.train.internal import IGNORED_LABEL, MicroBatch, RecallSums

from ..retrieval import Contender


class Totals:
    """The sums of this rank's loss, and of all ranks' recall.

    The loss is summed in ranges of positions, each twice as long as the one before. A token's loss counts at the
    position of the query that predicts it.
    """

    def __init__(self, seq_len: int) -> None:
        self._edges = [0, *(2**n for n in range(4, (seq_len - 1).bit_length())), seq_len]
        self._tokens = 0
        self._losses = torch.zeros(len(self._edges) - 1, 2, dtype=torch.float64)  # each range's sum and count
        self._recall = torch.zeros(len(RecallSums._fields), dtype=torch.float64)

    def add(self, micro: MicroBatch, log_probs: Tensor, recall: RecallSums) -> None:
        """Add a micro-batch, given its labels' log-probabilities, `[1, tokens]`."""
        positions, labelled = micro["position_ids"][0].cpu(), micro["labels"][0].cpu() != IGNORED_LABEL
        ranges = torch.bucketize(positions, torch.tensor(self._edges[1:]), right=True)
        self._losses.index_add_(0, ranges, torch.stack([-log_probs[0].cpu().double(), labelled.double()], 1))
        self._tokens += micro["shard"].totals.tokens
        self._recall += torch.tensor(recall, dtype=torch.float64)

    def results(self, device: torch.device) -> dict[str, Any]:
        """Return the means over all ranks, as `--json` writes them. Every rank calls this."""
        losses, recall = self._losses.to(device), RecallSums(*self._recall.tolist()).recall()
        dist.all_reduce(losses)
        loss, predicted = losses.sum(0)
        if not predicted or not loss.isfinite():
            raise UserError("The loss is not finite." if predicted else "No token of these sequences has a label.")
        return {
            "lm_loss": float(loss / predicted),
            "perplexity": float((loss / predicted).exp()),
            "tokens": self._tokens,
            "predicted_tokens": int(predicted),
            "loss_by_position": [
                {"start": start, "stop": stop, "predicted_tokens": int(count), "lm_loss": total / count}
                for (start, stop), (total, count) in zip(pairwise(self._edges), losses.tolist(), strict=True)
                if count
            ],
            "recall": recall and recall._asdict(),
        }


def show(console: Console, results: dict[str, Any], *, entries: bool) -> None:
    """Print the results. `entries` says that the indexers select compressed entries rather than tokens."""
    table = Table(*(Column(name, justify="right") for name in ("Positions", "Tokens", "LM loss")), box=None)
    for row in results["loss_by_position"]:
        table.add_row(
            f"{row['start']:,} to {row['stop'] - 1:,}", f"{row['predicted_tokens']:,}", f"{row['lm_loss']:.4f}"
        )
    console.print(table)
    attention = Contender(results["attention"], results["topk"])
    console.print(
        f"LM loss {results['lm_loss']:.4f}, perplexity {results['perplexity']:.2f}, "
        f"on {results['tokens']:,} tokens with {attention} attention."
    )
    if recall := results["recall"]:
        keys, whole = ("entries", "the attention on all entries") if entries else ("keys", "dense attention")
        console.print(
            f"Recall: the indexers' {keys} hold {recall['indexer']:.1%} of {whole}, the last "
            f"{results['topk']} {keys} {recall['last_k']:.1%}, and a random choice {recall['random']:.1%}. "
            f"Of attention's distant peaks, the indexers find {recall['distant']:.1%}."
        )
