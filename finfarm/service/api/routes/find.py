"""The route that applications call at a high rate."""

from collections.abc import Callable, Coroutine
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response
from fastapi.routing import APIRoute
from pydantic import BaseModel, ValidationError

from finfarm.jobs.find.lookup import Limits
from finfarm.jobs.results import Report, Result
from finfarm.service.api.context import TheFarm
from finfarm.service.api.routes.parameters import MAX_INTEGER, PROBLEM, Arch, NumCu, json_reply


class FindQuery(BaseModel, extra="forbid"):
    problem: Annotated[str, PROBLEM]
    arch: Arch = None
    num_cu: NumCu = None
    max_workspace: Annotated[int | None, Query(ge=0, le=MAX_INTEGER, description="In bytes")] = None
    deterministic: bool = False
    runnable: Annotated[bool, Query(description="Ignore imported rows, which finfarm cannot run")] = False
    dynamic: Annotated[bool, Query(description="Only kernels that take their sizes at run time")] = False


class _DirectRoute(APIRoute):
    """FastAPI's dependency resolution costs more than a cached answer, so only an invalid query goes through it."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        refuse = super().get_route_handler()

        async def handle(request: Request) -> Response:
            try:
                query = FindQuery.model_validate(dict(request.query_params))
            except ValidationError:
                return await refuse(request)
            return await find_best(request.app.state.farm, query)

        return handle


router = APIRouter(prefix="/v1", tags=["results"], route_class=_DirectRoute)


@router.get("/find", response_model=Report[Result])
async def find_best(farm: TheFarm, query: Annotated[FindQuery, Query()]) -> Response:
    """The best known kernel for each direction of a problem, at once: measured, or else predicted."""
    limits = Limits(query.max_workspace, query.deterministic, query.runnable, query.dynamic)
    return json_reply(await farm.answers.find(query.problem, query.arch, query.num_cu, limits))
