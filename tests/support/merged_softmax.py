"""A layer whose softmax covers several sets of keys, beside its formulas in fp64."""

import torch

from longshard import kernels
from tests.support.compare import BF16_TOLERANCE, assert_near
from tests.support.dsa_inputs import SCALE, latent_inputs, leaves, random_inputs

# The batch's two rows have 18 queries, and a piece of the absorbed form has 16.
QUERIES, KEYS, HEADS, TOPK = 9, 24, 6, 4
EXPANDED_QUERIES = 14
"""With fewer, the absorbed form would be cheaper."""


class Layer:
    """One form of attention on each query's older keys, of which the first queries have none."""

    def __init__(self, form, operators, dtype=torch.float32, device="cpu", **keywords):
        self.sparse, self.latent, self.operators = "sparse" in form, "latent" in form, operators
        self.tolerance = BF16_TOLERANCE if dtype == torch.bfloat16 else 2e-5
        options, self.queries = {"batch": (2,), "dtype": dtype}, EXPANDED_QUERIES if "expanded" in form else QUERIES
        if self.latent:
            x = latent_inputs(self.queries, KEYS, rank=40 if "expanded" in form else 7, **options)
        else:
            x = random_inputs(QUERIES, KEYS, **options, **({"key_heads": 2, "value": 3} if "grouped" in form else {}))
        x = {name: tensor.to(device) for name, tensor in x.items()}
        self.x, self.exact = leaves(x), leaves(x, torch.float64)
        ends = (torch.arange(self.queries) - 2).clamp_min(0)
        self.older, self.window = torch.stack([0 * ends, ends], 1), torch.stack([ends, ends + 4], 1)
        self.keywords, self.options = keywords, {"scale": SCALE, **keywords}
        self.index = [self.x[name] for name in ("query_index", "key_index", "weights")]
        self.indices = kernels.lightning_indexer(*self.index, topk=TOPK, key_ranges=self.older, backend="torch")

    def attend(self, ranges=None, **options):
        """On the older keys, or densely on `ranges`."""
        x, indices = self.x, self.indices if self.sparse and ranges is None else None
        options |= self.options | {"key_ranges": self.older if ranges is None else ranges}
        rope, sides = (x["query_rope"], x["key_rope"]), (x["query"], x["key"])
        if self.latent:
            return self.operators.latent_attention(
                *sides, x["to_key"], x["to_value"], *rope, topk_indices=indices, **options
            )
        if indices is None:
            return self.operators.dense_attention(*sides, x.get("value", x["key"]), *rope, **options)
        return self.operators.sparse_attention(*sides, x.get("value", x["key"]), indices, *rope, **options)

    def loss(self, stats, **options):
        x, indices = self.x, self.indices if self.sparse else None
        options |= self.options | {"key_ranges": self.older}
        rope, sides = {"query_rope": x["query_rope"], "key_rope": x["key_rope"]}, (x["query"], x["key"])
        if self.latent:
            tensors = (*sides, x["to_key"], *self.index, *stats)
            return self.operators.latent_indexer_loss(*tensors, topk_indices=indices, **rope, **options)
        if self.sparse:
            return self.operators.sparse_indexer_loss(*sides, *self.index, indices, *stats, **rope, **options)
        index_stats = self.operators.indexer_softmax_stats(*self.index, key_ranges=self.older, **self.keywords)
        return self.operators.dense_indexer_loss(*sides, *self.index, *stats, *index_stats, **rope, **options)

    def visible(self, ranges=None):
        """`[B or 1, S, 1, T]`."""
        keys = torch.arange(KEYS, device=self.indices.device)
        if self.sparse and ranges is None:
            return (self.indices[..., None] == keys).any(3)
        start, end = (self.older if ranges is None else ranges).to(keys.device)[None, :, None].split(1, 3)
        return (start <= keys) & (keys < end)

    def logits_and_values(self):
        x = self.exact
        key, key_rope, value = (
            x.get(name, x["key"]).repeat_interleave(HEADS // x["key"].shape[2], 2)
            for name in ("key", "key_rope", "value")
        )
        if self.latent:
            key, value = (torch.einsum("btnc,cnd->btnd", key, x[name]) for name in ("to_key", "to_value"))
        query, key = torch.cat([x["query"], x["query_rope"]], 3), torch.cat([key, key_rope], 3)
        return SCALE * torch.einsum("bsnd,btnd->bsnt", query, key), value

    def probabilities(self, visible):
        return self.logits_and_values()[0].detach().masked_fill(~visible, -torch.inf).softmax(3).nan_to_num()

    def divergence(self, target):
        """From a target `[B, S, T]`."""
        x = self.exact
        dots = torch.einsum("bsid,btd->bsit", x["query_index"], x["key_index"][:, :, 0]).relu()
        scores = (x["weights"][..., None] * dots).sum(2).masked_fill(~self.visible()[:, :, 0], -1e9)
        return (target.xlogy(target) - target * scores.log_softmax(2)).sum()

    def assert_same(self, found, expected):
        assert_near(found, expected, self.tolerance)
        gradients = (
            torch.autograd.grad(result.sin().sum() if result.ndim else result, list(x.values()), materialize_grads=True)
            for result, x in ((found, self.x), (expected, self.exact))
        )
        for name, ours, theirs in zip(self.x, *gradients, strict=True):
            assert_near(ours, theirs, self.tolerance, name)
