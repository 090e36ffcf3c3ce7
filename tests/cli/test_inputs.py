from types import SimpleNamespace

from finfarm.core import Target
from tests.cli.commands import CONV, NOTED


def test_strict_turns_a_note_into_a_refusal(finfarm):
    status, report, _ = finfarm("solvers", NOTED, CONV, "--arch", "gfx90a", "--json")
    assert (status, len(report["results"])) == (0, 2)
    status, strict, _ = finfarm("solvers", NOTED, CONV, "--arch", "gfx90a", "--json", "--strict")
    assert (status, strict["results"]) == (1, report["results"][1:])
    assert strict["errors"][0]["message"] == report["results"][0]["notes"][0]


def test_the_local_arch_alone_means_the_local_compute_units(finfarm, monkeypatch):
    device = SimpleNamespace(info=SimpleNamespace(target=Target.parse("gfx90a", 104)))
    monkeypatch.setattr("finfarm.jobs.batch.open_device", lambda: device)
    monkeypatch.setenv("FINFARM_DEVICE", "amd:0")
    for flags, num_cu in {"gfx90a": 104, "gfx90a --num-cu 110": 110, "gfx908": 120}.items():
        _, report, _ = finfarm("solvers", NOTED, "--json", "--arch", *flags.split())
        assert report["results"][0]["device"]["num_cu"] == num_cu
