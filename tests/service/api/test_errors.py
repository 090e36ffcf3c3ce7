import pytest
from starlette.requests import ClientDisconnect


@pytest.mark.parametrize(
    ("method", "path", "status", "cause"),
    [
        ("GET", "/docs", 404, "no such route"),
        ("POST", "/v1/jobs/", 404, "no such route"),
        ("PUT", "/v1/jobs", 405, "does not take that method"),
    ],
)
def test_an_unknown_route_is_refused_like_anything_else(api, method, path, status, cause):
    response = api.request(method, path)
    assert response.status_code == status
    assert cause in response.json()["errors"][0]["message"]


def test_an_abandoned_upload_is_no_fault_of_the_server(api, monkeypatch, caplog):
    async def body(_):
        raise ClientDisconnect

    monkeypatch.setattr("starlette.requests.Request.body", body)
    assert api.submit("conv").status_code == 400
    assert "ERROR" not in caplog.text
