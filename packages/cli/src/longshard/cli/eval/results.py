"""Sum the losses and the recall over sequences and ranks, and show them."""

from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist
from rich.console import Console
from rich.table import Column, Table
from torch import Tensor

from longshard.dtensor import UserError
from longshard.models import Sizes
from longshard.train import Recall
from longshard.train.batches.documents import IGNORED_LABEL
from longshard.train.batches.sharding import MicroBatch


class Totals:
    """This rank's sums of the loss and the recall.

    The loss is summed in ranges of positions, each twice as long as the one before. A token's loss counts at the
    position of the query that predicts it.
    """

    def __init__(self, seq_len: int, sizes: Sizes) -> None:
        self._edges = [0, *(2**n for n in range(4, (seq_len - 1).bit_length())), seq_len]
        self._sizes, self._tokens = sizes, 0
        self._losses = torch.zeros(len(self._edges) - 1, 2, dtype=torch.float64)  # each range's sum and count
        self._recall = torch.zeros(len(Recall._fields) + 1, dtype=torch.float64)  # the sums, and their count

    def add(self, micro: MicroBatch, log_probs: Tensor, recall: Recall | None) -> None:
        """Add a micro-batch, given its labels' log-probabilities, `[1, tokens]`."""
        positions, labelled = micro["position_ids"][0].cpu(), micro["labels"][0].cpu() != IGNORED_LABEL
        ranges = torch.bucketize(positions, torch.tensor(self._edges[1:]), right=True)
        self._losses.index_add_(0, ranges, torch.stack([-log_probs[0].cpu().double(), labelled.double()], 1))
        self._tokens += micro["shard"].totals.tokens
        if recall is not None:  # it is a mean over the queries that see more than top-k keys
            queries = ((positions + 1) // self._sizes.index_rate > self._sizes.topk).sum()
            self._recall += torch.tensor([*recall, 1], dtype=torch.float64) * queries

    def results(self, device: torch.device) -> dict[str, Any]:
        """Return the means over all ranks, as `--json` writes them. Every rank calls this."""
        losses, recall = self._losses.to(device), self._recall.to(device)
        for sums in (losses, recall):
            dist.all_reduce(sums)
        loss, predicted = losses.sum(0)
        if not predicted or not loss.isfinite():
            raise UserError("The loss is not finite." if predicted else "No token of these sequences has a label.")
        *shares, queries = recall.tolist()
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
            "recall": Recall(*(share / queries for share in shares))._asdict() if queries else None,
        }


def show(console: Console, results: dict[str, Any], *, sparse: bool, entries: bool) -> None:
    """Print the results. `entries` says that the indexers select compressed entries rather than tokens."""
    table = Table(*(Column(name, justify="right") for name in ("Positions", "Tokens", "LM loss")), box=None)
    for row in results["loss_by_position"]:
        table.add_row(
            f"{row['start']:,} to {row['stop'] - 1:,}", f"{row['predicted_tokens']:,}", f"{row['lm_loss']:.4f}"
        )
    console.print(table)
    attention = f"top-{results['topk']}" if sparse else "dense"
    console.print(
        f"LM loss {results['lm_loss']:.4f}, perplexity {results['perplexity']:.2f}, "
        f"on {results['tokens']:,} tokens with {attention} attention."
    )
    if recall := results["recall"]:
        keys, whole = ("entries", "the attention on all entries") if entries else ("keys", "dense attention")
        console.print(
            f"Recall: the indexers' {keys} hold {recall['indexer']:.1%} of {whole}, the last "
            f"{results['topk']} {keys} {recall['last_k']:.1%}, and a random choice {recall['random']:.1%}."
        )
