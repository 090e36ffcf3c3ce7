"""ConvRegisterTiled, on what the random sweep does not reach."""

import pytest

from tests.solvers.spelling import LAST, full


@pytest.mark.parametrize(
    "shape", ["-H 6 -W 8", "-H 7 -W 5", *full(f"-H 7 -W 5 {LAST}", "-H 5 -W 8 -u 1 -v 4")]
)
def test_a_strided_pointwise_filter_writes_the_pixels_that_it_skips(verify, shape):
    stride = "" if "-u" in shape else "-u 2 -v 2"
    plan = verify("ConvRegisterTiled", f"conv -n 2 -c 12 -k 8 -y 1 -x 1 {stride} {shape} -F 2")
    assert dict(plan.builds[0].defines)["CELLS"] == 4
