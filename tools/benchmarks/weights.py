"""Each rank's peak memory while a model of about 1 GiB is loaded and exported."""

import tempfile
from pathlib import Path

import torch.distributed as dist

from longshard.dtensor import init_mesh
from longshard.train import export_pretrained, load_pretrained

from .measure import Cost, alone, measure, on_ranks
from .step import build_model

# Half of it is two tensors, the embedding and the head, and most of the rest is experts.
LARGE = {"vocab_size": 65536, "hidden_size": 1024, "num_hidden_layers": 3, "n_routed_experts": 32}
LARGE |= {"moe_intermediate_size": 640}


def weights(ranks: int = 4) -> None:
    """Measure what loading and exporting a model adds to each rank's peak memory, as a share of the whole model."""
    with tempfile.TemporaryDirectory() as folder:
        gib = alone(_save_models, Path(folder))
        for rank, cost in enumerate(on_ranks(ranks, _load_and_export, Path(folder))):
            print(f"rank {rank}: {cost.seconds:.1f} s, {cost.gib:.2f} GiB, {cost.gib / gib:.0%} of {gib:.2f} GiB")


def _save_models(folder: Path) -> float:
    """Save a small and a large model, and return the large one's size in GiB."""
    for name, changes in (("small", {}), ("large", LARGE)):
        model = build_model(**changes)
        model.save_pretrained(folder / name, max_shard_size="300MB")
    return sum(tensor.nbytes for tensor in model.state_dict().values()) / 2**30


def _load_and_export(folder: Path) -> Cost:
    mesh = init_mesh(cp=dist.get_world_size(), device_type="cpu")

    def round_trip(name: str) -> None:
        export_pretrained(load_pretrained(folder / name, mesh), folder / f"{name}-exported")

    round_trip("small")  # loads the code that a first call imports
    return measure(lambda: round_trip("large"))
