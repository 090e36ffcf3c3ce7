import pytest
from hypothesis import given

from finfarm.core import RefusedError
from finfarm.formats import command, parse_problem, read_text
from finfarm.operations.batchnorm.problem import Phase
from finfarm.operations.conv.problem import Direction
from tests.samples import problems, quick


def one(text):
    (request,) = parse_problem(text)
    return request


@quick
@given(problems())
def test_a_problem_survives_its_command(problem):
    request = one(command(problem))
    assert (request.problem, request.notes) == (problem, ())


@pytest.mark.parametrize(
    ("text", "key"),
    [
        ("conv -F 1", "3-32-32-3x3-32-30-30-100-0x0-1x1-1x1-0-NCHW-FP32-F"),
        ("conv -n 1 -n 128 -c 1024 -H 14 -W 14 -k 2048 -y 1 -x 1 -u 2 -v 2 --forw=2",
         "2048-7-7-1x1-1024-14-14-128-0x0-2x2-1x1-0-NCHW-FP32-B"),
        ("convbfp16 -_ 3 -! 5 -@ 2 -$ 1 -# 2 -^ 1 -c 4 -k 8 -g 2 -F 4 -I NDHWC -f NDHWC -O NDHWC",
         "8-3-30-30-2x3x3-4-5-32-32-100-1x0x0-2x1x1-1x1x1-0-NDHWC-NDHWC-NDHWC-BF16-W_g2"),
        ("convint8 -n 1", "3-32-32-3x3-32-30-30-1-0x0-1x1-1x1-0-NCHW-INT8INT8INT32-F"),
        ("conv -H 224 -W 224 -u 2 -v 2 -z same -F 1", "3-224-224-3x3-32-111-111-100-0x0-2x2-1x1-0-NCHW-FP32-F"),
        ("conv -z same -l 2 -p 3 -F 1", "3-32-32-3x3-32-34-30-100-3x0-1x1-2x1-0-NCHW-FP32-F"),
        ("conv --out_h 31 -F 1", "3-32-32-3x3-32-31-30-100-0x0-1x1-1x1-0-NCHW-FP32-F"),
        ("conv -F 1 -M 0", "3-32-32-3x3-32-30-30-100-0x0-1x1-1x1-0-NCHW-FP32-F"),
        ("conv -c 4 -g 2 -F 2 --tf32 1", "32-30-30-3x3-4-32-32-100-0x0-1x1-1x1-0-NCHW-FP32-B_g2_cxTF32"),
        ("bnorm -n 2 -M 1 --gpubuffer_check 2 --tuning_policy 3", "2x2x3x32x32x1x0x0x0xNCHWxTrnxFP32x1"),
        ("bnorm -n 2", "2x2x3x32x32x1x0x0x0xNCHWxTrnxFP32x0"),
        ("bnormbfp16 -D 4 -m 1 -F 1 -r 1 -L NDHWC", "3x32x3x32x32x4x0x1x0xNDHWCxTrnxBF16x1"),
    ],
)  # fmt: skip
def test_flags(text, key):
    assert one(text).problem.key == key


@pytest.mark.parametrize(("bits", "letters"), [(0, "FBW"), (3, "FB"), (4, "W"), (6, "BW")])
def test_each_direction_is_a_problem(bits, letters):
    assert "".join(each.problem.direction for each in parse_problem(f"conv -F {bits}")) == letters


def test_a_transposed_convolution_is_the_plain_one_run_backwards():
    forward, data, weights = parse_problem(
        "convfp16 -m trans -n 1 -c 4 -H 9 -W 9 -k 8 -y 2 -x 2 -u 2 -v 2 -X 1 -O NHWC"
    )
    assert forward.problem.direction is Direction.BACKWARD_DATA
    assert (forward.problem.x.shape, forward.problem.w.shape) == ((1, 8, 18, 19), (4, 8, 2, 2))
    assert (forward.problem.x_last, forward.problem.y_last, forward.notes) == (True, False, ())
    assert forward.names == {"x": "dy", "w": "w", "y": "dx"}
    assert data.names == {"dy": "x", "w": "w", "dx": "y"}
    assert weights.names == {"x": "dy", "dy": "x", "dw": "dw"}
    for each in (forward, data, weights):
        assert set(each.names.values()) == {tensor.name for tensor in each.problem.tensors}


def test_backward_with_running_statistics_means_saved_ones():
    request = one("bnorm -n 16 -c 96 -H 35 -W 35 -m 1 --forw 0 -b 1 -r 1")
    assert request.problem == one("bnorm -n 16 -c 96 -H 35 -W 35 -m 1 --forw 0 -b 1 -s 1").problem
    assert request.problem.phase is Phase.BACKWARD and request.problem.saved
    assert "read as -s 1" in request.notes[0]


@pytest.mark.parametrize(
    ("text", "note"),
    [
        ("bnorm --forw 2 -s 1", "running statistics"),
        ("bnorm --forw 1 -b 1", "forward pass only"),
        ("conv -z valid -p 1 -F 1", "replaces the padding"),
        ("conv -z same -l 2 -F 1", "no effect"),
        ("conv --in_d 8 -F 1", "depth is ignored"),
        ("MIOpenDriver bnorm", "cut off"),
    ],
)
def test_a_reading_that_is_not_literal_has_a_note(text, note):
    (only,) = one(text).notes
    assert note in only


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("conv -n 3 -c 2 -H 8 -W 8 -k 4 -y 4 -x 4 -g 4 -F 4", "groups don't divide"),
        ("conv -m trans -n 2 -c 6 -H 4 -W 4 -k 4 -y 1 -x 1 -p 2 -q 2", "output is empty"),
        ("conv -m trans -Y 1", "output padding"),
        ("conv -u 0", "stride"),
        ("conv -n -1", "batch size"),
        ("conv -n 1.5", "--batchsize must be a whole number"),
        ("conv -n 1 6 -c 3", "expected a flag"),
        ("conv -n -c 3", "-n has no value"),
        ("conv -h 14", "unknown flag '-h'"),
        ("conv -F 8", "--forw"),
        ("conv -I NDHWC", "--in_layout"),
        ("conv -n 9999999999 -c 9999999999", "64 bits"),
        ("convint8 -F 2", "forward only"),
        ("cnov -n 1 -c 2 -k 3", "unknown command"),
        ("MIOpenDriver pool -n 1", "not one of finfarm's operations"),
        ("hello", "neither a key"),
    ],
)
def test_refusals_name_the_cause(text, cause):
    with pytest.raises(RefusedError, match=cause):
        parse_problem(text)


@pytest.mark.parametrize(
    "text",
    [
        *(
            "convfp8 -n 1",
            "convbfp8 -n 1",
            "CBAInfer -n 1",
            "conv -b 1",
            "conv -Z 1",
            "conv -L 4",
            "conv -r 1",
        ),
        *("conv -I NCHWc4", "conv -f CHWN", "conv -U fp8", "convint8 -m trans", "bnormfp16fp32 -n 1"),
        *("bnorm -f 3", "bnorm -A 2", "bnorm -F 2 -I 1", "test_conv2d --double"),
    ],
)
def test_a_variant_without_a_solver_is_never_read_as_another(text):
    with pytest.raises(RefusedError, match="unsupported"):
        parse_problem(text)


@pytest.mark.parametrize("flags", ["-u 4294967296", "-p 4294967296 -u 4294967296", "-y 1 -l 4294967296"])
def test_coordinates_far_outside_a_small_image_are_refused(flags):
    [fault] = read_text(f"conv -n 1 -c 1 -k 1 -H 4 -W 4 -F 1 {flags}", "list").errors
    assert "past the image" in fault.message


def test_an_axis_may_be_longer_than_32_bits():
    [request] = read_text("conv -n 1 -c 1 -k 1 -H 3 -W 5000000000 -q 1 -F 1", "list").requests
    assert request.problem.out == (1, 5_000_000_000)


@pytest.mark.parametrize("text", ["conv -n 2 -F 1convfp16 -n 4 -F 1", "bnorm -n 2 -m 1bnorm -c 4 -m 1"])
def test_commands_that_lost_their_line_ends_are_not_read_as_one(text):
    with pytest.raises(RefusedError, match="run together"):
        parse_problem(text)


def test_a_problem_is_not_a_list():
    with pytest.raises(RefusedError, match="one key or driver command"):
        parse_problem("conv -n 1\nconv -n 2")


@pytest.mark.parametrize(
    ("text", "same"),
    [
        ("conv -n 32 -b 1 -F 1", "conv -n 32 --epilogue bias"),
        ("conv -n 32 -b 1 --epilogue add,gelu", "conv -n 32 --epilogue bias,add,gelu"),
        ("CBAInfer -F 4", "conv -n 32 --epilogue bias,relu"),
        ("CBAInferfp16 -F 5 -m 7 -A 6 -z conv", "convfp16 -n 32 --epilogue relu6"),
        ("CBAInferbfp16 -J 5 --activMode 8 -A 0.01 -I NHWC", "convbfp16 -n 32 --epilogue leaky_relu -I NHWC"),
        ("CBAInfer -F 6 -m 2", "conv -n 32 --epilogue bias"),
        ("CBAInfer -F 5 -m 0", "conv -n 32 -F 1"),
    ],
)
def test_miopens_fusions_are_epilogues(text, same):
    assert (one(text).problem, one(text).notes) == (one(same).problem, ())


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("conv -b 1 -F 4", "gradient of a bias"),
        ("CBAInfer -F 3", "fused convolution and batch norm"),
        (
            "Command [LogCmdFusion] MIOpenDriver CBAInfer -F 2 -n 1 -m 1 -I 0 -D 4",
            "bnorm --forw 2 --epilogue",
        ),
        ("CBAInfer -F 4 -m 2", "tanh"),
        ("CBAInfer -F 4 -m 7 -A 3", "from 0 to 3"),
    ],
)
def test_other_fusions_are_refused_by_name(text, cause):
    with pytest.raises(RefusedError, match=cause):
        parse_problem(text)


def test_what_a_fusion_leaves_open_is_noted():
    assert "negative_slope=0.2" in one("CBAInfer -F 4 -m 8 -A 0.2").notes[0]
    activation, dtype = one("Command [LogCmdFusion] MIOpenDriver CBAInfer -F 4 -n 1 -u 1 -v 1 -g 1").notes
    assert "taken as relu" in activation and "called fp16 CBAInfer" in dtype
