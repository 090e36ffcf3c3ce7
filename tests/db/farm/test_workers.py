from dataclasses import replace

from finfarm.db.farm import Status, WorkerInfo, WorkerReport, Workers

WORKER = WorkerInfo("worker", "host", 1, "1.0", "queue", None)


def test_a_broken_worker_is_live_but_serves_nothing_and_a_silent_one_is_lost(store):
    workers = Workers(store.engine)
    workers.join(WORKER, WorkerReport(), 60)
    workers.join(replace(WORKER, id="broken"), WorkerReport(Status.BROKEN), 60)
    workers.join(replace(WORKER, id="silent"), WorkerReport(Status.BROKEN), -1)
    assert [row.state for row in workers.all()] == ["broken", "lost", "running"]
    assert (sorted(workers.live()), workers.serving()) == (["broken", "worker"], {"queue": 1})
    assert (workers.prune(60), workers.prune(-1)) == (0, 1)


def test_only_the_latest_process_with_an_id_is_heard(store):
    workers, successor = Workers(store.engine), replace(WORKER, incarnation="another")
    workers.join(WORKER, WorkerReport(), 60)
    workers.join(successor, WorkerReport(), 60)
    assert (workers.beat(WORKER, WorkerReport(Status.STOPPED), 60), workers.live()) == (False, ["worker"])
    assert workers.beat(successor, WorkerReport(), 60)
