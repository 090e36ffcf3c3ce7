"""ConvRegisterTiled, on what the random sweep does not reach."""

import pytest

from finfarm.core import TARGETS
from finfarm.formats import parse_problem
from finfarm.solvers import registry
from tests.solvers.spelling import LAST, full


@pytest.mark.parametrize(
    "shape", ["-H 6 -W 8", "-H 7 -W 5", *full(f"-H 7 -W 5 {LAST}", "-H 5 -W 8 -u 1 -v 4")]
)
def test_a_strided_pointwise_filter_writes_the_pixels_that_it_skips(verify, shape):
    stride = "" if "-u" in shape else "-u 2 -v 2"
    plan = verify("ConvRegisterTiled", f"conv -n 2 -c 12 -k 8 -y 1 -x 1 {stride} {shape} -F 2")
    assert dict(plan.builds[0].defines)["CELLS"] == 4


def on_mfma(rows, columns, own_rows, depth):
    return {
        "rows": rows,
        "columns": columns,
        "own_rows": own_rows,
        "own_columns": 4,
        "depth": depth,
        "mfma": 1,
    }


@pytest.mark.parametrize(
    ("flags", "params"),
    [
        ("-F 1", on_mfma(64, 128, 8, 8)),
        pytest.param(f"-u 2 -v 2 -F 2 {LAST}", on_mfma(128, 128, 16, 16), marks=pytest.mark.full),
        pytest.param("-F 4", on_mfma(64, 64, 4, 16), marks=pytest.mark.full),
    ],
)
def test_fp32_on_mfma(verify, flags, params):
    verify("ConvRegisterTiled", f"conv -n 2 -c 20 -H 9 -W 9 -k 70 -p 1 -q 1 {flags}", "gfx942", **params)


@pytest.mark.parametrize("name", ["ConvRegisterTiled", "ConvWinograd"])
@pytest.mark.parametrize("arch", ["gfx908", "gfx942"])
def test_mfma_is_the_default_for_fp32_on_cdna(name, arch):
    problem = parse_problem("conv -n 64 -c 128 -H 28 -W 28 -k 128 -p 1 -q 1 -F 1")[0].problem
    assert registry()[name].space(problem, TARGETS[arch])[0]["mfma"]
