import json

import pytest

from finfarm.cli import main
from tests.simulation import Card, Pool


@pytest.fixture
def finfarm(capfd, tmp_path, monkeypatch):
    """Runs a command in this process. Gives its status, its output (parsed, with --json) and its stderr."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FINFARM_DB", "finfarm.db")

    def run(*arguments):
        with pytest.raises(SystemExit) as end:
            main([str(argument) for argument in arguments])
        out, err = capfd.readouterr()
        return end.value.code, json.loads(out) if "--json" in arguments else out, err

    return run


@pytest.fixture
def card(toys, compiler, monkeypatch):
    """Makes `tune` use the toy solvers on a simulated gfx942."""
    card = Card()
    monkeypatch.setattr("finfarm.tuning.evaluator.Evaluator", lambda: card)
    monkeypatch.setattr("finfarm.tuning.compiler.CompilePool", lambda: Pool(compiler))
    return card
