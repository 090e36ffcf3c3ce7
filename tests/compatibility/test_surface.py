import pytest

from tests.compatibility import surface


@pytest.mark.parametrize(
    "section",
    [pytest.param(each, marks=[pytest.mark.slow] * (each is surface.torch)) for each in surface.SECTIONS],
)
def test_the_surface_is_as_listed(section):
    if section is surface.torch:
        pytest.importorskip("torch")
    listing = surface.LISTING.read_text().splitlines()
    promised = {line for line in listing if line.startswith(f"{section.__name__} ")}
    present = set(surface.lines(section))
    assert sorted(promised - present) == [], "these are promised: see docs/compatibility.md"
    assert sorted(present - promised) == [], "to promise these, run python -m tests.compatibility.surface"


def test_only_compatible_changes_keep_a_functions_lines():
    def keeps(changed):
        return set(surface.signature("f", lambda a, b=1, *, c=2: 0)) <= set(surface.signature("f", changed))

    assert keeps(lambda a, b=1, d=3, *, e=4, c=2: 0)
    assert not keeps(lambda a, d=3, b=1, *, c=2: 0)
    assert not keeps(lambda a, b=1, *, c=2, d: 0)
    assert not keeps(lambda a, b=1, *, c=3: 0)
    assert not keeps(lambda a, b=1: 0)
