from sqlalchemy import update

from finfarm.db.listing import Filter, page
from finfarm.db.schema import problems
from finfarm.tuning.records import Verdict
from tests.db.helpers import CONV, DEVICE, outcome


def test_pages_follow_each_other_and_filters_narrow_them(store, tuning):
    for each in (
        outcome("A", 3, a=1),
        outcome("B", 1),
        outcome("A", 2, a=2),
        outcome("B", None, Verdict.CRASHED, a=1),
    ):
        store.record(tuning, each)

    def listed(after=0, limit=9, **only):
        return [
            (row.measurement.time_ms, rank)
            for _, row, rank in page(store.engine, Filter(**only), after, limit)
        ]

    [_, (owner, second, _)] = page(store.engine, Filter(), 0, 2)
    assert owner == tuning
    assert listed(limit=2) + listed(second.id) == [(3, None), (1, 1), (2, 2), (None, None)]
    assert listed(ranked=True, keys=(CONV.key,), arch="gfx942", num_cu=304) == [(1, 1), (2, 2)]
    assert listed(solver="B", verdict="ok") == [(1, 1)]
    assert listed(keys=("other",)) == listed(arch="gfx950") == listed(num_cu=2) == []


def test_a_problem_that_was_stored_with_no_description_gets_one_when_it_is_tuned_again(store, tuning):
    with store.write() as connection:
        connection.execute(update(problems).values(definition={}))
    store.record(store.tuning(CONV, DEVICE), outcome("A", 1))
    assert len(page(store.engine, Filter(words=("forward",)), 0, 9)) == 1
