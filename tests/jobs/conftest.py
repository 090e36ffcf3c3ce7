from types import SimpleNamespace

import pytest

from finfarm.jobs import neighbours, tune
from finfarm.solvers import registry
from tests.jobs.simulation import TOOLCHAIN, Atomic, Card, Plain, Pool, Scratch


@pytest.fixture
def toys(monkeypatch, tmp_path):
    """The registry, holding the toy solvers alone, with no shipped winners."""
    (tmp_path / "none.jsonl").touch()
    monkeypatch.setattr(neighbours, "SHIPPED", tmp_path / "none.jsonl")
    solvers = registry()
    solvers.clear()
    solvers.update({toy.__name__: toy() for toy in (Plain, Scratch, Atomic)})
    yield solvers
    registry.cache_clear()


@pytest.fixture
def tuner(store, toys, monkeypatch):
    """A tuner on a simulated gfx942."""
    compiler = SimpleNamespace(toolchain=TOOLCHAIN)
    monkeypatch.setattr(tune, "compiler", lambda platform: compiler)
    return tune.Tuner(store, Pool(compiler), Card())
