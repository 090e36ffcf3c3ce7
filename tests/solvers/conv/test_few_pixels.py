"""ConvFewPixels, on what the random sweep does not reach."""

from itertools import product

import pytest

from finfarm.core import TARGETS
from finfarm.formats import parse_problem
from finfarm.solvers.conv.few_pixels.patch import BANK_WORDS, axes_of, best_patch
from finfarm.solvers.conv.few_pixels.solver import ConvFewPixels
from tests.solvers.spelling import LAST

SMALL = {"rows": 32, "columns": 16, "splits": 1, "slices": 2, "depth": 32}


def problem_of(command):
    return parse_problem(command)[0].problem


@pytest.mark.parametrize(
    ("command", "splits"),
    [
        ("convfp16 -n 1 -c 88 -H 5 -W 5 -k 20 -p 1 -q 1 -F 1 --epilogue bias,add,relu", 3),
        pytest.param("convbfp16 -n 2 -c 18 -H 1 -W 1 -k 250 -y 1 -x 1 -F 2", 8, marks=pytest.mark.full),
    ],
)
def test_a_cluster_shares_rows_and_terms_unevenly(command, splits, verify):
    plan = verify("ConvFewPixels", f"{command} {LAST}", num_cu=8, **SMALL | {"splits": splits})
    assert [launch.cluster for launch in plan.launches] == [splits]


@pytest.mark.full
@pytest.mark.parametrize("arch", ["sm_90", "gfx90a", "gfx1100", "gfx1201"])
@pytest.mark.parametrize("flags", ["-c 616 -k 8 -F 1", "-c 8 -k 616 -F 2"])
def test_chunks_go_round_their_buffers(arch, flags, verify):
    plan = verify("ConvFewPixels", f"convfp16 -n 1 -H 4 -W 5 -p 1 -q 1 {flags} {LAST}", arch, **SMALL)
    macros = dict(plan.builds[0].defines)
    assert macros["CHUNKS"] > macros["AHEAD"] + 1


@pytest.mark.slow
def test_single_pixels_are_channels_last_in_either_layout(verify):
    verify("ConvFewPixels", "convfp16 -n 3 -c 10 -H 1 -W 1 -k 37 -y 1 -x 1 -F 1 --epilogue bias,silu")


@pytest.mark.parametrize(
    ("flags", "extents"),
    [
        ("-H 7 -W 7 -p 1 -q 1", (9, 9)),
        ("-H 14 -W 14 -y 1 -x 1 -u 2 -v 2", (7, 7)),
        ("-H 14 -W 14 -p 1 -q 1 -u 2 -v 2", (16, 16)),
        ("-H 7 -W 7 -p 12 -q 12 -l 12 -j 12", (21, 21)),
    ],
)
def test_a_patch_omits_skipped_pixels_and_has_no_bank_conflicts(flags, extents):
    patch = best_patch(axes_of(problem_of(f"convfp16 -n 1 -c 64 -k 64 {flags} -F 1 {LAST}")), 64)
    assert (patch.box[:2], patch.extents[:2]) == ((7, 7), extents)
    across, down, *_ = patch.pitches(4)
    banks = [(h * down + w * across) % BANK_WORDS for h, w in product(range(7), repeat=2)]
    assert all(len(set(banks[first : first + 8])) == 8 for first in range(0, 48, 8))


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        (f"-n 1 -F 4 {LAST}", "y and dx"),
        ("-n 1 -F 1", "channels-last"),
        (f"-n 1 -u 2 -v 2 -F 2 {LAST}", "without a stride"),
        (f"-n 128 -F 1 {LAST}", "latency"),
    ],
)
def test_declines_with_the_reason(flags, reason):
    problem = problem_of(f"convfp16 -c 256 -H 14 -W 14 -k 256 -p 1 -q 1 {flags}")
    assert reason in ConvFewPixels().why_not(problem, TARGETS["sm_90"])
