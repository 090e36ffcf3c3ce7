import pytest

from finfarm.core import RefusedError
from finfarm.formats import parse_problem

WEIGHTS = (
    "bin/test_conv2d --half --cmode conv --pmode default --group-count 1 --disable-forward "
    "--disable-backward-data --input 4, 16, 17, 17 --weights 32, 16, 1, 7 --pads_strides_dilations 0 3 1 1 1 1 "
    "--trans_output_pads 0 0 --in_layout NCHW --fil_layout NCHW --out_layout NCHW"
)


@pytest.mark.parametrize("text", [WEIGHTS, WEIGHTS.replace(",", ""), WEIGHTS + " error: 5.1e-05 Max diff: 2"])
def test_tensor_shapes(text):
    (request,) = parse_problem(text)
    assert request.problem.key == "32-17-17-1x7-16-17-17-4-0x3-1x1-1x1-0-NCHW-FP16-W"


def test_valid_padding_discards_the_pads():
    (request,) = parse_problem(
        "test_conv3d --float --pmode valid --batch_size 8 --input_channels 32 --output_channels 32 "
        "--spatial_dim_elements 1 18 18 --filter_dims 1 1 1 --pads_strides_dilations 1 1 1 1 1 1 1 1 1 "
        "--disable-forward --disable-backward-weights"
    )
    assert request.problem.key == "32-1-18-18-1x1x1-32-1-18-18-8-0x0x0-1x1x1-1x1x1-0-NCDHW-FP32-B"
    assert "replaces the padding" in request.notes[0]


def test_same_padding_rounds_the_output_up():
    flags = "--pmode same --input 1 3 224 224 --weights 8 3 3 3 --pads_strides_dilations 0 0 2 2 1 1"
    assert [each.problem.out for each in parse_problem(f"test_conv2d {flags}")] == [(112, 112)] * 3


def test_transposed_weights_hold_one_groups_outputs():
    flags = (
        "--cmode trans --group-count 2 --input 1 4 5 5 --weights 4 3 2 2 --pads_strides_dilations 0 0 2 2 1 1"
    )
    assert parse_problem(f"test_conv2d {flags}")[0].problem.x.shape == (1, 6, 10, 10)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (WEIGHTS.replace("32, 16", "32, 8"), "for 8 input channels"),
        (WEIGHTS.replace("0 3 1 1 1 1", "0 3"), "takes 6"),
        (WEIGHTS + " --disable-backward-weights", "all three"),
        ("test_conv2d --all", "unknown flag"),
    ],
)
def test_refusals(text, cause):
    with pytest.raises(RefusedError, match=cause):
        parse_problem(text)
