"""What Triton's compiler makes of the kernels. It needs no GPU."""

import json
import os
import subprocess
import sys

import pytest

from tests.support import sass
from tests.support.triton_compile import SHARED_BYTES, with_query_gradients_race, with_triton

_QUERY_GRADIENTS = """
from tests.support.triton_compile import SIZES, layer, races, recording
with recording(90) as launches:
    for size in (SIZES["deepseek"], SIZES["glm"]._replace(latent=128, rope=0)):
        layer(size, size.topk, False)
print([len(races(each.compile())) for each in launches if each.name.startswith("sparse_query_gradient")])
"""


@pytest.mark.slow
@pytest.mark.parametrize("architecture", [80, 90])
def test_every_full_size_launch_compiles_fits_and_has_no_race(architecture):
    command = [sys.executable, "-m", "tests.support.triton_compile", str(architecture)]
    printed = subprocess.check_output(command, env=os.environ | {"TRITON_INTERPRET": "0"}, text=True)
    launches = [json.loads(line) for line in printed.splitlines()]
    names = {each["launch"].split()[0] for each in launches}
    assert names >= {"top_k", "index_gradients", "sparse_key_gradient", "dense_backward", "mask_bits", "dense_target"}
    assert names >= {"block_scores", "block_forward", "block_backward", "block_target", "block_divergence"}
    assert "unpack_rows" in names
    assert [each for each in launches if each["shared"] > SHARED_BYTES[architecture] or each["races"]] == []


@pytest.mark.slow
def test_the_query_gradient_races_without_its_wait_and_not_with_it(tmp_path):
    with_rope, without_rope = count_races(with_query_gradients_race(tmp_path))
    assert min(with_rope, without_rope) > 0
    assert count_races(with_triton("3.7")) == [0, 0]


def count_races(variables):
    return json.loads(subprocess.check_output([sys.executable, "-c", _QUERY_GRADIENTS], env=variables))


def listing(*lines):
    return "\n".join(f"/*{16 * number:04x}*/  {line} ;" for number, line in enumerate(lines))


MATMUL = "HGMMA.64x64x16.F32.BF16 R24, R8, gdesc[UR4], R24, gsb0"


@pytest.mark.parametrize(
    ("lines", "racing"),
    [
        (["LDSM.16.M88.4 R8, [R2]", MATMUL, "WARPGROUP.DEPBAR.LE gsb0, 0x1", "@P0 BRA 0x0"], [0]),
        (["LDSM.16.M88.4 R8, [R2]", MATMUL, "WARPGROUP.DEPBAR.LE gsb0, 0x0", "@P0 BRA 0x0"], []),
        ([MATMUL, "LDG.E.LTC128B.64 R6, desc[UR8][R4.64]", "LDS.128 R5, [R2]", "STS [R8], R9"], [2]),
        ([MATMUL, "IMAD.WIDE R7, R0, 0x2, R2", "SHFL.BFLY PT, R11, R0, 0x1, 0x1f", "MOV R12, R8"], [1, 2]),
        ([MATMUL, "@P0 BRA 0x30", "WARPGROUP.DEPBAR.LE gsb0, 0x0", "MOV R8, R0"], [3]),
        ([MATMUL, "BRA 0x30", "MOV R8, R0", "WARPGROUP.DEPBAR.LE gsb0, 0x0", "MOV R8, R0"], []),
        ([MATMUL, MATMUL.replace("R8", "R12"), "WARPGROUP.DEPBAR.LE gsb0, 0x1", "MOV R8, R0", "MOV R12, R0"], [4]),
        ([MATMUL.replace("R8, ", ""), "MOV R8, R0", "@P0 BRA 0x0"], []),
    ],
    ids=["next trip", "waited", "wide loads", "other writes", "skipped wait", "skipped write", "older group", "shared"],
)
def test_the_scan_follows_every_path_and_every_register(lines, racing):
    assert [each.address // 16 for each in sass.races(listing(*lines, "EXIT"))] == racing
