"""Run the step that `longshard verify` checks on the mesh, and gather its results."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate, pairwise

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from longshard.collectives.internal import gather_on_first
from longshard.dsa import Selection
from longshard.models import Sizes, spec_of
from longshard.models.internal import Choices, Document, Outcome, added_heads
from longshard.train import ParallelOptions, load_pretrained, parallel_state, parallelize, shard_batch, unshard
from longshard.train.internal import gathered

from .case import Case


def parallel_step(case: Case, mesh: DeviceMesh, options: ParallelOptions) -> tuple[Outcome, list[Choices]] | None:
    """Run the step on every rank. The first gets the whole gradients and every data rank's choices, the rest `None`."""
    folder, keywords = case.folder, options.keywords()
    model = load_pretrained(folder, mesh, **keywords) if folder else parallelize(case.model(), mesh, **keywords)
    case.fill_adapters(model)
    data_rank, cp_rank = divmod(dist.get_rank(), mesh["cp"].size())
    documents = case.documents(data_rank)
    bounds = [0, *accumulate(len(document["input_ids"]) for document in documents)]
    micro = shard_batch(_packed(documents, bounds), mesh)

    selections, experts = dict[int, Selection](), defaultdict[nn.Module, list[Tensor]](list)
    spec = spec_of(case.config)
    layers = spec.layers(model)
    routers = {number: layer.moe.router for number, layer in enumerate(layers) if layer.moe is not None}
    for router in routers.values():
        router.register_forward_hook(lambda module, _inputs, outputs: experts[module].append(outputs[2]))
    out = model(**micro, on_selection=selections.setdefault, output_router_logits=False)
    # These are gathered before backward, in which a checkpointed layer reports its keys and its experts again.
    all_keys = {n: unshard(selection.positions(), micro)[0].cpu() for n, selection in selections.items()}
    all_experts = {n: unshard(torch.cat(experts[router])[None], micro)[0].cpu() for n, router in routers.items()}
    out.loss.backward()

    sizes = spec.sizes(case.config)
    rate = sizes.index_rate
    first_keys = [0, *accumulate((stop - start) // rate for start, stop in pairwise(bounds[:-1]))]
    choices = [
        Choices(
            {layer: _numbered(indices[start:stop] - first_key, sizes) for layer, indices in all_keys.items()},
            {layer: chosen[start:stop].clone() for layer, chosen in all_experts.items()},
        )
        for (start, stop), first_key in zip(pairwise(bounds), first_keys, strict=True)
    ]
    is_first = dist.get_rank() == 0
    by_rank = gather_on_first(parallel_state(model).group, choices if cp_rank == 0 else [])

    gradients = {}
    for name, parameter in model.named_parameters():
        # transformers' model has no value heads, and the loss does not reach them.
        if (gradient := parameter.grad) is not None and name.partition(".")[0] not in added_heads(model.config):
            whole = gathered(gradient)
            parameter.grad = None
            if is_first:
                gradients[name] = whole.cpu()
    outcome = Outcome(out.lm_loss.detach().cpu(), out.indexer_loss.detach().cpu(), gradients)
    return (outcome, [choice for theirs in by_rank for choice in theirs]) if is_first else None


def _numbered(offsets: Tensor, sizes: Sizes) -> Tensor:
    """Turn the offsets of the selected keys or blocks in their document, `[tokens, heads, slots]`, into `Choices.keys`.

    One that lies before the document, or in the middle of a block, gets the index -1, which counts as a missing key.
    So does a query's tail, which is no choice.
    """
    size = sizes.keys_per_choice
    is_left_out = (offsets < 0) | (offsets % size != 0)
    if sizes.pool_size:
        is_left_out |= offsets // size == torch.arange(1, len(offsets) + 1)[:, None, None] // size
    return (offsets // size).masked_fill(is_left_out, -1).flatten(0, 1)


def _packed(documents: Sequence[Document], bounds: list[int]) -> dict[str, Tensor]:
    row = {name: torch.cat([document[name] for document in documents])[None] for name in ("input_ids", "labels")}
    return row | {"cu_seq_lens_q": torch.tensor(bounds)}
