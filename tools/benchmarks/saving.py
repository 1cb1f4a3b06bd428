"""How the ranks share an export, and the Python time of a save and an export at full size."""

import pickle
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
from peft import LoraConfig
from torch import Tensor
from torch.distributed.checkpoint import DefaultSavePlanner, FileSystemWriter
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import SavePlan, TensorWriteData, WriteItem, WriteItemType
from torch.distributed.checkpoint.storage import WriteResult
from torch.distributed.tensor import DTensor
from transformers import AutoConfig, AutoModelForCausalLM

from longshard.collectives import hosts
from longshard.dtensor import as_dtensor, init_mesh
from longshard.fully_shard import local_part
from longshard.models import build_on_meta
from longshard.storage import boxes_of
from longshard.storage.checkpoints.shard_files import StagedShards, join_metadata
from longshard.storage.tensors.parallel_writing import WritePlan
from longshard.storage.tensors.writing import write_index
from longshard.train import export_pretrained, parallelize, shard_batch, unshard
from longshard.train.weights.contents import own_items

from .measure import alone, check, distance, on_ranks
from .step import build_model

_MESHES = {"plain": (1, 1), "ep=4": (4, 1), "2 replicas": (1, 2), "ep=2, 2 replicas": (2, 2)}
"""Each mesh's `ep` and number of replicas."""


def export() -> None:
    """Measure each of 4 ranks' share of an export's bytes, and check transformers' logits on the result."""
    for name, (ep, replicas) in _MESHES.items():
        for lora in (False, True):
            with tempfile.TemporaryDirectory() as folder:
                sizes, errors = zip(*on_ranks(4, _export, Path(folder, "model"), ep, replicas, lora), strict=True)
            shares = ", ".join(f"{size / sum(sizes):.1%}" for size in sizes)
            print(f"{name}{', merged LoRA' * lora}: {shares} of {sum(sizes) / 2**20:.0f} MiB")
            check("the largest share is", max(sizes) / sum(sizes), 0.35)
            check("the logits differ by", max(errors), 1e-5)


def _export(folder: Path, ep: int, replicas: int, lora: bool) -> tuple[int, float]:
    """Return the bytes of the files that this rank has opened for writing, and the logits' relative error."""
    mesh, opened = init_mesh(cp=2, dp_replicate=replicas, device_type="cpu"), set[str]()
    adapter = LoraConfig(r=4, init_lora_weights=False) if lora else None
    model = parallelize(build_model(), mesh, ep=ep, lora=adapter)

    def note(event: str, arguments: tuple) -> None:
        if event == "open" and set(arguments[1] or "") & set("w+"):
            opened.add(Path(str(arguments[0])).name)

    sys.addaudithook(note)
    export_pretrained(model, folder)
    size = sum(file.stat().st_size for file in folder.iterdir() if file.name in opened)
    ids = torch.arange(64)[None]
    with torch.no_grad():
        micro = shard_batch({"input_ids": ids}, mesh)
        expected, found = (
            unshard(model(**micro).logits, micro),
            AutoModelForCausalLM.from_pretrained(folder)(ids).logits,
        )
    return size, distance(found.numpy(), expected.numpy())


def saving(ranks: int = 256, ep: int = 256, torch_planner: bool = True) -> None:
    """Time the first rank's planning of a save and an export of DeepSeek-V3.2. torch's planner takes minutes."""
    with tempfile.TemporaryDirectory() as folder:
        alone(_plan, Path(folder), ranks, ep, torch_planner)


def _plan(folder: Path, ranks: int, ep: int, torch_planner: bool) -> None:
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.destroy_process_group()
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
    hosts.all_gather_bytes = lambda group, mine, *_: [mine] * group.size()  # there are no other ranks
    model = parallelize(build_on_meta(AutoConfig.for_model("deepseek_v32")), init_mesh(cp=8, device_type="cpu"), ep=ep)

    def plan_export() -> None:
        items, _ = own_items(model, None)
        plan = WritePlan(0, ranks, range(ranks), items, {})
        write_index(folder, plan.places, total := sum(item.size for item in items))
        own = sum(item.size for file in plan.own_files.values() for item in file)
        print(f"Export: {len(items):,} tensors in {len(set(plan.places.values()))} files.", end=" ")
        print(f"The first rank writes {own / 2**30:.1f} of {total / 2**30:,.0f} GiB.")

    _report("planning it, and writing the index", plan_export)
    tensors = {}
    for name, parameter in model.named_parameters():
        tensors |= {f"{name}/{field}": _one_column(parameter) for field in ("weight", "exp_avg", "exp_avg_sq")}
        tensors[f"{name}/step"] = torch.zeros(())
    print(f"Save: {len(tensors):,} tensors, cut to one column so that only their number counts.")
    staged = []
    _report("planning and staging, while training waits", lambda: staged.append(StagedShards(tensors, {})))
    _report("writing the shards", lambda: staged[0].write(folder))
    for rank in range(1, ranks):  # as large as theirs would be, or larger
        shutil.copy(folder / ".metadata-0", folder / f".metadata-{rank}")
    _report("joining the metadata", lambda: join_metadata(folder, ranks))
    if torch_planner:
        plans = [pickle.dumps(_local_plan(tensors, rank)) for rank in range(ranks)]
        _report("torch's planning and metadata instead", lambda: _coordinate(plans, folder))


def _report(what: str, work: Callable[[], object]) -> None:
    began = time.process_time()
    work()
    print(f"  {time.process_time() - began:6.1f} s for {what}", flush=True)


def _one_column(parameter: DTensor) -> Tensor:
    local, shape = local_part(parameter).shape, parameter.shape
    if parameter.ndim > 1:
        local, shape = (torch.Size([*sizes[:-1], 1]) for sizes in (local, shape))
    return as_dtensor(torch.zeros(local), parameter.device_mesh, parameter.placements, shape)


def _local_plan(tensors: dict[str, Tensor], rank: int) -> SavePlan:
    """Return the plan that torch's planner makes on that rank, without the empty shards."""
    items = []
    for key, tensor in tensors.items():
        boxes = boxes_of(tensor)
        if (box := boxes.replicas[0].get(rank) if isinstance(tensor, DTensor) else boxes.own) is not None:
            chunk = ChunkStorageMetadata(torch.Size(each.start for each in box), torch.Size(map(len, box)))
            data = TensorWriteData(chunk, TensorProperties(tensor.dtype), tensor.shape)
            items.append(WriteItem(MetadataIndex(key, chunk.offsets), WriteItemType.SHARD, tensor_data=data))
    return SavePlan(items, planner_data={key: (key,) for key in tensors})


def _coordinate(pickled_plans: list[bytes], folder: Path) -> None:
    """Do the first rank's part in `torch.distributed.checkpoint.save`, without the network and the ranks' results."""
    plans, metadata = DefaultSavePlanner().create_global_plan(list(map(pickle.loads, pickled_plans)))
    for plan in plans:
        pickle.dumps(plan)
    FileSystemWriter(folder).finish(metadata, [[WriteResult(i.index, 0, None) for i in plan.items] for plan in plans])
