import pytest

from finfarm.core import RefusedError
from finfarm.service.settings import Settings


def test_a_weak_token_is_refused_without_being_shown(monkeypatch):
    monkeypatch.setenv("FINFARM_TOKEN", "hunter2")
    with pytest.raises(RefusedError, match=r"FINFARM_TOKEN.*16") as caught:
        Settings.read()
    assert "hunter2" not in str(caught.value)


def test_settings_as_a_secrets_file_or_a_habit_spells_them(monkeypatch):
    monkeypatch.setenv("FINFARM_TOKEN", "a token of some length\r\n")
    monkeypatch.setenv("FINFARM_LOG_LEVEL", "DEBUG")
    assert (Settings.read().tokens, Settings.read().log_level) == (["a token of some length"], "debug")

    monkeypatch.setenv("FINFARM_TOKEN", " " * 20)
    with pytest.raises(RefusedError, match=r"FINFARM_TOKEN.*16"):
        Settings.read()
