"""Time each kernel with up to a dozen block sizes, and write the fastest into the table that the backend reads.

Trial `n` gives every kernel its `n`-th candidate. The trials first run side by side on small inputs, where they compile
and are checked against the torch backend. Then they are timed one after another.
"""

import json
import math
import subprocess
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from unittest import mock

import torch
import typer
from triton.runtime.errors import OutOfResources, PTXASError

from longshard import kernels
from longshard.kernels import short_documents
from longshard.kernels.triton import launching
from longshard.kernels.triton.launching import Blocks, Budget
from tests.support.compare import relative_error
from tests.support.dsa_inputs import SCALE, SIZES, Size, dsa_layer, leaves, sized_inputs, with_gradients

from .kernels import cases

TRIALS = 12
# Outer size, inner size, warps and stages. A kernel takes the first list that its name starts with.
_CANDIDATES = {
    "index_scores": "256,64,4,2 256,64,4,3 128,64,4,2 128,64,4,3 128,128,4,2 256,128,8,2 256,128,8,3 128,128,8,3 "
    "256,64,4,4 128,64,4,5 128,128,4,3 128,256,8,2",
    "index_gradients": "128,64,8,2 64,64,4,2 64,64,4,3 128,128,8,2 128,64,4,2 64,128,8,2 64,128,4,2 128,128,8,3 "
    "64,32,4,3 256,64,8,2 64,64,4,1 64,64,8,3",
    "top_k": "16,64,4,1 16,128,4,1 16,256,4,1 16,128,8,1 16,256,8,1 16,256,16,1 16,512,16,1 16,64,2,1",
    "sparse_key_gradient": "128,64,4,2 128,64,4,3 128,64,4,1 256,64,4,2 256,64,8,2 256,128,8,2 128,128,8,2 64,64,4,2 "
    "64,128,4,2 128,128,4,2 256,64,8,3 128,32,4,2",
    "sparse": "64,64,4,2 64,64,4,3 64,64,8,2 64,32,4,4 64,32,4,3 64,32,8,4 128,32,8,2 64,128,4,3 64,32,2,3 64,32,8,5 "
    "32,32,4,3 64,32,1,3",
    "dense_backward": "128,32,8,3 128,32,8,2 128,64,8,2 128,64,8,3 64,32,4,3 64,32,4,2 64,64,4,2 64,64,4,3 "
    "128,32,8,4 128,16,8,4 64,64,8,2 64,32,4,4",
    "dense_matmul": "128,64,8,4 128,64,8,3 128,64,8,5 128,128,8,2 128,128,8,3 128,32,8,6 128,64,4,2 128,64,4,3 "
    "64,64,4,2 64,64,4,3 64,128,4,2 128,64,8,2",
    "dense": "128,64,8,3 128,64,8,2 128,128,8,2 128,128,8,3 128,32,8,3 128,32,8,2 64,64,4,2 64,64,4,3 64,32,4,3 "
    "64,128,4,2 128,64,4,3 128,32,8,4",
}


class _RefusedError(Exception):
    """A candidate does not fit the GPU."""


class _Trial:
    def __init__(self, number: int, refused: list[str]) -> None:
        self.number, self.refused = number, refused
        self.blocks: dict[str, Blocks] = {}
        self.events: dict[str, list[list[torch.cuda.Event]]] = defaultdict(list)
        self._choose, self._run = launching.choose_blocks, launching.run

    @contextmanager
    def active(self) -> Iterator[None]:
        with mock.patch.multiple(launching, choose_blocks=self._candidate, run=self._timed):
            yield

    def _candidate(self, name: str, budget: Budget, device: torch.device) -> Blocks:
        own = next(text.split() for start, text in _CANDIDATES.items() if name.startswith(start))
        if self.number >= len(own) or name in self.refused:
            self.blocks[name] = self._choose(name, budget, device)
        else:
            outer, *others = map(int, own[self.number].split(","))
            self.blocks[name] = Blocks(min(max(outer, budget.outer[0]), budget.outer[1]), *others)
        return self.blocks[name]

    def _timed(self, name: str, *arguments: object) -> None:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        try:
            self._run(name, *arguments)
        except (OutOfResources, PTXASError) as error:
            if name in self.refused:
                raise
            self.refused.append(name)
            raise _RefusedError from error
        end.record()
        self.events[name].append([start, end])


def main(models: str = ",".join(SIZES), kernel: str = "", trial: int | None = None) -> None:
    """`kernel` limits it to the kernels whose names start so."""
    if kernel:
        _CANDIDATES.update({start: "" for start in _CANDIDATES if not start.startswith(tuple(kernel.split(",")))})
    sizes = [SIZES[model] for model in models.split(",")]
    if trial is None:
        _tune(sizes)
    else:
        _check(_Trial(trial, []), sizes)


def _tune(sizes: list[Size]) -> None:
    command = [sys.executable, "-m", __spec__.name, *sys.argv[1:], "--trial"]
    checks = [subprocess.Popen([*command, str(n)], stdout=subprocess.PIPE, text=True) for n in range(TRIALS)]
    printed = [check.communicate()[0] for check in checks]
    trials = [_Trial(n, json.loads(printed[n])) for n, check in enumerate(checks) if check.returncode == 0]
    print(f"{len(trials)} of {TRIALS} trials gave the right results.")
    for size in sizes:
        for _, case in cases(size, 4096, [2**13, 2**17]):
            for trial in trials:
                with trial.active():
                    with mock.patch.object(trial, "events", defaultdict(list)):
                        case.work()  # loads the kernels
                    case.work()
    torch.cuda.synchronize()

    times: dict[str, dict[Blocks, float]] = defaultdict(dict)
    for trial in trials:
        for name, blocks in trial.blocks.items():
            times[name][blocks] = sum(start.elapsed_time(end) for start, end in trial.events[name])
    table = json.loads(launching.TUNED_FILE.read_text())
    for name, own in sorted(times.items()):
        ranked = sorted(own, key=own.__getitem__)
        table[name] = ranked[0]
        print(name, *(f"{','.join(map(str, blocks))}: {own[blocks]:.2f} ms" for blocks in ranked), sep="  ")
    lines = (f'  "{name}": {list(blocks)}' for name, blocks in sorted(table.items()))
    launching.TUNED_FILE.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def _check(trial: _Trial, sizes: list[Size]) -> None:
    """Prints the kernels whose candidates do not fit, and fails if a result is wrong."""
    ends = torch.arange(2400, 2720)
    for size in sizes:
        for topk, masked in ((size.topk, False), (size.topk, True), (None, False)):
            x = sized_inputs(size, len(ends), 2720, torch.bfloat16, expanded=masked or not topk, device="cuda")
            x, ranges = leaves(x | {"weights": x["weights"].float()}), torch.stack([ends % 2, ends], 1)
            layer = partial(_results, x, topk, ranges)
            with trial.active(), mock.patch.object(short_documents, "MIN_SAVING", 0 if masked else math.inf):
                found = _until_it_fits(lambda: layer("triton"))  # noqa: B023
            for name, expected in layer("torch").items():
                if not (error := relative_error(found[name], expected)) < 0.03:
                    sys.exit(f"Trial {trial.number}: {name} is off by {error:.1%} for {size}, with {trial.blocks}")
    print(json.dumps(trial.refused))


def _results(
    x: dict[str, torch.Tensor], topk: int | None, ranges: torch.Tensor, backend: str
) -> dict[str, torch.Tensor]:
    results = with_gradients(dsa_layer(kernels, x, topk=topk, key_ranges=ranges, backend=backend), x)
    if topk:  # the forward that keeps its probabilities is compiled apart
        inputs = (x["query"], x["key"], x.get("value", x["key"]), results["indices"], x["query_rope"], x["key_rope"])
        output, *_, target = kernels.sparse_attention(*inputs, scale=SCALE, return_target=True, backend=backend)
        results |= {"output beside the target": output, "target": target.sort().values}
    return results


def _until_it_fits(work: Callable[[], dict[str, torch.Tensor]]) -> dict[str, torch.Tensor]:
    try:
        return work()
    except _RefusedError:
        return _until_it_fits(work)


if __name__ == "__main__":
    typer.run(main)
