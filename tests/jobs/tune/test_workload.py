from dataclasses import replace
from math import inf
from threading import Barrier
from types import SimpleNamespace

import pytest

from finfarm.core import Target
from finfarm.formats import Reading
from finfarm.jobs.tune import machine, workload
from finfarm.jobs.tune import tuner as tune
from finfarm.jobs.tune.progress import TuningProgress
from finfarm.jobs.tune.tuner import Options
from finfarm.jobs.tune.workload import Workload
from finfarm.tuning import share
from tests.simulation import Card, conv

BOTH = Reading([conv(16), conv(32)])


def test_a_refused_problem_costs_only_itself(tuner):
    work = Workload(tuner, Options(inf))
    work.tune(Reading([replace(conv(8), where="job 1", target=Target.parse("gfx908")), conv()]))
    assert [error.where for error in work.report.errors] == ["job 1"]
    assert [result.key for result in work.report.results] == [conv().problem.key]


def test_the_report_survives_an_interrupt(tuner):
    def watch(outcome):
        if len(tuner.evaluator.tried) == 17:
            raise KeyboardInterrupt

    work = Workload(tuner, Options(inf), lambda request: watch)
    with pytest.raises(KeyboardInterrupt):
        work.tune(BOTH)
    assert [len(result.candidates) for result in work.report.results] == [15, 2]
    assert "interrupted" in work.report.results[1].notes[0]


def renewed(tuner):
    tuner.evaluator.tried.clear()
    work = Workload(tuner, Options())
    work.renew(None, None)
    return [result.key for result in work.report.results], {trial[:2] for trial in tuner.evaluator.tried}


def test_stale_redoes_just_what_changed(tuner, toys):
    tuner.tune(conv(16), Options(inf))
    tuner.tune(conv(32), Options(inf, ("Plain",)))
    assert renewed(tuner) == ([], set())
    toys["Atomic"].version = 2
    assert renewed(tuner) == ([conv(16).problem.key], {(16, "Atomic")})
    assert len(tuner.evaluator.tried) == 5  # exhaustive, as it was before
    assert renewed(tuner) == ([], set())


def test_stale_follows_a_renamed_solver_and_a_new_toolchain(tuner, toys):
    tuner.tune(conv(), Options(inf))
    toys["Renamed"] = type("Renamed", (type(toys.pop("Atomic")),), {})()
    assert renewed(tuner)[1] == {(16, "Renamed")}
    assert renewed(tuner) == ([], set())
    tuner.pool.compiler.toolchain = "cc 2"
    assert renewed(tuner)[1] == {(16, "Renamed"), (16, "Plain"), (16, "Scratch")}
    assert renewed(tuner) == ([], set())


def test_a_total_budget_goes_where_calls_times_excess_is_largest(tuner, monkeypatch):
    clock, given, search = SimpleNamespace(now=0.0), {}, tune.search

    def spend(problem, *args, budget, **kwargs):
        clock.now += budget
        given[problem.c] = budget
        return search(problem, *args, budget=inf, **kwargs)

    monkeypatch.setattr(tune, "search", spend)
    monkeypatch.setattr(share, "monotonic", lambda: clock.now)
    monkeypatch.setattr(workload, "monotonic", lambda: clock.now)
    reading = Reading([replace(conv(c), count=count) for c, count in ((8, 1), (16, 100), (32, 300))])
    work = Workload(tuner, Options(inf))
    work.tune(reading, 40)
    assert given == pytest.approx({8: 0, 16: 10, 32: 30}, abs=0.01)
    assert [result.count for result in work.report.results] == [1, 100, 300]

    given.clear()
    Workload(tuner, Options(inf)).tune(reading, 40)
    assert given == {}
    Workload(tuner, Options(budget=35)).tune(reading, 80)
    assert given == pytest.approx({16: 25, 32: 5}, abs=0.01)


def test_problems_are_tuned_side_by_side_on_every_gpu_and_reported_in_order(tuner):
    other, together = replace(tuner, evaluator=Card()), Barrier(2, timeout=60)

    def watch(request):
        together.wait()
        return lambda outcome: None

    work = Workload(tuner, Options(inf), watch, others=[other])
    work.tune(BOTH)
    assert [result.key for result in work.report.results] == [each.problem.key for each in BOTH.requests]
    assert sorted(len(each.evaluator.tried) for each in (tuner, other)) == [15, 18]


def test_only_gpus_of_the_first_ones_model_are_used(tuner, monkeypatch):
    cards = {"amd:0": tuner.evaluator, "amd:1": Card(name="Another"), "amd:2": Card()}
    monkeypatch.setattr(machine, "device_names", lambda: list(cards))
    monkeypatch.setattr(machine, "Evaluator", cards.get)
    with machine.other_gpus(tuner, None) as others, machine.other_gpus(tuner, 1) as none:
        assert ([each.evaluator for each in others], none) == ([cards["amd:2"]], [])


@pytest.mark.parametrize("terminal", [False, True])
def test_progress_shows_on_a_terminal_only(tuner, terminal, monkeypatch, capsys):
    monkeypatch.setenv("TTY_COMPATIBLE", str(int(terminal)))
    monkeypatch.setenv("TERM", "xterm")
    with TuningProgress(2) as progress:
        Workload(tuner, Options(inf), progress, finished=progress.advance).tune(BOTH)
    shown = capsys.readouterr().err
    assert "2/2" in shown if terminal else not shown.strip()


@pytest.mark.parametrize(("floor_ms", "excess"), [(0.25, 0.75), (1.01, 0.02), (2.0, 1.0)])
def test_a_floor_that_was_beaten_limits_nothing(floor_ms, excess):
    result = SimpleNamespace(count=1, best=SimpleNamespace(time_ms=1.0), floor_ms=floor_ms)
    assert workload._excess(result) == excess
