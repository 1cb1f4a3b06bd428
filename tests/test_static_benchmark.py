"""`tools/benchmark static` judges what the compiler makes of the block sizes in use."""

import json
import os
import subprocess
import sys

import pytest

pytest.importorskip("triton")

from longshard.kernels.triton.launching import TUNED_FILE
from tools.benchmarks.static.machine_code import hot_loops
from tools.benchmarks.static.table import Figure

_WITH_TABLE = """
import pathlib, sys
from longshard.kernels.triton import launching
from tools.benchmarks.static import table
launching.TUNED_FILE, table.TARGETS_HOLD_FOR = pathlib.Path(sys.argv[1]), ""
table.main(models=sys.argv[3], only=sys.argv[2])
"""


def judge(table, only, models="glm"):
    command = [sys.executable, "-c", _WITH_TABLE, table, only, models]
    return subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "0"}, text=True, capture_output=True)


@pytest.mark.slow
def test_it_passes_when_the_targets_are_met():
    result = judge(TUNED_FILE, "launches to select")
    assert result.returncode == 0, result.stdout + result.stderr
    assert "launches to select at 1M keys" in result.stdout


@pytest.mark.slow
def test_block_attention_keeps_to_its_traffic():
    result = judge(TUNED_FILE, "block traffic", "qwen3,minimax")
    assert result.returncode == 0, result.stdout + result.stderr
    (line,) = (line for line in result.stdout.splitlines() if "forward and backward" in line)
    # For each of 16 blocks, a query's heads are read three times, and two partial results are written and read.
    for figure, heads in zip(line.split()[-4:-2], (32, 64), strict=True):
        assert 7 * 16 * heads * 256 / 1e6 < float(figure) <= 2.5


@pytest.mark.slow
def test_it_fails_and_names_the_figures_that_poor_blocks_spoil(tmp_path):
    table = tmp_path / "hopper.json"
    table.write_text(json.dumps(dict.fromkeys(json.loads(TUNED_FILE.read_text()), (32, 16, 4, 2))))
    result = judge(table, "scoring")
    missed = [line.split("  ")[0] for line in result.stdout.splitlines() if line.endswith("MISSED")]
    assert missed == ["scoring: mma.sync and spills in hot loops", "scoring: ceiling"]
    assert result.returncode == 1


def test_no_figure_passes_by_rounding():
    assert Figure("traffic", 4.72, 1, most=4.7).falls_short
    assert Figure("ceiling", 0.596, 2, least=0.6).falls_short


def test_only_the_innermost_loop_with_matmuls_is_counted():
    listing = """
        /*0000*/  STL [R1], R2 ;
        /*0010*/  HGMMA.64x128x16.F32.BF16 R24, gdesc[UR4], R24 ;
        /*0020*/  LDL.64 R2, [R1] ;
        /*0030*/  @P1 REDG.E.ADD.F32x4.FTZ.RN.STRONG.GPU desc[UR8][R4.64], R8 ;
        /*0040*/  @P0 BRA 0x10 ;
        /*0050*/  @!UP0 BRA 0x0 ;
        /*0060*/  EXIT ;
        /*0070*/  BRA 0x20 ;
    """
    (loop,) = hot_loops(listing, warps=4)
    assert (loop.operations, loop.spills, loop.written_bytes) == (2 * 64 * 128 * 16, 1, 128 * 16)
    assert loop.shared_cycles == (2 * (64 + 128) * 16 + 128 * 8) / 128
