"""Turns exceptions into replies."""

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from finfarm.backends.child import ChildDiedError
from finfarm.core import RefusedError
from finfarm.db.farm.health import DATABASE_ERRORS, cause_of, is_disk_full, is_outage
from finfarm.jobs.results import Error
from finfarm.service.api.errors import ApiError, Refusal, database_unreachable
from finfarm.service.logs import log

_REQUEST_ERRORS = (HTTPException, RequestValidationError, RefusedError, ClientDisconnect)


def handle_errors(app: FastAPI) -> None:
    async def handle(_: Request, error: Exception) -> JSONResponse:
        return reply_to(error)

    for kind in (*_REQUEST_ERRORS, *DATABASE_ERRORS, ChildDiedError, OSError):
        app.add_exception_handler(kind, handle)


def reply_to(error: Exception) -> JSONResponse:
    refusal = _api_error(error)
    return JSONResponse(Refusal(errors=refusal.errors).model_dump(), refusal.status_code, refusal.headers)


def _api_error(error: Exception) -> ApiError:
    match error:
        case ApiError():
            return error
        case HTTPException(status_code=404 | 405 as status):
            fault = "there is no such route" if status == 404 else "this route does not take that method"
            return ApiError(status, "request", f"{fault}; /openapi.json lists the routes", error.headers)
        case HTTPException():
            return ApiError(error.status_code, "request", error.detail, error.headers)
        case RequestValidationError():
            faults = [Error(where=_field(fault["loc"]), message=fault["msg"]) for fault in error.errors()]
            return ApiError.of(422, faults)
        case ClientDisconnect():  # nobody reads this reply, and it is no fault to log
            return ApiError(400, "body", "the connection was closed before the body had been sent")
        case RefusedError():
            return ApiError(422, "request", str(error))
    cause = {"error": cause_of(error)}
    if is_disk_full(error):
        log.error("a disk is full", extra=cause)
        owner = "server" if isinstance(error, OSError) else "database"
        return ApiError(507, owner, f"the {owner}'s disk is full")
    if is_outage(error):
        log.warning("the database cannot be reached", extra=cause)
        return database_unreachable()
    log.error("a request failed", exc_info=error)
    return ApiError(500, "server", f"{type(error).__name__} in the server, whose log has the rest")


def _field(location: tuple[str | int, ...]) -> str:
    """Such as "budget" for ("query", "budget")."""
    return str(location[min(1, len(location) - 1)])
