from dataclasses import replace
from math import inf, nan

import pytest
from pydantic import TypeAdapter
from sqlalchemy import func, select
from sqlalchemy.exc import IntegrityError

from finfarm.core.plan import Plan
from finfarm.db.schema import code_objects, find_db, perf_db
from finfarm.formats import parse_problem
from finfarm.tuning.records import Candidate, Measurement, Outcome, Verdict
from tests.db.helpers import CODE, CONV, DEVICE, STEPS, outcome


def count(store, table):
    with store.engine.connect() as connection:
        return connection.scalar(select(func.count()).select_from(table))


@pytest.mark.parametrize(
    "command",
    [
        "convbfp16 -m trans --spatial_dim 3 -n 4000000000 -c 4 --in_d 2 -H 2 -W 2 -k 4 -g 2 -I NDHWC -F 4",
        "bnormfp16 -n 2 -c 8 -H 4 -W 4 -m 0 --forw 1 -s 1 -r 1",
    ],
)
def test_a_problem_comes_back_as_it_went_in(store, command):
    problem = parse_problem(command)[0].problem
    assert store.tuning(problem, DEVICE) == store.tuning(problem, DEVICE)
    assert [tuning.problem for tuning in store.served(problem)] == [problem]


def test_a_row_names_all_that_produced_it(store, tuning):
    store.record(tuning, outcome("A", 1.5, tile=2))
    [row] = store.rows(tuning)
    assert (row.solver, row.params, row.workspace, row.toolchain) == ("A", {"tile": 2}, 2**33, "cc 1")
    assert store.objects.of_rows([row.id]) == {row.id: (CODE,)}
    with store.engine.connect() as connection:
        plan = TypeAdapter(Plan).validate_python(connection.scalar(select(perf_db.c.plan)))
        assert plan == Plan(STEPS, workspace=2**33)
        usage = select(*code_objects.c["arch", "registers", "shared_bytes", "spill_bytes"])
        assert connection.execute(usage).one() == ("gfx942", 40, 1024, 8)


def test_the_find_db_ranks_each_solvers_best(store, tuning):
    def ranking():
        return [(row.solver, row.measurement.time_ms) for row in store.ranking(tuning)]

    for each in (outcome("A", 3, a=1, b=1), outcome("A", 1, a=2, b=1), outcome("B", 2)):
        store.record(tuning, each)
    assert ranking() == [("A", 1), ("B", 2)]
    store.record(
        tuning, outcome("A", None, Verdict.WRONG_RESULT, b=1, a=2)
    )  # the winner fails its final check
    assert ranking() == [("B", 2), ("A", 3)]
    assert (count(store, perf_db), count(store, code_objects)) == (3, 1)


@pytest.mark.parametrize(
    ("verdict", "time_ms"),
    [*((Verdict.OK, time_ms) for time_ms in (0, -1, nan, inf, None)), (Verdict.WRONG_RESULT, 1)],
)
def test_the_database_itself_refuses_a_time_that_must_not_win(store, tuning, verdict, time_ms):
    with pytest.raises(IntegrityError):
        store.record(tuning, outcome("A", time_ms, verdict))
    assert count(store, find_db) == 0


def test_any_compiler_log_can_be_stored(store, tuning):
    store.record(tuning, outcome("A", None, Verdict.COMPILE_ERROR, (), "it's \0100% wrong\0" + "x" * 10**6))
    [row] = store.rows(tuning)
    assert row.measurement.evidence.startswith("it's ") and len(row.measurement.evidence) < 10**5


def test_forgetting_spares_a_row_that_was_measured_again(store, tuning):
    store.record(tuning, outcome("A", 1))
    store.record(tuning, outcome("B", 2))
    old = store.rows(tuning)
    store.record(tuning, outcome("B", 3))
    store.forget(tuning, old)
    assert (
        [row.solver for row in store.rows(tuning)] == [row.solver for row in store.ranking(tuning)] == ["B"]
    )


def test_rankings_are_those_of_a_targets_served_tunings(store, tuning):
    smaller = replace(DEVICE, target=replace(DEVICE.target, num_cu=2))
    for other in (tuning, store.tuning(CONV, smaller), store.tuning(CONV, DEVICE, "unserved")):
        for each in (outcome("A", 3, a=1), outcome("B", 1), outcome("A", 2, a=2)):
            store.record(other, each)
    empty = store.tuning(CONV, DEVICE, "empty")
    store.campaigns.serve("empty")
    assert store.rankings(CONV, DEVICE.target) == [(empty, []), (tuning, store.ranking(tuning))]


def test_leaders_within_limits(store, tuning):
    for time_ms, workspace, deterministic in [(1, 64, False), (2, 64, True), (3, 0, False), (4, 0, True)]:
        for solver, lag in {"A": 0.5, "B": 0}.items():
            candidate = Candidate(solver, {"a": time_ms}, Plan(STEPS, workspace, deterministic))
            store.record(tuning, Outcome(candidate, Measurement(Verdict.OK, time_ms + lag)))
    empty = store.tuning(CONV, DEVICE, "empty")
    for limits, best in {
        (None, False): 1,
        (2**70, False): 1,
        (None, True): 2,
        (63, False): 3,
        (0, True): 4,
    }.items():
        none, rows = store.leaders([empty, tuning], *limits)
        assert (none, [row.measurement.time_ms for row in rows]) == ([], [best, best + 0.5])


def test_neighbours_are_the_nearest_however_far(store):
    sizes = [(2, 16), (3, 20), (64, 16), (2, 128), (2, 4096), (9999, 1), (9999, 9999)]
    problems = [replace(CONV, n=n, c=c) for n, c in sizes]
    for problem in problems:
        store.record(store.tuning(problem, DEVICE), outcome("A", 1))
    store.tuning(replace(CONV, n=1), DEVICE)  # it has no winner to learn from
    for limit in range(1, 9):
        assert [each.problem for each in store.neighbours(CONV, "gfx942", 304, limit)] == problems[:limit]
    assert store.neighbours(CONV, "gfx950", 304, 5) == []
