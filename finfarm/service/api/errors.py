"""Every refusal has one shape: {"errors": [{"where", "message"}]}."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import BaseModel
from sqlalchemy.exc import OperationalError
from sqlalchemy.exc import TimeoutError as PoolTimeoutError
from starlette.exceptions import HTTPException

from finfarm.core import RefusedError
from finfarm.jobs.results import Error
from finfarm.service.logs import log

_MEANINGS = {
    401: "The bearer token is missing or wrong",
    403: "The token may only read, or the request came from a foreign web page",
    404: "There is no such thing",
    409: "The farm or the job is not in a state for this",
    413: "The request is over a limit of size",
    422: "Nothing in the request is usable",
    429: "Too many jobs are unfinished",
    503: "The database cannot be reached",
}


class Refusal(BaseModel):
    errors: list[Error]


class ApiError(HTTPException):
    def __init__(
        self, status: int, where: str, message: str, headers: Mapping[str, str] | None = None
    ) -> None:
        super().__init__(status, message, headers)
        self.errors = [Error(where=where, message=message)]

    @staticmethod
    def of(status: int, errors: list[Error]) -> "ApiError":
        whole = ApiError(status, errors[0].where, errors[0].message)
        whole.errors = errors
        return whole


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


def reply_to(error: Exception) -> JSONResponse:
    match error:
        case ApiError():
            return JSONResponse(Refusal(errors=error.errors).model_dump(), error.status_code, error.headers)
        case HTTPException(status_code=404 | 405):
            hint = "there is no such route; /openapi.json lists them"
            return reply_to(ApiError(error.status_code, "request", hint, error.headers))
        case HTTPException():
            return reply_to(ApiError(error.status_code, "request", error.detail, error.headers))
        case RequestValidationError():
            faults = [Error(where=_field(fault["loc"]), message=fault["msg"]) for fault in error.errors()]
            return reply_to(ApiError.of(422, faults))
        case RefusedError():
            return reply_to(ApiError(422, "request", str(error)))
        case _:
            log.warning("the database cannot be reached", extra={"error": getattr(error, "orig", error)})
            return reply_to(
                ApiError(503, "database", "the database cannot be reached; try again", {"Retry-After": "1"})
            )


def handle_errors(app: FastAPI) -> None:
    async def handle(_: Request, error: Exception) -> JSONResponse:
        return reply_to(error)

    for kind in (HTTPException, RequestValidationError, RefusedError, OperationalError, PoolTimeoutError):
        app.add_exception_handler(kind, handle)


def _field(location: tuple[str | int, ...]) -> str:
    """Such as "budget" for ("query", "budget")."""
    return str(location[min(1, len(location) - 1)])
