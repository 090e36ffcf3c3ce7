import json
import re

import pytest

from finfarm.core import RefusedError
from finfarm.service.api.access import OPEN_PATHS
from finfarm.service.server import serve

WRITE, READ = "w" * 20, "r" * 20
JOB = [{"steps": ["get_solvers"]}]


def bearer(token):
    return {"Authorization": f"Bearer {token}"}


def test_every_route_wants_a_token_and_only_one_may_write(make_api):
    api = make_api(token=WRITE, read_token=READ)
    for path, operations in api.get("/openapi.json").json()["paths"].items():
        for method, operation in operations.items():
            url = re.sub(r"{\w+}", "x", path)
            attempts = (
                {},
                bearer(WRITE[:-1]),
                {"Authorization": b"Bearer \xe9"},
                bearer(READ),
                bearer(WRITE),
            )
            statuses = [api.request(method, url, headers=headers).status_code for headers in attempts]
            assert ("security" in operation) == (path not in OPEN_PATHS)
            if path not in OPEN_PATHS:
                assert statuses[:3] == [401] * 3
                assert statuses[3] == (statuses[4] if method == "get" else 403)
            assert statuses[4] not in (401, 403)


def test_a_server_with_only_a_read_token_takes_no_jobs(make_api):
    api = make_api(read_token=READ)
    assert [api.post("/v1/jobs", json=JOB, headers=h).status_code for h in ({}, bearer(READ))] == [401, 403]


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Origin": "https://site.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"Origin": "http://127.0.0.1:3000"}, 403),
        ({"Host": "site.example:8000", "Origin": "http://site.example:8000"}, 403),
        ({"Host": "127.0.0.1.site.example"}, 403),
        ({"Origin": "http://127.0.0.1:8000"}, 202),
        ({"Host": "localhost:8000"}, 202),
        ({"Host": "[::1]:8000"}, 202),
    ],
)
def test_with_no_token_a_foreign_page_cannot_post(api, headers, status):
    assert api.post("/v1/jobs", content=json.dumps(JOB), headers=headers).status_code == status
    assert len(api.queued()) == (status == 202)


def test_a_body_over_the_limit_is_refused_whether_it_says_its_length_or_not(make_api):
    api = make_api(max_body_bytes=100)
    body = json.dumps(JOB).encode()
    assert api.submit(body.ljust(100)).status_code == 202
    assert api.submit(body.ljust(101)).status_code == 413
    assert api.submit(iter([body, b" " * 100])).status_code == 413


def test_the_server_stays_on_loopback_without_a_token(tmp_path):
    with pytest.raises(RefusedError, match="FINFARM_TOKEN"):
        serve(str(tmp_path / "finfarm.db"), "0.0.0.0", 0, [])


def test_a_caller_learns_what_its_token_allows_and_whether_it_is_wrong(make_api):
    api = make_api(token=WRITE, read_token=READ)
    none, wrong, read, write = (
        api.get("/v1/access", headers=headers).json() for headers in ({}, *map(bearer, ("x", READ, WRITE)))
    )
    assert "is needed" in none["errors"][0]["message"] and "is wrong" in wrong["errors"][0]["message"]
    assert (read, write) == ({"may_write": False}, {"may_write": True})
    assert make_api().get("/v1/access").json() == {"may_write": True}
