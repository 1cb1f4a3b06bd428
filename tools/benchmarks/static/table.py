"""The figures beside their targets, under the Triton that this process imports."""

import sys
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import triton
import typer

from tests.support.block_sizes import BLOCK_SIZES, BlockSize
from tests.support.dsa_inputs import FULL_SIZES, Size
from tests.support.triton_compile import SHARED_BYTES, races, recording, resources

from . import cases
from .launches import Work, launched, work_of
from .machine_code import OPERATIONS_PER_CYCLE
from .traffic import bytes_moved

TARGETS_HOLD_FOR = "3.6."
"""Other versions of Triton must only fit, have no races, and keep `mma.sync` and spills out of the hot loops."""
CEILINGS = {"scoring": 0.9, "sparse forward": 0.6, "sparse backward": 0.6, "dense backward": 0.5}
MAX_EXECUTED = 1.1
MAX_KEY_GRADIENT_MB = 4.72
"""The least that rows can take: 2,048 rows of 576 bf16 values, written once and read once, are 4,718,592 bytes."""
MAX_BLOCK_ATTENTION_MB = 2.5
MAX_LAUNCHES_TO_SELECT, MAX_LAUNCHES_PER_DENSE_LAYER = 600, 1500

_KEPT = ("probabilities", "d_probabilities", "d_logits")
"""The kernels' arguments that hold a value for each query, head and slot."""


class Figure(NamedTuple):
    name: str
    value: float
    digits: int
    """The decimals that are printed. The value is judged unrounded."""
    least: float | None = None
    most: float | None = None
    in_every_version: bool = False

    @property
    def target(self) -> str:
        return f">= {self.least:,}" if self.least is not None else "" if self.most is None else f"<= {self.most:,}"

    @property
    def falls_short(self) -> bool:
        too_low = self.least is not None and self.value < self.least
        return too_low or (self.most is not None and self.value > self.most)


def main(models: str = ",".join([*FULL_SIZES, "v4", *BLOCK_SIZES]), only: str = "", kernels: bool = False) -> None:
    print(
        f"\nTriton {triton.__version__}, sm_90, bf16: {cases.QUERIES:,} queries against {cases.KEYS:,} keys", flush=True
    )
    names = models.split(",")
    if unknown := set(names) - {*FULL_SIZES, "v4", *BLOCK_SIZES}:
        sys.exit(f"No model is named {min(unknown)!r}.")
    # DeepSeek-V4 and the models that select blocks make other calls, and so have tables of their own.
    tables = [{model: list(_figures(FULL_SIZES[model], only, kernels)) for model in names if model in FULL_SIZES}]
    tables += [{"v4": list(_windowed_figures(only, kernels))}] if "v4" in names else []
    tables += [{name: list(_block_figures(BLOCK_SIZES[name], only, kernels)) for name in names if name in BLOCK_SIZES}]
    if not (figures := [figure for columns in tables for figure in _printed(columns)]):
        sys.exit(f"No operator's name starts with {only!r}.")
    if missed := sum(figure.falls_short for figure in figures):
        sys.exit(f"Figures that miss their targets: {missed}.")


def _printed(columns: dict[str, list[Figure]]) -> list[Figure]:
    """Print the figures that count under this version of Triton, and return them."""
    rows = list(zip(*columns.values(), strict=True))
    if not triton.__version__.startswith(TARGETS_HOLD_FOR):
        rows = [row for row in rows if row[0].in_every_version]
    if rows:
        print(f"{'':80}", *(f"{model:>10}" for model in columns), f"{'target':>10}")
    for row in rows:
        values = (f"{figure.value:10,.{figure.digits}f}" for figure in row)
        print(f"{row[0].name:80}", *values, f"{row[0].target:>10}", *["MISSED"] * any(f.falls_short for f in row))
    return [figure for row in rows for figure in row]


def _compiled_figures(calls: Iterator[cases.Case], only: str, kernels: bool) -> Iterator[Figure]:
    with recording(90):
        for case in calls:
            if case.name.startswith(only):
                works = [work_of(launch, case.keys) for launch in launched(case.call)[0]]
                if kernels:
                    _print_kernels(works)
                yield from (figure._replace(name=f"{case.name}: {figure.name}") for figure in _judged(case, works))


def _windowed_figures(only: str, kernels: bool) -> Iterator[Figure]:
    return _without_targets_for_speed(_compiled_figures(cases.windowed_operators(), only, kernels))


def _block_figures(size: BlockSize, only: str, kernels: bool) -> Iterator[Figure]:
    yield from _without_targets_for_speed(_compiled_figures(cases.block_operators(size), only, kernels))
    if not "block traffic".startswith(only):
        return
    megabytes = {}
    with recording(90):
        for case in cases.block_operators(size):
            if case.name in ("block forward", "block backward", "block loss"):
                own, others = launched(case.call)
                megabytes[case.name] = (sum(map(bytes_moved, own)) + others.bytes_moved) / 1e6 / cases.QUERIES
                yield Figure(f"block traffic: {case.name.split()[1]}, MB a query", megabytes[case.name], 2)
    both = megabytes["block forward"] + megabytes["block backward"]
    yield Figure("block traffic: forward and backward, MB a query", both, 2, most=MAX_BLOCK_ATTENTION_MB)


def _without_targets_for_speed(figures: Iterator[Figure]) -> Iterator[Figure]:
    """Those targets are latent attention's. Other kernels must fit, and keep their hot loops clean."""
    for figure in figures:
        yield figure if figure.in_every_version else figure._replace(least=None, most=None)


def _figures(size: Size, only: str, kernels: bool) -> Iterator[Figure]:
    yield from _compiled_figures(cases.operators(size), only, kernels)
    for name, call, most in (
        ("launches to select at 1M keys", partial(cases.selection, size, 2**20), MAX_LAUNCHES_TO_SELECT),
        ("launches of a dense layer", partial(cases.dense_layer, size), MAX_LAUNCHES_PER_DENSE_LAYER),
    ):
        if name.startswith(only):
            own, others = launched(call)
            yield Figure(name, len(own) + others.count, 0, most=most)


def _judged(case: cases.Case, works: list[Work]) -> Iterator[Figure]:
    """An operator's kernels run one after another, so their cycles add up. Those without matmuls count as free."""
    loops = [loop for work in {work.launch.name: work for work in works}.values() for loop in work.loops]
    slow = sum(loop.mma_sync + loop.spills for loop in loops)
    yield Figure("mma.sync and spills in hot loops", slow, 0, most=0, in_every_version=True)
    racing = sum(len(races(compiled)) for compiled in {work.launch.compile() for work in works})
    yield Figure("writes to a running matmul's registers", racing, 0, most=0, in_every_version=True)
    shared = max(work.launch.compile().metadata.shared for work in works)
    yield Figure("shared memory, bytes", shared, 0, most=SHARED_BYTES[90], in_every_version=True)
    executed = sum(work.iterations * work.loop.operations for work in works)
    if executed < 0.999 * case.useful:
        raise ValueError(f"The kernels of {case.name} cannot do with {executed:.3g} operations. Correct ITERATIONS.")
    yield Figure("executed over useful operations", executed / case.useful, 2, most=MAX_EXECUTED)
    kind = case.name.split(",")[0]
    cycles = sum(work.iterations * work.loop.cycles for work in works)
    yield Figure("ceiling", case.useful / OPERATIONS_PER_CYCLE / cycles, 2, least=CEILINGS.get(kind))
    if kind == "sparse backward":
        written = sum(work.iterations * work.loop.written_bytes for work in works if "key_gradient" in work.launch.name)
        traffic = written / 1e6 / cases.QUERIES + _megabytes_per_query(works, "sum_rows", "rows")
        yield Figure("key gradient's rows, MB a query", traffic, 2, most=MAX_KEY_GRADIENT_MB)
        # Each chunk of queries reads and writes the fp32 sums of the keys that it selected.
        sums = 2 * _megabytes_per_query(works, "sum_rows", "sums")
        yield Figure("those rows and their sums, at most, MB a query", traffic + sums, 2)
    if kind.startswith("sparse") and (traffic := _megabytes_per_query(works, "", *_KEPT)):
        yield Figure("kept probabilities' traffic, MB a query", traffic, 1)


def _megabytes_per_query(works: list[Work], kernel: str, *names: str) -> float:
    """Count the traffic of these arguments, if each launch of the kernels whose names start so reads them once."""
    launches = (work.launch for work in works if work.launch.name.startswith(kernel))
    tensors = (launch.arguments.get(name) for launch in launches for name in names)
    return float(sum(tensor.nbytes for tensor in tensors if tensor is not None)) / 1e6 / cases.QUERIES


def _print_kernels(works: list[Work]) -> None:
    for name, work in {work.launch.name: work for work in works}.items():
        print(name, *(f"{what}={amount}" for what, amount in resources(work.launch.compile()).items()))
        for loop in work.loops:
            print("   ", *(f"{what}={amount:.0f}" for what, amount in loop._asdict().items()), flush=True)


if __name__ == "__main__":
    typer.run(main)
