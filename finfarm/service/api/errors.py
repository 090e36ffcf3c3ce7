"""Every refusal has one shape: {"errors": [{"where", "message"}]}."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from pydantic import BaseModel
from starlette.exceptions import HTTPException

from finfarm.core import RefusedError
from finfarm.jobs.results import Error

_MEANINGS = {
    401: "The bearer token is missing or wrong",
    403: "The token may only read, or the request came from a foreign web page",
    404: "There is no such thing",
    409: "The farm or the job is not in a state for this",
    413: "The request is over a limit of size",
    422: "Nothing in the request is usable",
    429: "Too many jobs are unfinished",
    503: "The database cannot be reached",
    507: "A disk is full",
}


class Refusal(BaseModel):
    errors: list[Error]


class ApiError(HTTPException):
    def __init__(
        self, status: int, where: str, message: str, headers: Mapping[str, str] | None = None
    ) -> None:
        super().__init__(status, message, headers)
        self.errors = [Error(where=where, message=message)]

    def __reduce__(self) -> tuple[Any, ...]:
        """It is pickled on its way back from a subprocess."""
        return ApiError, (self.status_code, "", ""), vars(self)

    @staticmethod
    def of(status: int, errors: list[Error]) -> "ApiError":
        whole = ApiError(status, errors[0].where, errors[0].message)
        whole.errors = errors
        return whole


def database_unreachable() -> ApiError:
    return ApiError(503, "database", "the database cannot be reached; try again", {"Retry-After": "1"})


@contextmanager
def as_field_error(field: str) -> Iterator[None]:
    """Turn a RefusedError into a 422 that names a field of the request."""
    try:
        yield
    except RefusedError as error:
        raise ApiError(422, field, str(error)) from None


def refusals(*statuses: int) -> dict[int | str, dict[str, Any]]:
    """A route's `responses`."""
    return {status: {"model": Refusal, "description": _MEANINGS[status]} for status in statuses}
