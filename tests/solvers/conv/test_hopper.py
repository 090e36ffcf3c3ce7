"""The Hopper solvers' ways to load and store, which the random sweep seldom reaches."""

import pytest

from tests.solvers.spelling import DIRECTIONS, LAST

pytestmark = pytest.mark.full

POINTWISE = "-n 3 -c 40 -k 72 -y 1 -x 1"
RESIDUAL = "-F 1 --epilogue bias,add,relu"


@pytest.mark.parametrize(
    ("command", "params", "transposed"),
    [
        (f"convfp16 -n 2 -c 16 -k 200 -y 1 -x 1 -H 13 -W 13 {LAST}", {"groups": 3, "width": 4}, False),
        (f"convbfp16 {POINTWISE} -H 10 -W 12", {"strips": 2, "width": 2}, True),
        (f"convfp16 {POINTWISE} -H 10 -W 10", {"gather": 4}, False),
        ("convfp16 -n 3 -c 16 -k 21 -H 8 -W 16 -p 1 -q 1", {}, True),
        (f"conv --tf32 1 {POINTWISE} -H 10 -W 10", {"width": 2}, True),
        (f"conv --tf32 1 {POINTWISE} -H 10 -W 10 {LAST}", {"strips": 2, "width": 1}, False),
    ],
)
def test_the_residual_follows_its_tile_through_the_stages(command, params, transposed, verify):
    tile = {"groups": 2, "strips": 1, "outgoing": 1} | params
    plan = verify("ConvHopperData", f"{command} {RESIDUAL}", num_cu=1, **tile)
    assert dict(plan.builds[-1].defines)["RESIDUAL_TRANSPOSED"] == transposed


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_channels_that_end_within_a_panel(direction, verify):
    command = f"convfp16 -n 2 -c 88 -k 72 -H 5 -W 5 -y 2 -x 2 {LAST} {direction}"
    if direction == "-F 4":
        verify("ConvHopperWeights", command, swapped=1, groups=2, strips=1, width=2)
    else:
        verify("ConvHopperData", command, groups=2, strips=1, width=2, outgoing=1)


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize(
    "shape",
    [
        f"{POINTWISE} -H 6 -W 6",
        f"{POINTWISE} -H 8 -W 8 -u 2 -v 2",
        "-n 3 -c 12 -k 40 -H 7 -W 7 -p 1 -q 1",
        f"-n 2 -c 36 -k 10 -H 9 -W 9 -p 1 -q 1 -u 2 -v 2 {LAST}",
    ],
)
def test_tf32(shape, direction, verify):
    verify(
        "ConvHopperWeights" if direction == "-F 4" else "ConvHopperData", f"conv --tf32 1 {shape} {direction}"
    )


@pytest.mark.parametrize(
    ("command", "taps"),
    [
        (f"convfp16 -n 3 -c 72 -k 24 -H 7 -W 9 -p 1 -q 1 -F 1 {LAST} --epilogue bias,relu", 3),
        ("convbfp16 -n 2 -c 8 -k 12 -H 2 -W 131 -y 1 -x 5 -q 6 -j 3 -F 2", 5),
        ("convfp16 -n 2 -c 8 -k 8 -H 9 -W 8 -y 2 -x 2 -q 3 -u 2 -F 1", 2),  # more padding than the taps reach
        ("conv --tf32 1 -n 2 -c 36 -k 36 -H 3 -W 70 -y 1 -x 4 -F 1", 4),
    ],
)
def test_the_taps_of_a_row_share_a_patch(command, taps, verify):
    verify("ConvHopperData", command, num_cu=1, groups=2, strips=1, width=1, row_taps=taps)


@pytest.mark.parametrize(
    ("command", "params", "last_height"),
    [
        (f"convfp16 {POINTWISE} -H 12 -W 12 {LAST} {RESIDUAL}", {"groups": 3, "strips": 1, "width": 2}, 1),
        (f"convfp16 {POINTWISE} -H 15 -W 16 {RESIDUAL}", {"groups": 2, "strips": 2, "width": 2}, 2),
        (f"convfp16 {POINTWISE} -H 14 -W 14 -F 1", {"groups": 3, "strips": 1, "width": 2, "gather": 4}, 2),
        (f"conv --tf32 1 {POINTWISE} -H 8 -W 16 -F 2", {"groups": 2, "strips": 1, "width": 1}, 1),
        (
            f"convfp16 -n 3 -c 8 -k 8 -H 13 -W 14 -p 1 -q 1 {LAST} -F 1",
            {"groups": 3, "strips": 1, "row_taps": 3},
            2,
        ),
        (
            f"convfp16 -n 1 -c 8 -k 8 -H 26 -W 26 -p 1 -q 1 -u 2 -v 2 {LAST} -F 2",
            {"groups": 2, "strips": 1},
            1,
        ),
    ],
)
def test_the_last_round_has_lower_tiles(command, params, last_height, verify):
    plan = verify("ConvHopperData", command, num_cu=2, **params)
    assert dict(plan.builds[-1].defines)["LAST_HEIGHT"] == last_height


@pytest.mark.parametrize("command", ["convfp16", "conv --tf32 1"])
def test_odd_planes_are_copied_in_vectors(command, verify):
    plan = verify("ConvHopperData", f"{command} -n 3 -c 11 -k 37 -H 7 -W 11 -y 3 -x 1 -p 1 -F 1")
    assert "UNALIGNED_RUNS" in dict(plan.builds[0].defines)["FIRST"]


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("command", ["convfp16", f"convfp16 {LAST}", f"conv --tf32 1 {LAST}"])
def test_channels_padded_to_whole_lines(command, direction, verify):
    command = f"{command} -n 2 -c 40 -k 72 -H 5 -W 5 -y 2 -x 2 {direction}"
    if direction == "-F 4":
        plan = verify("ConvHopperWeights", command, pad_x=1, pad_dy=1)
    else:
        plan = verify("ConvHopperData", command, pad_source=1, pad_filters=1)
    [product] = [launch for launch in plan.launches if launch.kernel.endswith(("_data", "_weights"))]
    assert product.args[0].shape[0] * product.args[0].element_bytes % 128 == 0


def test_the_units_left_over_share_a_short_last_split(verify):
    command = f"convfp16 -n 3 -c 8 -k 8 -H 13 -W 13 -y 2 -x 3 -p 1 -q 1 {LAST} -F 4"  # 3 tiles of 9 chunks
    plan = verify(
        "ConvHopperWeights", command, num_cu=8, groups=2, strips=1, width=1, swapped=1, splits=3, tail=1
    )
    assert dict(plan.builds[-1].defines)["TAIL_CHUNKS"] == 1


@pytest.mark.parametrize(("options", "taps"), [("-F 2", 3), (RESIDUAL, 1)])
def test_one_dynamic_build_takes_every_height(options, taps, verify):
    """The sizes on which tuning verifies a dynamic kernel have too few pixels for tall tiles."""
    layer = "convfp16 -n 1 -c 72 -k 72 -H 1 -y 1 -x 3 -q 1"
    tile = {"groups": 3, "strips": 2, "width": 2, "outgoing": 1, "row_taps": taps}
    tile |= {"pad_source": 0, "pad_filters": 0}
    plans = [
        verify("ConvHopperDataDynamic", f"{layer} -W {64 * panels - 5} {options}", num_cu=1, **tile)
        for panels in (1, 2, 3, 4, 5, 6, 10)
    ]
    assert len({plan.builds for plan in plans}) == 1


@pytest.mark.parametrize("splits", [1, 2])
@pytest.mark.parametrize("swapped", [0, 1])
def test_the_last_panel_of_x_overlaps_the_one_before(swapped, splits, verify):
    command = f"convfp16 -n 2 -c 136 -k 72 -H 7 -W 7 -y 1 -x 2 {LAST} -F 4"
    tile = {"groups": 2, "strips": 2, "width": 1, "pad_x": 0, "tail": 0}
    plan = verify("ConvHopperWeights", command, swapped=swapped, splits=splits, **tile)
    assert dict(plan.builds[-1].defines)["X_OVERLAP"] == 56
