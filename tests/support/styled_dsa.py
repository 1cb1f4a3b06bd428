"""A DSA layer of modules, styled in any of the ways that the library offers, and its one-process reference."""

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from longshard import dsa, kernels
from longshard.dtensor import Assignment, SequenceLayout
from tests.support.compare import assert_near
from tests.support.dsa_inputs import dsa_layer, leaves, random_inputs, with_gradients

KEYS = ("key", "key_rope", "key_index")


class Wrapped(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args, layout=None, **kwargs):
        return self.function(*args, **kwargs)


class Layer(nn.Module):
    """Its modules are named after the operators they run, so that it can stand in for `longshard.kernels`."""

    def __init__(self, mesh, *, overlap=False, cache=False, topk=5, **options):
        super().__init__()
        self.topk, self.cache = topk, dsa.DSASequenceReplicateCache() if cache else None
        self.make = nn.ModuleDict({name: Wrapped(torch.clone) for name in KEYS})
        sparse = ("lightning_indexer", "sparse_attention", "sparse_indexer_loss")
        dense = ("indexer_softmax_stats", "dense_attention", "dense_indexer_loss")
        for name in sparse if topk else dense:
            self.add_module(name, Wrapped(getattr(dsa, name)))
        indexer, attention, loss = (self.get_submodule(name) for name in (sparse if topk else dense))

        options = {"use_local_output": True} | options
        shared = options | {"shared_replicate_cache": self.cache}
        places = {} if topk else {"topk_index": None, "query_rope_index": 3, "key_rope_index": 4}
        key, rope, index = self.make.values()
        for name, module, settings, handoffs in [
            ("DSAIndexer", indexer, options, {"key_handoff": index}),
            (
                "DSASparseAttention",
                attention,
                shared | places | {"share_key_value": cache},
                {"key_handoff": key, "value_handoff": key, "key_rope_handoff": rope},
            ),
            (
                "DSAIndexerLoss",
                loss,
                shared | {"loss_variant": "Sparse" if topk else "DENSE"},
                {"key_handoff": key, "key_indexer_handoff": index, "key_rope_handoff": rope},
            ),
        ]:
            style = getattr(dsa, f"{'Async' if overlap else ''}{name}ContextParallel")(**settings)
            style.apply(module, mesh, **(handoffs if overlap else {}))

    def produce(self, tensors):
        return tensors | {name: self.make[name](tensors[name]) for name in KEYS}

    def consume(self, tensors, layout=None):
        ranged = {"layout": layout, "key_ranges": layout.key_ranges} if layout else {}
        return dsa_layer(self, tensors, topk=self.topk, **ranged)

    def forward(self, tensors, layout=None):
        return self.consume(self.produce(tensors), layout)


class Case:
    """One batch: this rank's leaves, and what one process gets for the whole."""

    def __init__(self, mesh, documents, *, balanced=False, batch=(2,), topk=5, **shapes):
        self.layout = (SequenceLayout.balanced if balanced else SequenceLayout.contiguous)(
            sum(documents), mesh, documents
        )
        self.dim, self.topk = len(batch), topk
        self.whole = leaves(random_inputs(sum(documents), batch=batch, **shapes))
        self.local = leaves({name: self.layout.shard(t, self.dim) for name, t in self.whole.items()})
        self.key_ranges = Assignment.contiguous(sum(documents), 1, documents).key_ranges(0)

    def expected(self, change=lambda tensors: tensors):
        results = dsa_layer(
            kernels, change(self.whole), topk=self.topk, key_ranges=self.key_ranges, backend="reference"
        )
        return with_gradients(results, self.whole)

    def check(self, results, change=lambda tensors: tensors):
        """Backpropagates through `results`, and compares them and every gradient."""
        results = {name: local_part(name, tensor) for name, tensor in results.items()}
        (results["output"].sin().sum() + 0.7 * results["loss"]).backward()
        found = results | {f"d_{name}": leaf.grad for name, leaf in self.local.items()}
        for name, wanted in self.expected(change).items():
            if name in found or name.startswith("d_"):
                dim = self.dim + name.endswith(("max", "sum"))
                assert_near(found[name], wanted if name == "loss" else self.layout.shard(wanted, dim), 1e-9, name)
        for leaf in self.local.values():
            leaf.grad = None


def local_part(name, tensor):
    if not isinstance(tensor, DTensor):
        return tensor
    return tensor.full_tensor() if name == "loss" else tensor.to_local()
