"""Each rank's peak memory while a model of about 1 GiB is loaded and exported."""

import os
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from longshard.dtensor import init_mesh
from longshard.train import export_pretrained, load_pretrained

from .measure import measure
from .step import SHAPE

# Half of it is two tensors, the embedding and the head, and most of the rest is experts.
LARGE = {"vocab_size": 65536, "hidden_size": 1024, "num_hidden_layers": 3, "n_routed_experts": 32}
LARGE |= {"moe_intermediate_size": 640}


def save_models(folder: Path) -> float:
    """Returns the large one's GiB in memory."""
    for name, shape in (("small", SHAPE), ("large", SHAPE | LARGE)):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model("deepseek_v32", **shape))
        model.save_pretrained(folder / name, max_shard_size="300MB")
    return sum(tensor.nbytes for tensor in model.state_dict().values()) / 2**30


def load_and_export(rank: int, ranks: int, folder: Path, gib: float) -> None:
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(ranks), GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    mesh = init_mesh(cp=ranks, device_type="cpu", init_method=(folder / "store").as_uri())

    def round_trip(name: str) -> None:
        export_pretrained(load_pretrained(folder / name, mesh), folder / f"{name}-exported")

    round_trip("small")  # loads the code that a first call imports
    cost = measure(lambda: round_trip("large"))
    print(f"rank {rank}: {cost.seconds:.1f} s, {cost.gib:.2f} GiB, {cost.gib / gib:.0%} of the model's {gib:.2f} GiB")
    torch.distributed.destroy_process_group()
