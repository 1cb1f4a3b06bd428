"""Run `longshard train` under torchrun on two hosts, each of which is a network namespace."""

import json
import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from .measure import check

_FLAGS = "--cp 2 --ep 2 --device cpu --steps 12 --base-steps 4 --dense-steps 4 --save-every 6 --batch-size 2"


def hosts() -> None:
    """Compare the losses of a run across two hosts with those on one. It needs root and iproute2."""
    command = [str(Path(sys.executable).with_name("longshard")), "train", *_FLAGS.split(), "--output"]
    names = [f"longshard-{os.getpid()}-{host}" for host in (0, 1)]
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        subprocess.run([*command, f"{folder}/one"], check=True, stdout=subprocess.DEVNULL)
        for name in names:
            _ip(f"netns add {name}")
            stack.callback(_ip, f"netns delete {name}")
        _ip(f"link add wire netns {names[0]} type veth peer name wire netns {names[1]}")
        launchers = []
        for host, name in enumerate(names):
            for words in ("link set lo up", "link set wire up", f"address add 192.0.2.{host + 1}/24 dev wire"):
                _ip(f"-netns {name} {words}")
            placement = f"--nnodes 2 --node-rank {host} --master-addr 192.0.2.1 --nproc-per-node 1 --no-python"
            words = ["ip", "netns", "exec", name, sys.executable, "-m", "torch.distributed.run", *placement.split()]
            variables = os.environ | {"GLOO_SOCKET_IFNAME": "wire", "OMP_NUM_THREADS": "1"}
            launchers.append(subprocess.Popen([*words, *command, f"{folder}/two"], env=variables))
            stack.callback(launchers[-1].terminate)
        if any([launcher.wait(600) for launcher in launchers]):  # noqa: C419
            sys.exit("A host has failed.")
        one, two = (_losses(Path(folder, name)) for name in ("one", "two"))
    check(f"the losses of {len(one)} steps differ by at most", float(np.abs(one - two).max()), 1e-5)


def _ip(words: str) -> None:
    subprocess.run(["ip", *words.split()], check=True)


def _losses(output: Path) -> np.ndarray:
    lines = map(json.loads, (output / "metrics.jsonl").read_text().splitlines())
    return np.array([(line["lm_loss"], line["indexer_loss"]) for line in lines])
