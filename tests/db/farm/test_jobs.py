from concurrent.futures import ThreadPoolExecutor

import pytest

from finfarm.db.farm import KeyReusedError, QueueFullError, TaskResult
from tests.db.farm.helpers import claim_all, dispatched, submit


@pytest.mark.parametrize(("error", "end"), [(None, "succeeded"), ("no\0 kernel", "failed")])
def test_a_job_follows_its_tasks(jobs, tasks, error, end):
    job = submit(jobs, "a", "b")
    assert jobs.get(job).state == "queued"
    first, second = claim_all(tasks)
    tasks.finish(first, TaskResult({"n": 1}, error=error))
    assert jobs.get(job).state == "running"
    tasks.finish(second, TaskResult({"n": 2}))
    assert jobs.get(job).state == end
    assert [row.result for row in jobs.results(job, 0, 10)] == [{"n": 1}, {"n": 2}]
    assert [row.label for row in jobs.results(job, 1, 1)] == [{"where": "b"}]
    assert [row.id for row in jobs.newest(end, None, 10)] == [job]
    assert jobs.newest("queued", None, 10) == []


def test_32_clients_share_one_task(jobs, tasks):
    with ThreadPoolExecutor(32) as pool:
        ids = set(pool.map(lambda _: submit(jobs, "a", "a"), range(32)))
    (task,) = claim_all(tasks)
    tasks.finish(task, TaskResult({"n": 1}))
    assert len(ids) == 32
    assert all([row.result for row in jobs.results(job, 0, 10)] == [{"n": 1}] * 2 for job in ids)


def test_work_that_has_ended_is_not_joined(jobs, tasks):
    submit(jobs, "a")
    tasks.finish(*claim_all(tasks), TaskResult(error="it failed"))
    assert jobs.get(submit(jobs, "a")).state == "queued"


def test_an_urgent_job_hurries_the_tasks_that_it_shares(jobs, tasks):
    submit(jobs, "a", "b")
    old_a, old_b = dispatched(tasks)
    submit(jobs, "c")
    submit(jobs, "b", priority=5)
    submit(jobs, "a", priority=-5)
    assert [task.payload["name"] for task in claim_all(tasks)] == ["b", "c"]
    assert tasks.claim(*old_b, "worker") is None
    assert tasks.claim(*old_a, "worker").payload == {"name": "a"}


def test_cancelling_spares_what_another_job_wants(jobs, tasks):
    first, second = submit(jobs, "a", "b"), submit(jobs, "b")
    a, b = claim_all(tasks)
    assert [row.id for row in jobs.cancel(first)] == [a.id]
    assert (tasks.holds(a), tasks.holds(b)) == (False, True)
    tasks.finish(b, TaskResult())
    assert jobs.cancel(second) == []
    assert (jobs.get(first).state, jobs.get(second).state) == ("cancelled", "succeeded")


def test_an_idempotency_key_gives_one_job(jobs):
    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(lambda _: submit(jobs, "a", key="k", limit=1), range(8)))) == 1
    with pytest.raises(KeyReusedError):
        submit(jobs, "b", key="k")


def test_only_unfinished_jobs_count_towards_the_limit(jobs):
    first, _ = submit(jobs, "a", limit=2), submit(jobs, "a", limit=2)
    with pytest.raises(QueueFullError):
        submit(jobs, "b", limit=2)
    jobs.cancel(first)
    assert jobs.get(submit(jobs, "b", limit=2)).state == "queued"


def test_pruning_takes_only_old_jobs_that_have_ended(jobs, tasks):
    ended, going, cancelled = submit(jobs, "a"), submit(jobs, "a", "b"), submit(jobs, "c")
    a, _, c = claim_all(tasks)
    tasks.finish(a, TaskResult({"n": 1}))
    jobs.cancel(cancelled)
    assert jobs.prune(3600) == 0
    assert jobs.prune(0) == 2
    assert (jobs.get(ended), jobs.get(cancelled)) == (None, None)
    assert [row.result for row in jobs.results(going, 0, 10)] == [{"n": 1}]
    submit(jobs, "d")
    assert claim_all(tasks)[0].id > c.id  # or it would take the name of an old workflow
