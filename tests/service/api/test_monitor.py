import asyncio
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress

import httpx
import pytest
from sqlalchemy import event
from sqlalchemy.exc import OperationalError

from benchmarks import postgres
from benchmarks.farm import Farm, until
from finfarm.db.connection import locate
from finfarm.db.farm import health
from finfarm.service.api import answers, documents, monitor
from finfarm.service.api.monitor import DatabaseMonitor, RequireDatabase

FIND = "/v1/find?arch=gfx942&num_cu=304&problem=conv -n 1 -F 1"


def message(response):
    return response.status_code, response.json()["errors"][0]["message"]


def test_health_answers_to_head(any_api):
    assert (any_api.get("/healthz").json()["status"], any_api.head("/healthz").status_code) == ("ok", 200)


def test_a_database_that_is_down_is_a_503_that_gives_nothing_away(api, monkeypatch):
    def down(*_):
        raise OperationalError("SELECT", {}, Exception("password=hunter2"))

    monkeypatch.setattr(answers, "read_stamps", down)
    replies = [api.get(FIND)]
    monkeypatch.setattr(monitor, "ping", down)
    replies.append(api.get("/healthz"))
    assert set(map(message, replies)) == {(503, "the database cannot be reached; try again")}


@pytest.mark.parametrize(
    ("path", "module", "query"), [(FIND, answers, "read_stamps"), ("/v1/jobs", documents, "summaries")]
)
def test_a_request_that_waits_for_a_silent_database_is_refused_and_others_are_answered(
    api, monkeypatch, path, module, query
):
    waiting, awake, read = threading.Event(), threading.Event(), getattr(module, query)
    monkeypatch.setattr(module, query, lambda *args: waiting.set() or (awake.wait(60) and read(*args)))
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(api.get, path)
        assert waiting.wait(60)
        monkeypatch.setattr(monitor, "PING_TIMEOUT", 0.2)
        monkeypatch.setattr(monitor, "ping", lambda _: awake.wait(60))
        assert reply.result(30).status_code == 503
    paths = ("/v1/jobs", "/healthz", "/", "/v1/targets", "/v1/solvers")
    assert [api.get(path).status_code for path in paths] == [503, 503, 200, 200, 200]
    monkeypatch.setattr(monitor, "PING_TIMEOUT", 60)
    awake.set()
    until(lambda: api.get(FIND).status_code == 200)


def test_a_route_that_outlives_its_cancellation_neither_delays_the_503_nor_replies_after_it(tmp_path):
    monitor, sent = DatabaseMonitor(locate(tmp_path / "db")), []
    started, refused, ended = asyncio.Event(), asyncio.Event(), asyncio.Event()

    async def route(_scope, _receive, send):
        started.set()
        with suppress(asyncio.CancelledError):
            await asyncio.Future()
        await refused.wait()
        await send({"type": "http.response.start", "status": 200})
        ended.set()

    async def send(message):
        sent.append(message.get("status"))

    async def outage():
        async with asyncio.timeout(30):
            app = RequireDatabase(route, monitor, exempt=())
            request = asyncio.create_task(app({"type": "http", "path": "/v1/jobs"}, None, send))
            await started.wait()
            monitor.refusals.pop().set_result(None)
            await request
            refused.set()
            await ended.wait()

    asyncio.run(outage())
    assert sent == [503, None]


@pytest.mark.slow
@pytest.mark.skipif(not postgres.programs(), reason="PostgreSQL is not installed")
def test_postgresql_frozen(tmp_path):
    with postgres.Postgres() as database, Farm(tmp_path, database.url) as farm:
        farm.serve("--no-worker")
        with httpx.Client(base_url=farm.url, timeout=60) as http, ThreadPoolExecutor(50) as pool:
            assert http.get(FIND).status_code == 200
            with database.frozen():
                stuck = [pool.submit(http.get, path) for path in (FIND, *["/v1/jobs"] * 45, "/v1/find-db")]
                assert [http.get(path).status_code for path in ("/", "/v1/targets", "/healthz")] == [
                    200,
                    200,
                    503,
                ]
                assert {reply.result().status_code for reply in stuck} == {503}
            until(lambda: {http.get(path).status_code for path in (FIND, "/v1/jobs", "/healthz")} == {200})


def test_a_full_disk_is_reported_as_that(api, monkeypatch):
    api.store.engine.dispose()
    event.listen(api.store.engine, "connect", lambda link, _: link.execute("PRAGMA max_page_count = 1"))
    job = [{"steps": ["get_solvers"], "config_tuna_id": "x" * 100_000}]
    assert message(api.submit(job)) == (507, "the database's disk is full")

    monkeypatch.setattr(health, "TemporaryFile", lambda **_: open("/dev/full", "wb"))  # noqa: PTH123, SIM115
    assert message(api.get("/healthz")) == (503, "the database's disk is full")
    assert api.get("/v1/jobs").status_code == 200


def test_a_cancellation_that_comes_with_a_ping_s_answer_is_not_lost(tmp_path, monkeypatch):
    monitor, answer = DatabaseMonitor(locate(tmp_path / "db")), Future()
    monkeypatch.setattr(monitor._threads, "submit", lambda *_: answer)

    async def cancelled():
        task = asyncio.create_task(monitor._call(None, 60))
        await asyncio.sleep(0)
        answer.set_result(None)
        task.cancel()
        await asyncio.wait([task])
        return task.cancelled()

    assert asyncio.run(cancelled())
