from dataclasses import replace

import pytest

from finfarm.core import TARGETS
from finfarm.core.plan import Build, Launch, Plan
from finfarm.kernels import fingerprint

TARGET = TARGETS["gfx942"]
SOURCE = 'KERNEL one(float* y) {\n    y[0] = 1;\n    asm("s_nop 0 // kept");\n}\n'
LAUNCH = Launch(Build("one.hip", (("TILE", 8),), source=SOURCE), "one", (1, 1, 1), 64, ())


def stamp(launch=LAUNCH, **build):
    return fingerprint(Plan((replace(launch, build=replace(launch.build, **build)),)), TARGET)


@pytest.mark.parametrize(
    "change",
    [
        {"source": "// What it does.\n\n" + SOURCE},
        {"source": SOURCE.replace("= 1;", "= 1;  /* one */ // really")},
        {"source": SOURCE.replace("    ", "\t").replace("\n", "\r\n")},
        {"file": "elsewhere/one.hip", "package": "finfarm.solvers"},
    ],
)
def test_a_comment_or_a_file_s_place_leaves_rows_fresh(change):
    assert stamp(**change) == stamp()


def test_any_change_to_the_code_or_the_plan_makes_rows_stale():
    stamps = [
        stamp(),
        stamp(source=SOURCE.replace("= 1", "= 2")),
        stamp(source=SOURCE.replace("kept", "in a string")),
        stamp(defines=(("TILE", 16),)),
        stamp(replace(LAUNCH, threads=128)),
    ]
    assert len(set(stamps)) == len(stamps)
