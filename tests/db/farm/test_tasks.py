import pytest

from finfarm.db.farm import TaskResult
from tests.db.farm.helpers import claim_all, dispatched, submit


def test_only_the_latest_attempt_can_end_a_task(jobs, tasks):
    job = submit(jobs, "a")
    (workflow,) = dispatched(tasks)
    frozen, replacement = tasks.claim(*workflow, "first"), tasks.claim(*workflow, "second")
    tasks.requeue(frozen)
    assert not tasks.finish(frozen, TaskResult({"by": "first"}))
    assert tasks.finish(replacement, TaskResult({"by": "second"}))
    assert [row.result for row in jobs.results(job, 0, 10)] == [{"by": "second"}]
    assert tasks.claim(*workflow, "third") is None


def test_handing_back_costs_an_attempt_only_if_it_is_counted(jobs, tasks):
    submit(jobs, "a")
    (first,) = claim_all(tasks)
    tasks.requeue(first)
    (second,) = claim_all(tasks)
    assert (second.attempts, tasks.holds(first), tasks.holds(second)) == (1, False, True)
    tasks.requeue(second, counted=True)
    assert claim_all(tasks)[0].attempts == 2


def test_a_failed_dispatch_is_made_again(jobs, tasks):
    submit(jobs, "a")
    with pytest.raises(ZeroDivisionError):
        tasks.dispatch(lambda *_: 1 / 0, 10)
    assert (len(dispatched(tasks)), dispatched(tasks)) == (1, [])
