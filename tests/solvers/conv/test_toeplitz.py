"""ConvDepthwiseToeplitz, on what the random sweep does not reach."""

import pytest

from tests.solvers.spelling import LAST, full


@pytest.mark.parametrize("direction", ["-F 1", *full("-F 2", "-F 4")])
@pytest.mark.parametrize("layout", ["", *full(LAST)])
def test_toeplitz_cuts_a_wide_row_into_patches(verify, direction, layout):
    command = f"convfp16 -n 1 -c 8 -H 4 -W 72 -k 8 -g 8 -y 4 -x 7 -p 2 -q 3 {direction} {layout}"
    assert dict(verify("ConvDepthwiseToeplitz", command, columns=32).builds[0].defines)["PATCHES_W"] == 3
