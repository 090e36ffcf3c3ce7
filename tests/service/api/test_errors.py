import pytest


@pytest.mark.parametrize(
    ("method", "path", "status"),
    [("GET", "/docs", 404), ("POST", "/v1/jobs/", 404), ("PUT", "/v1/jobs", 405)],
)
def test_an_unknown_route_is_refused_like_anything_else(api, method, path, status):
    response = api.request(method, path)
    assert (response.status_code, "/openapi.json" in response.json()["errors"][0]["message"]) == (
        status,
        True,
    )
