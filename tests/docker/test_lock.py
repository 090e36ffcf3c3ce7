"""docker/requirements.txt must follow pyproject.toml. Its second line is the command that renews it."""

import re
import tomllib
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[2]
LOCK = (ROOT / "docker/requirements.txt").read_text()
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())


def test_the_lock_pins_just_what_the_project_asks_for():
    asked = map(Requirement, PROJECT["project"]["dependencies"] + PROJECT["build-system"]["requires"])
    wanted = {canonicalize_name(each.name): each for each in asked}
    entries = re.split(r"\n(?=\w)", LOCK)[1:]
    pins = [Requirement(entry.partition("\\")[0]) for entry in entries if "(pyproject.toml" in entry]
    assert {pin.name for pin in pins} == wanted.keys()
    for pin in pins:
        [exact] = pin.specifier
        assert exact.operator == "==" and exact.version in wanted[pin.name].specifier, pin
    assert all("--hash=sha256:" in entry for entry in entries)


def test_the_lock_names_no_registry():
    assert not re.search(r"://|^-", LOCK, re.MULTILINE)


def test_every_dependency_has_both_bounds():
    extras = PROJECT["project"]["optional-dependencies"].values()
    for group in (PROJECT["build-system"]["requires"], PROJECT["project"]["dependencies"], *extras):
        for each in map(Requirement, group):
            assert each.name == "finfarm" or {bound.operator for bound in each.specifier} == {">=", "<"}, each
