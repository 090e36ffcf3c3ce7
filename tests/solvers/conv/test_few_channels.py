"""ConvFewChannels, on what the random sweep does not reach."""

import pytest

from tests.solvers.spelling import DIRECTIONS, LAST


@pytest.mark.full
@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("layout", ["", LAST])
@pytest.mark.parametrize("filters", ["-y 31 -x 31 -p 15 -q 15", "-p 24 -q 24 -l 24 -j 24"])
def test_few_channels_takes_the_widest_depthwise_filters(verify, direction, layout, filters):
    verify("ConvFewChannels", f"convfp16 -n 2 -c 6 -H 33 -W 36 -k 6 -g 6 {filters} {direction} {layout}")
