"""ConvDepthwise, on what the random sweep does not reach."""

import pytest

from tests.solvers.spelling import DIRECTIONS


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("staged", [1, 2])
def test_depthwise_stages_an_odd_plane_in_bands(verify, direction, staged):
    command = f"convfp16 -n 3 -c 3 -H 61 -W 75 -k 3 -g 3 -y 5 -x 5 -p 2 -q 2 -u 2 -v 2 {direction}"
    plan = verify("ConvDepthwise", command, strip=2, run=2, staged=staged, threads=64, ahead=1)
    assert dict(plan.builds[0].defines)["BANDS"] > 1
