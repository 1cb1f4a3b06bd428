"""Check an operator's arguments, convert them to the form that backends take, and convert the results back."""

import torch
from torch import Tensor

from .backend import (
    AttentionInputs,
    AttentionOutputs,
    BlockIndexerInputs,
    DeltaInputs,
    IndexerInputs,
    SoftmaxStats,
    Teacher,
    accumulation_dtype,
    state_shape,
)
from .ranges import to_device

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_INTEGERS = (torch.int32, torch.int64)


class CallContext:
    """The sizes of one call, read from its query and key, against which every other argument is checked."""

    def __init__(self, query: Tensor, key: Tensor) -> None:
        _require_tensor("query", query)
        _require_tensor("key", key)
        if query.ndim not in (3, 4) or key.ndim != query.ndim:
            raise ValueError(
                "query and key must both be [batch, tokens, heads, width] or both [tokens, heads, width], "
                f"but they are {list(query.shape)} and {list(key.shape)}."
            )
        self._batch = tuple(query.shape[:-3])
        self._rows = query.shape[0] if self._batch else 1
        self._queries, self._heads = query.shape[-3:-1]
        self._keys, self._key_heads = key.shape[-3:-1]
        self._device = query.device
        if self._rows * self._keys >= 2**31:
            raise ValueError(f"Indices are int32, so a call takes under 2**31 keys, not {self._rows * self._keys:,}.")

    def attention(
        self,
        query: Tensor,
        key: Tensor,
        query_rope: Tensor | None,
        key_rope: Tensor | None,
        scale: float,
        latent: bool = False,
    ) -> AttentionInputs:
        """Check attention's inputs. With `latent`, the key has one head and may have any width."""
        if isinstance(scale, Tensor) and scale.requires_grad and torch.is_grad_enabled():
            raise ValueError("scale gets no gradient. To learn it, multiply the query by it.")
        if latent and self._key_heads != 1:
            raise ValueError(f"The latent operators take one key head, not {self._key_heads}.")
        if not self._heads or not self._key_heads or self._heads % self._key_heads:
            raise ValueError(f"The {self._heads} query heads are no multiple of the {self._key_heads} key heads.")
        if query_rope is None and key_rope is None:
            query_rope, key_rope = query.new_empty(*query.shape[:-1], 0), key.new_empty(*key.shape[:-1], 0)
        elif query_rope is None or key_rope is None:
            raise ValueError("Pass both query_rope and key_rope, or neither.")
        queries, keys = (self._queries, self._heads), (self._keys, self._key_heads)
        return AttentionInputs(
            self._flatten("query", query, (*queries, None), _FLOATS),
            self._flatten("key", key, (*keys, None if latent else query.shape[-1]), (query.dtype,)),
            self._flatten("query_rope", query_rope, (*queries, None), (query.dtype,)),
            self._flatten("key_rope", key_rope, (*keys, query_rope.shape[-1]), (query.dtype,)),
            float(scale),
        )

    def value(self, value: Tensor, key: Tensor, attention: AttentionInputs) -> Tensor:
        """Check the value. If it is the key itself, the result is `attention.key` itself."""
        if value is key:
            return attention.key
        return self._flatten("value", value, (self._keys, self._key_heads, None), (key.dtype,))

    def expansion(self, name: str, matrices: Tensor, attention: AttentionInputs, width: int | None) -> Tensor:
        """Check an expansion `[C, N, width]`. A `width` of `None` allows any."""
        self._check_exact(name, matrices, (attention.key.shape[2], self._heads, width), (attention.key.dtype,))
        return matrices

    def visible_keys(
        self, topk_indices: Tensor | None, key_ranges: Tensor | None, check: bool
    ) -> tuple[Tensor | None, Tensor | None]:
        """Check the indices and the ranges of a latent call, which is dense if it has no indices."""
        return (
            (None, self.ranges(key_ranges)) if topk_indices is None else self.selection(topk_indices, key_ranges, check)
        )

    def indexer(self, query: Tensor, key: Tensor, weights: Tensor) -> IndexerInputs:
        """Check the indexer's inputs, and drop the head dimension of its key."""
        query, key = self.block_indexer(query, key)
        return IndexerInputs(query, key, self._flatten("weights", weights, (self._queries, query.shape[1]), _FLOATS))

    def block_indexer(self, query: Tensor, key: Tensor, heads: int | None = None) -> BlockIndexerInputs:
        """Check an indexer's query and key, and drop the key's head dimension. `heads=None` allows any number."""
        query = self._flatten("The index query", query, (self._queries, heads, None), _FLOATS)
        key = self._flatten("The index key", key, (self._keys, 1, query.shape[2]), (query.dtype,))
        return BlockIndexerInputs(query, key[:, 0])

    def delta(self, query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor) -> DeltaInputs:
        """Check the delta rule's inputs, give the log decay a last dimension, and upcast it and beta."""
        tokens, key_heads, width = query.shape[-3:]
        query = self._flatten("query", query, (tokens, key_heads, width), _FLOATS)
        key = self._flatten("key", key, (tokens, key_heads, width), (query.dtype,))
        value = self._flatten("value", value, (tokens, None, None), (query.dtype,))
        heads, dtype = value.shape[1], accumulation_dtype(query)
        if not key_heads or heads % key_heads:
            raise ValueError(f"The {heads} value heads are no multiple of the {key_heads} key heads.")
        _require_tensor("log_decay", log_decay)
        channels = (width,) if log_decay.ndim == len(self._batch) + 3 else ()
        log_decay = self._flatten("log_decay", log_decay, (tokens, heads, *channels), _FLOATS).to(dtype)
        beta = self._flatten("beta", beta, (tokens, heads), _FLOATS).to(dtype)
        require(~(log_decay > 0), "log_decay must be at most 0. Pass the logarithm of the decay.")
        return DeltaInputs(query, key, value, log_decay if channels else log_decay[..., None], beta)

    def states(self, states: Tensor, inputs: DeltaInputs, sequences: int) -> Tensor:
        """Check the delta rule's initial states, of which each row has `sequences`."""
        return self._flatten("initial_state", states, (sequences, *state_shape(inputs)), (inputs.beta.dtype,))

    def ranges(self, key_ranges: Tensor | None) -> Tensor:
        """Check the key ranges, or make causal ones, and offset them to the flattened batch."""
        if key_ranges is None:
            if self._queries != self._keys:
                raise ValueError(
                    f"With {self._queries} queries and {self._keys} keys, causality is ambiguous. Pass key_ranges, "
                    "the keys [start, end) of each query; under context parallelism, layout.key_ranges."
                )
            ends = torch.arange(1, self._keys + 1, device="cpu")
            key_ranges = torch.stack([torch.zeros_like(ends), ends], 1)
        _require_tensor("key_ranges", key_ranges)
        shared = (self._queries, 2)
        if key_ranges.shape not in (shared, (*self._batch, *shared)) or key_ranges.dtype not in _INTEGERS:
            raise ValueError(
                f"key_ranges must be int32 or int64 {list(shared)}, with or without the batch dimension, "
                f"not {key_ranges.dtype} {list(key_ranges.shape)}."
            )
        start, end = key_ranges.unbind(-1)
        require((start >= 0) & (start <= end) & (end <= self._keys), "key_ranges needs 0 <= start <= end <= keys.")
        return (key_ranges + self._key_offsets(key_ranges)).flatten(0, 1)

    def selection(self, topk_indices: Tensor, key_ranges: Tensor | None, check: bool) -> tuple[Tensor, Tensor | None]:
        """Return a sparse call's indices, and its ranges if it has any. Only `check` reads the indices' values."""
        indices = self._flatten("topk_indices", topk_indices, (self._queries, 1, None), _INTEGERS)[:, 0]
        if indices.shape[1] == 0:
            raise ValueError("topk_indices needs at least one slot a query; mark unused ones with -1.")
        ranges = None if key_ranges is None else self.ranges(key_ranges)
        if not check:
            return self._shift(indices, 1), ranges
        require((indices.amin(1) >= -1) & (indices.amax(1) < self._keys), "topk_indices must be key rows, or -1.")
        indices, unused = self._shift(indices, 1), indices < 0
        require(_distinct(indices, unused), "topk_indices names a key twice for one query. Mark unused slots with -1.")
        if ranges is not None:
            start, end = to_device(ranges, indices.device).split(1, 1)
            require(((indices >= start) & (indices < end)) | unused, "topk_indices names a key outside key_ranges.")
        return indices, ranges

    def blocks(self, block_indices: Tensor, ranges: Tensor, block_size: int, check: bool) -> Tensor:
        """Return a block call's indices `[S, G, K]`. Only `check` reads their values."""
        given = self._flatten("block_indices", block_indices, (self._queries, self._key_heads, None), _INTEGERS)
        if given.shape[2] == 0:
            raise ValueError("block_indices needs at least one slot a query; mark unused ones with -1.")
        indices = self._shift(given.flatten(1), 1).reshape(given.shape)
        if check:
            unused, (start, end) = given == -1, to_device(ranges, indices.device)[:, None].split(1, 2)
            require(
                ((indices >= start) & (indices < end) & ((indices - start) % block_size == 0)) | unused,
                "block_indices must hold -1 or a block's first key row: the start of the query's key range plus a "
                "multiple of block_size, below the range's end.",
            )
            require(
                ((indices[..., :-1] < indices[..., 1:]) & ~unused[..., :-1]) | unused[..., 1:],
                "block_indices must be distinct and ascending for each query and key head, with any -1 last.",
            )
        return indices

    def teacher(
        self,
        attention: AttentionInputs,
        stats: tuple[Tensor, Tensor],
        head_weights: Tensor | None,
        target: Tensor | None = None,
        indices: Tensor | None = None,
        check_target: bool = True,
    ) -> Teacher:
        """Check what a loss is given about attention, and normalize the head weights."""
        flat_stats, dtype = self._stats(*stats), accumulation_dtype(attention.query)
        if target is not None:
            if indices is None:
                raise ValueError("Only a sparse loss takes a target. Pass topk_indices too, or no target.")
            if head_weights is not None:
                raise ValueError("A target is already averaged over the heads. Pass head_weights or target, not both.")
            target = (
                self._flatten("target", target, (self._queries, 1, indices.shape[1]), _FLOATS)[:, 0].detach().to(dtype)
            )
            if check_target:
                require(~(target < 0) | (indices < 0), "target must not be negative in a slot that is used.")
        if head_weights is not None:
            weights = (
                self._flatten("head_weights", head_weights, (self._queries, self._heads), _FLOATS).detach().to(dtype)
            )
            # For a query without keys, weights that come from its log-sum-exp are 0 or NaN.
            weights = weights.masked_fill(flat_stats.sum == 0, 1)
            weight_sum = weights.sum(1, keepdim=True)
            require(
                ~((weights < 0) | (weight_sum == 0)), "head_weights must not be negative, nor all zero for a query."
            )
            head_weights = (weights / weight_sum).contiguous()
        return Teacher(flat_stats, head_weights, target)

    def _stats(self, softmax_max: Tensor, softmax_sum: Tensor) -> SoftmaxStats:
        def flat(name: str, tensor: Tensor) -> Tensor:
            self._check(name, tensor, (self._key_heads, self._queries, self._heads // self._key_heads), _FLOATS)
            return tensor.detach().transpose(-3, -2).reshape(self._rows * self._queries, self._heads)

        return SoftmaxStats(flat("softmax_max", softmax_max), flat("softmax_sum", softmax_sum))

    def index_stats(self, softmax_max: Tensor, softmax_sum: Tensor) -> SoftmaxStats:
        """Check and flatten the indexer's softmax statistics."""
        self._check("softmax_max_index", softmax_max, (1, self._queries), _FLOATS)
        self._check("softmax_sum_index", softmax_sum, (1, self._queries), _FLOATS)
        return SoftmaxStats(softmax_max.detach().flatten(), softmax_sum.detach().flatten())

    def indices_result(self, indices: Tensor) -> Tensor:
        """Convert a backend's indices to `[B, S, 1, topk]`, counted from each batch row's first key."""
        return self._shift(indices, -1).reshape(*self._batch, self._queries, 1, indices.shape[1])

    def blocks_result(self, indices: Tensor) -> Tensor:
        """Convert a backend's block indices to `[B, S, G, K]`, counted from each batch row's first key."""
        return self._shift(indices.flatten(1), -1).reshape(*self._batch, self._queries, *indices.shape[1:])

    def attention_result(self, outputs: AttentionOutputs, with_lse: bool) -> tuple[Tensor, ...]:
        """Convert a backend's results to the tuple that the attention operators return."""
        output, stats, target = outputs
        grouped = (*self._batch, self._queries, self._key_heads, self._heads // self._key_heads)
        row_max, row_sum = (s.detach().reshape(grouped).transpose(-3, -2).contiguous() for s in stats)
        by_query = [
            output,
            *([_log_sum_exp(stats)] if with_lse else []),
            *([] if target is None else [target[:, None]]),
        ]
        output, *others = (tensor.reshape(*self._batch, self._queries, *tensor.shape[1:]) for tensor in by_query)
        return output, row_max, row_sum, *others

    def index_stats_result(self, stats: SoftmaxStats) -> tuple[Tensor, Tensor]:
        """Convert the indexer's statistics to `[B, 1, S]`."""
        row_max, row_sum = (s.detach().reshape(*self._batch, 1, self._queries) for s in stats)
        return row_max, row_sum

    def _key_offsets(self, like: Tensor) -> Tensor:
        """Return `[rows, 1, 1]`: where each batch row's keys begin once the rows are laid end to end."""
        return torch.arange(self._rows, dtype=like.dtype, device=like.device)[:, None, None] * self._keys

    def _shift(self, indices: Tensor, sign: int) -> Tensor:
        if self._rows == 1:
            return indices
        rows = indices.unflatten(0, (self._rows, self._queries))
        return torch.where(rows < 0, rows, rows + sign * self._key_offsets(rows)).flatten(0, 1)

    def _flatten(
        self, name: str, tensor: Tensor, shape: tuple[int | None, ...], types: tuple[torch.dtype, ...]
    ) -> Tensor:
        self._check(name, tensor, shape, types)
        return tensor.flatten(0, len(self._batch))

    def _check(self, name: str, tensor: Tensor, shape: tuple[int | None, ...], types: tuple[torch.dtype, ...]) -> None:
        self._check_exact(name, tensor, (*self._batch, *shape), types)

    def _check_exact(
        self, name: str, tensor: Tensor, wanted: tuple[int | None, ...], types: tuple[torch.dtype, ...]
    ) -> None:
        _require_tensor(name, tensor)
        pairs = zip(wanted, tensor.shape, strict=True)
        if tensor.ndim != len(wanted) or any(want is not None and want != size for want, size in pairs):
            sizes = ", ".join("any" if size is None else str(size) for size in wanted)
            raise ValueError(f"{name} must have the shape [{sizes}] in this call, not {list(tensor.shape)}.")
        if tensor.dtype not in types:
            raise ValueError(f"{name} must be {' or '.join(map(str, types))} in this call, not {tensor.dtype}.")
        if tensor.device != self._device:
            raise ValueError(f"{name} is on {tensor.device}, but the query is on {self._device}.")


def _log_sum_exp(stats: SoftmaxStats) -> Tensor:
    # Masked on both sides of the logarithm, so that a query without keys passes on no gradient, not even a NaN.
    empty = stats.sum == 0
    return (stats.max + stats.sum.masked_fill(empty, 1).log()).masked_fill(empty, -torch.inf)


def _distinct(indices: Tensor, unused: Tensor) -> Tensor:
    """Return a tensor that is all true if no query names a key twice.

    Sorting the indices would cost as much as selecting them. So they are sorted only if the host can see that they are
    out of order, and otherwise only neighbours are compared.
    """
    before, after = indices[:, :-1], indices[:, 1:]
    if _host_may_read(indices) and not (((before < after) & ~unused[:, :-1]) | unused[:, 1:]).all():
        ordered = indices.sort().values
        return (ordered.diff() != 0) | (ordered[:, 1:] < 0)
    return (before != after) | unused[:, 1:]


def _host_may_read(tensor: Tensor) -> bool:
    # An NPU has no device-side assertion, so there the host does wait.
    return not tensor.is_cuda and not tensor.is_meta and not torch.compiler.is_compiling()


def _require_tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise ValueError(f"{name} must be a tensor, not a {type(value).__name__}.")


def require_count(name: str, value: int, least: int) -> None:
    """Check that an argument is an integer from `least` on that fits an index."""
    if not isinstance(value, int | torch.SymInt) or not least <= value < 2**31:
        raise ValueError(f"{name} must be an integer of at least {least} and below 2**31, not {value!r}.")


def require(condition: Tensor, message: str) -> None:
    """Check a condition without making the host wait for a GPU, and without breaking a compiled graph.

    On a GPU or in a compiled graph, it becomes an asynchronous assertion. Elsewhere it raises `ValueError`.
    """
    if _host_may_read(condition):
        if not condition.all():
            raise ValueError(message)
    else:
        torch._assert_async(condition.all(), message)
