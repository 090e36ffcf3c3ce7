"""ConvSmallGroups, on what the random sweep does not reach."""

import pytest

from tests.solvers.spelling import DIRECTIONS, LAST, full


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("layout", ["", *full(LAST)])
def test_small_groups_cut_a_wide_row_into_patches(verify, direction, layout):
    command = f"convbfp16 -n 1 -c 16 -H 5 -W 140 -k 16 -g 2 -p 1 -q 1 -u 2 -v 2 {direction} {layout}"
    assert dict(verify("ConvSmallGroups", command, columns=32).builds[0].defines)["PATCHES_W"] == 3
