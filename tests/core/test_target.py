import pytest

from finfarm.core import RefusedError, Target


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("gfx908:sram-ecc+:xnack-", "gfx908:sramecc+:xnack-"),
        (" GFX90A:xnack-:sramecc+", "gfx90a:sramecc+:xnack-"),
        ("sm_90a", "sm_90"),
    ],
)
def test_spellings(name, expected):
    assert Target.parse(name).id == expected


@pytest.mark.parametrize(
    "name",
    [
        "",
        " ",
        "gfx",
        "gfx9999",
        "gfx1100:xnack-",
        "gfx908 -O0",
        "gfx908:",
        "gfx908:xnack",
        "gfx908:xnack+:xnack-",
    ],
)
def test_no_such_target(name):
    with pytest.raises(RefusedError, match=r"arch is empty|unknown arch|no such target"):
        Target.parse(name)


@pytest.mark.parametrize("num_cu", [0, -4, 10**6])
def test_impossible_compute_units(num_cu):
    with pytest.raises(RefusedError, match="num_cu"):
        Target.parse("gfx942", num_cu)
