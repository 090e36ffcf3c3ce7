"""The ASGI application."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import cached_property
from typing import Any

from fastapi import Depends, FastAPI, Request

from finfarm import __version__
from finfarm.db import Store
from finfarm.service.api.access import OPEN_PATHS, Guard
from finfarm.service.api.context import Farm
from finfarm.service.api.errors import ApiError, refusals
from finfarm.service.api.handlers import handle_errors
from finfarm.service.api.monitor import RequireDatabase
from finfarm.service.api.routes import ROUTERS
from finfarm.service.settings import Settings
from finfarm.solvers import registry

WITHOUT_DATABASE = (*OPEN_PATHS, "/v1/targets", "/v1/solvers", "/v1/access")

# Only the dashboard sends these, so the schema leaves them out.
_PRIVATE_PARAMETERS = {"get_job": "unfinished", "list_find_db": "before", "list_perf_db": "before"}


class Api(FastAPI):
    def warm_up(self) -> None:
        """Do now what would otherwise delay the first request."""
        _ = self.query_names, registry()

    def openapi(self) -> dict[str, Any]:
        """Tokens are checked in middleware, so FastAPI does not know which routes need one."""
        schema = super().openapi()
        schema["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
        for path, operations in schema["paths"].items():
            for operation in operations.values():
                if self.state.farm.settings.tokens and path not in OPEN_PATHS:
                    operation["security"] = [{"token": []}]
        return schema

    @cached_property
    def query_names(self) -> dict[str, list[str]]:
        """The query parameters of each route in the schema, by the route's name."""
        operations = (each for path in self.openapi()["paths"].values() for each in path.values())
        return {
            each["operationId"]: [p["name"] for p in each.get("parameters", ()) if p["in"] == "query"]
            for each in operations
        }


async def _refuse_unknown_parameters(request: Request) -> None:
    """Otherwise a misspelt `deterministic` would be answered, in silence, with a kernel that is not."""
    route = request.scope["route"].name
    known = request.app.query_names.get(route)
    for name in request.query_params:
        if known is not None and name not in known and name != _PRIVATE_PARAMETERS.get(route):
            raise ApiError(
                422, name[:80], f"no such parameter; this route takes {', '.join(known) or 'none'}"
            )


def create_app(store: Store, settings: Settings) -> Api:
    farm = Farm(store, settings)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        async with farm.running():
            yield

    app = Api(
        title="finfarm",
        summary="Compile, verify, time and store the fastest GPU kernels",
        version=__version__,
        lifespan=lifespan,
        dependencies=[Depends(_refuse_unknown_parameters)],
        responses=refusals(401, 403, 422, 503, 507),
        generate_unique_id_function=lambda route: route.name,
        docs_url=None,  # these pages would run another host's script beside the dashboard's token
        redoc_url=None,
        redirect_slashes=False,
    )
    app.state.farm = farm
    app.add_middleware(RequireDatabase, monitor=farm.monitor, exempt=WITHOUT_DATABASE)
    app.add_middleware(Guard, settings=settings)
    handle_errors(app)
    for router in ROUTERS:
        app.include_router(router)
    return app
