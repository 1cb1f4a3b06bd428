"""What all kinds of attention share. The defaults are for a layer whose queries see a key for each earlier token."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from longshard.kernels.backend import DENSE_WEIGHTS, SCORES, SPARSE_SCRATCH

from ..job import Job, Layer
from ..layouts import Fetch


class Work(NamedTuple):
    """Bytes that are needed only while attention runs: those that go with the queries, and with the keys."""

    queries: float
    keys: float


class Attention(ABC):
    """One layer's attention on the fullest rank. Sizes are in bytes, unless their names say otherwise."""

    def __init__(self, job: Job, layer: Layer) -> None:
        self.job, self.sizes, self.itemsize, self.owns_indexer = job, job.sizes, job.itemsize, layer.owns_indexer

    @property
    def fetch(self) -> Fetch:
        """The rows of keys that the layer fetches."""
        return self.job.fetch

    @property
    def selects(self) -> bool:
        """Whether it runs on top-k keys, and not on all."""
        return self.job.stage.attends_sparsely and self.job.longest_document > self.sizes.topk

    @property
    def key_values(self) -> int:
        """The values in all fetched keys."""
        return self.fetch.held * self.sizes.keys

    @property
    def index_keys(self) -> int:
        """How many keys the indexer fetches."""
        return self.fetch.held

    @property
    def kept_for_keys(self) -> int:
        """The fetched keys, and what else their backward needs, whatever the number of queries at work."""
        return self.itemsize * self.key_values

    @property
    def selection(self) -> int:
        """The top-k indices that the layer makes."""
        return self.job.tokens * 4 * self.sizes.topk * (self.selects and self.owns_indexer)

    @property
    def spares_second_forward(self) -> bool:
        """Whether a checkpointed layer saves attention's results, and so does not compute them again."""
        return self.job.offloads_activations

    def results_a_token(self) -> list[int]:
        """The kernel's results for a query: the output, and the softmax's two statistics."""
        # Dense attention in half precision also keeps what rounding took from its output.
        outputs = 1 if self.selects or self.itemsize == 4 else 2
        return [self.itemsize * self.sizes.output] * outputs + [4 * self.sizes.heads] * 2

    @abstractmethod
    def kept_a_token(self) -> int:
        """What backward needs of a query, between attention's normed input and its output projection."""

    @abstractmethod
    def backward_work(self, queries: int) -> Work:
        """What the kernels need beside the kept tensors and the fetched keys."""

    def warm_up_work(self, queries: int) -> Work:
        """The same for stage dense, whose forward attends and then computes the loss's gradients. It keeps nothing."""
        sizes, itemsize = self.sizes, self.itemsize
        own = queries * itemsize * (sizes.query + sizes.index_heads * sizes.index_dim)
        keys = itemsize * self.key_values + self.fetch.held * (itemsize + 12) * sizes.index_dim
        return Work(own + max(self._dense_forward_work(queries), self._dense_loss_work(queries)), keys)

    def return_work(self) -> int:
        """The keys' gradient on its way back: as autograd hands it over, packed, and as it arrives and is unpacked."""
        return self.itemsize * self.sizes.keys * 2 * (self.fetch.held + round(self.fetch.backward))

    def sent(self, *, between_machines: bool) -> float:
        """The keys and their gradients that a rank sends in a micro-batch."""
        rows = self.fetch.sent(between_machines=between_machines)
        return self.itemsize * (
            self.sizes.keys * self._key_rows(*rows) + self.sizes.index_dim * self._index_rows(*rows)
        )

    def operations(self) -> float:
        """The floating-point operations of a document's mean token."""
        key, value = self._multiplied_widths()
        again = self.job.checkpointed and not self.spares_second_forward
        backward = 3 * key + 2 * value + again * (key + value)
        return 2 * self._attended_keys() * (key + value + self.job.stage.trains_model * backward)

    def indexer_operations(self) -> float:
        """The same for selection and the indexer loss, without the projections."""
        score = 2 * self.sizes.index_heads * self.sizes.index_dim
        selection = self.selects * score * self._scored_keys()
        # The loss needs the scores and two gradients. The dense one also needs their statistics, and the logits.
        loss = 3 * score + (0 if self.selects else score + 2 * self.sizes.query)
        if self.selects and self.sizes.sinks:  # the kernel's target leaves the sinks out, so the loss makes its own
            loss += 2 * self._multiplied_widths()[0]
        return self.owns_indexer * (selection + self.job.stage.trains_indexers * loss * self._loss_keys())

    def _dense_forward_work(self, queries: int) -> float:
        return queries * sum(self.results_a_token())

    def _dense_loss_work(self, queries: int) -> float:
        """The output, the index query's fp32 gradient over all blocks of keys and for one, and the scores."""
        sizes, scores = self.sizes, 4 * min(SCORES, 2 * queries * self.fetch.held) * self.job.on_gpu
        return queries * (self.itemsize * sizes.output + 8 * sizes.index_heads * sizes.index_dim) + scores

    def _multiplied_widths(self) -> tuple[int, int]:
        """The widths of the key and the value that the kernels multiply a query with, over all heads."""
        return self.sizes.query, self.sizes.output

    def _key_rows(self, forward: float, backward: float, *, refetched: bool = True) -> float:
        """The rows that a fetch of attention's sends in all. While only the indexers train, backward needs none."""
        again = self.job.checkpointed or (refetched and self.job.refetch_keys)
        return forward + self.job.stage.trains_model * (backward + forward * again)

    def _index_rows(self, forward: float, backward: float) -> float:
        """The same for a fetch of the indexer's, which a recomputed layer never needs."""
        return self.owns_indexer * (forward + backward if self.job.stage.trains_indexers else forward * self.selects)

    def _attended_keys(self) -> float:
        """The keys of a document's mean query, as are the next two."""
        document = self.job.longest_document
        return self._mean_of_first(self.sizes.topk if self.selects else document, document)

    def _scored_keys(self) -> float:
        return (self.job.longest_document + 1) / 2

    def _loss_keys(self) -> float:
        return self._attended_keys()

    @staticmethod
    def _mean_of_first(most: int, keys: int) -> float:
        """The mean of `min(most, n)`, over `n` from 1 to `keys`."""
        most = min(most, keys)
        return most - most * (most - 1) / 2 / max(1, keys)

    def _gradients(self, queries: int) -> int:
        """Of the queries and the output. Sparse kernels do not read the output, so its gradient takes its place."""
        return queries * self.itemsize * (self.sizes.query + self.sizes.output * (not self.selects))

    def _dense_scratch(self, queries: int) -> int:
        """A GPU holds the logits' gradients for some of the queries."""
        values = queries * self.job.longest_document * self.sizes.heads
        return self.itemsize * min(DENSE_WEIGHTS, values) * self.job.on_gpu

    def _sparse_scratch(self, queries: int, slots: int) -> int:
        """On a GPU, each selected key has a probability and a logit's gradient a head, and a row of gradient."""
        values = queries * slots * (2 * self.sizes.heads + self.sizes.keys)
        return self.itemsize * min(SPARSE_SCRATCH, values) * self.job.on_gpu
