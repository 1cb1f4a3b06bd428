"""One rank of a training step of any size, on shapes alone. The attention kernels get their memory, but do not run.

`python -m tests.support.pretend.full_size --help` runs one step, and shows which lines wait, send and hold memory.
"""

import argparse
import ast
import gc
import multiprocessing
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from typing import NamedTuple

import torch
import torch.distributed as dist
from transformers import AutoConfig

from longshard.collectives import FetchPlan
from longshard.dtensor import Assignment, init_mesh
from longshard.fully_shard import clip_grad_norm_
from longshard.models import build_on_meta, spec_of
from longshard.models.internal import NGrams
from longshard.planning import Job, Weights
from longshard.train import ParallelOptions, shard_batch
from longshard.train.lora.adding import add_lora
from longshard.train.modules.packed_weights import released_packings
from longshard.train.options import BF16
from longshard.train.stages import Stage
from longshard.train.weights.loading import allocate, build

from . import kernels, log, memory
from .installing import install


class Run(NamedTuple):
    """By default DeepSeek-V3.2 on 256 ranks, with one document in each CP group."""

    model: str = "deepseek_v32"
    layers: int = 0
    """Fewer layers than the model has, of which the first has no experts; 0 for all."""
    stage: str = "sparse"
    ranks: int = 256
    cp: int = 8
    ep: int = 256
    replicas: int = 1
    tokens: int = 16384
    """The tokens on each rank."""
    documents: int = 1
    popular: float = 1.0
    """The load of this rank's first expert, divided by the mean load."""
    device_type: str = "cuda"
    """Whose kernels it takes: a GPU's, or with `"npu"` Ascend's."""
    lora: int = 0
    """The adapters' rank."""
    lora_experts: bool = False
    """Whether the routed experts have adapters too."""
    quantized: bool = False
    """Whether the weights are stored as the type's release stores them, in FP8 or FP4."""
    options: tuple[tuple[str, object], ...] = ()
    """More keywords for `parallelize`. Activation checkpointing is on unless they turn it off."""
    changes: tuple[tuple[str, object], ...] = ()
    """The changes to the type's default config."""

    def lengths(self):
        return [len(part) for part in torch.arange(self.tokens * self.cp).chunk(self.documents)]

    def fullest_ranks(self):
        """Return the rank that fetches the most keys. A hybrid adds the second, which begins no document."""
        sizes = FetchPlan.visible(Assignment.balanced(self.tokens * self.cp, self.cp, self.lengths())).sizes
        is_hybrid = spec_of(config := self.config()).sizes(config).linear is not None
        return [sizes.index(max(sizes)), *[1] * (is_hybrid and self.cp > 1)]

    def config(self):
        changes = {"num_hidden_layers": self.layers} if self.layers else {}
        if self.layers and hasattr(AutoConfig.for_model(self.model), "first_k_dense_replace"):
            changes["first_k_dense_replace"] = 1
        if self.model == "minimax_m3_vl_text":  # transformers' defaults are not the release's
            kinds = [int(layer >= (1 if self.layers else 3)) for layer in range(self.layers or 60)]
            changes |= {"moe_layer_freq": kinds, "sparse_attention_config": {"sparse_attention_freq": kinds}}
            changes["partial_rotary_factor"] = 0.5
        return AutoConfig.for_model(self.model, **dict(self.changes) | changes)

    def parallel_options(self):
        options = {"stage": self.stage, "mp_policy": BF16, "activation_checkpointing": True, "ep": self.ep}
        if self.lora:
            from peft import LoraConfig

            options["lora"] = LoraConfig(r=self.lora)
            if self.lora_experts:
                options["lora"].target_modules = list(spec_of(self.config()).lora_targets)
                options["lora"].target_parameters = ["experts.gate_up_proj", "experts.down_proj"]
        return options | dict(self.options)

    def packings(self, model):
        return released_packings(model, {"quantization_config": {"quant_method": "fp8"}} if self.quantized else {})

    def job(self):
        """The same run, as `longshard plan` sees it."""
        config, options, stage = self.config(), self.parallel_options(), Stage(self.stage)
        model = build_on_meta(config)
        if self.lora:
            add_lora(model, options["lora"], initialize=False)
        return Job(
            spec_of(config).sizes(config),
            Weights.of(model, stage, self.packings(model)),
            stage,
            self.tokens * self.cp,
            self.ranks,
            self.cp,
            self.ep,
            self.replicas,
            lora=bool(self.lora),
            device_type=self.device_type,
            checkpointed=options["activation_checkpointing"],
            refetch_keys=options.get("refetch_keys", False),
            offloads_activations=options.get("offload_activations", False),
            offloads_weights="offload_policy" in options,
            document_length=self.lengths()[0],
        )


def simulate(run):
    """Return the `Log` of the fullest rank's step with AdamW, from a process of its own."""
    ranks = run.fullest_ranks()
    with ProcessPoolExecutor(len(ranks), multiprocessing.get_context("forkserver"), max_tasks_per_child=1) as pool:
        return max(pool.map(partial(_step, run), ranks), key=lambda record: record.peak)


def _step(run, rank):
    torch.set_num_threads(1)
    gc.freeze()  # or every collection would go through all of torch and transformers
    backend = install("npu" if run.device_type == "npu" else "pretend", shapes_only=True)
    dist.init_process_group(backend, store=dist.HashStore(), rank=rank, world_size=run.ranks)
    kernels.install(run.device_type)
    mesh, config = init_mesh(cp=run.cp, dp_replicate=run.replicas), run.config()
    options = ParallelOptions(**run.parallel_options())
    model = build(config, mesh, torch.bfloat16 if run.lora else torch.float32, options)
    allocate(model, mesh, options, run.packings(model))
    spec = spec_of(config)
    experts = spec.sizes(config).experts
    if spec.sizes(config).linear:
        kernels.install_fla()
    NGrams.rows = _table_rows
    for moe in spec.moes(model):
        moe.router.forward = partial(
            _route, moe.router.forward, experts, rank % run.ep * experts // run.ep, run.popular
        )

    # AdamW has its state from the second step on.
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter) if parameter.requires_grad else None
    optimizer.step()
    optimizer.zero_grad()

    positions = torch.cat([torch.arange(length) for length in run.lengths()])
    ids = torch.zeros_like(positions)[None]
    with log.recording() as record:
        model(**shard_batch({"input_ids": ids, "labels": ids, "position_ids": positions[None]}, mesh)).loss.backward()
        clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    return record


def _table_rows(ngrams, history):
    """The rows that the tokens read, with values. They are spread evenly, and none occurs twice."""
    count = history.shape[1] * ngrams.lookups
    return memory.to_device((torch.arange(count) * len(ngrams.table.weight) // count).view(1, -1, ngrams.lookups))


def _route(forward, experts, first, popular, *args, **kwargs):
    """A router's `forward`, whose choices have values. They are random, and the same in every layer."""
    *others, chosen = forward(*args, **kwargs)
    return *others, memory.to_device((_choices(*chosen.shape, experts, popular) + first) % experts)


@cache
def _choices(tokens, per_token, experts, popular):
    generator = torch.Generator().manual_seed(0)
    # Each block of tokens shares out a permutation of the experts, so that all get the same number.
    block = experts // per_token
    draws = torch.rand(-(-tokens // block), experts, generator=generator).argsort(1)[:, : block * per_token]
    chosen = draws.reshape(-1, per_token)[:tokens].clone()
    without = (chosen != 0).all(1).nonzero()[:, 0]
    more = round((popular - 1) * tokens * per_token / experts)
    chosen[without[torch.randperm(len(without), generator=generator)[:more]], 0] = 0
    return chosen


def _show(record):
    print(f"Peak {record.peak / 2**30:.2f} GiB, at {record.peak_at}; pinned {record.pinned_peak / 2**30:.2f} GiB")
    for site, size in record.peak_by_site.most_common(30):
        print(f"  {size / 2**30:8.3f} {site}")
    print(f"{record.launches.total():,} launches")
    for title, events in (("Host waits", record.waits), ("Pageable copies", record.pageable)):
        print(title)
        for (kind, site, backward), count in Counter((e.kind, e.site, e.backward) for e in events).items():
            print(f"  {count:5} {kind}, {site}{', in backward' * backward}")
    print("Collectives, and their GiB")
    groups = {}
    for each in record.collectives:
        where = "hosts" if each.on_host else f"{len(each.ranks)} ranks"
        groups.setdefault(f"{each.kind} of {where}, {each.site}{', in backward' * each.backward}", []).append(each.sent)
    for title, sent in groups.items():
        print(f"  {len(sent):5} {sum(sent) / 2**30:8.3f} {title}")


def _keyword(text):
    name, _, value = text.partition("=")
    return name, ast.literal_eval(value)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=Run.__doc__)
    for name, default in Run._field_defaults.items():
        if isinstance(default, tuple):
            parser.add_argument(
                f"--{name[:-1]}", dest=name, type=_keyword, action="append", default=[], metavar="NAME=VALUE"
            )
        else:
            parser.add_argument(f"--{name}", type=type(default), default=default)
    _show(simulate(Run(**vars(parser.parse_args()))))
