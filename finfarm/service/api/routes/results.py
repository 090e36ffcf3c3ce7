"""The stored rows and code objects, the solvers and the targets."""

from typing import Annotated

from fastapi import APIRouter, Depends, Path, Query, Response

from finfarm.core import TARGETS
from finfarm.jobs.results import Report, Survey
from finfarm.jobs.solvers import catalogue
from finfarm.service.api.answers import survey
from finfarm.service.api.context import TheFarm
from finfarm.service.api.errors import ApiError, refusals
from finfarm.service.api.routes.parameters import (
    BINARY,
    MAX_INTEGER,
    PRINTABLE,
    PROBLEM,
    After,
    Arch,
    NumCu,
    PageSize,
    json_reply,
)
from finfarm.service.api.rows import RowQuery, row_page
from finfarm.service.api.subprocesses import Pool
from finfarm.service.models import RowPage, SolverList, TargetInfo, TargetList
from finfarm.tuning.records import Verdict

router = APIRouter(prefix="/v1", tags=["results"])

_SEARCH = Query(
    max_length=4000,
    pattern=PRINTABLE,
    description="Words that must each be part of the key, the description or the solver's name; or a command",
)
# Private: the dashboard passes `previous` as this.
_BEFORE = Query(ge=0, le=MAX_INTEGER, include_in_schema=False)


@router.get("/applicability", response_model=Report[Survey])
async def get_applicability(
    farm: TheFarm, problem: Annotated[str, PROBLEM], arch: Arch = None, num_cu: NumCu = None
) -> Response:
    """Which solvers apply to a problem, and why the others decline."""
    return json_reply(await farm.subprocesses.run(Pool.PREDICT, survey, problem, arch, num_cu))


async def _row_query(
    q: Annotated[str | None, _SEARCH] = None,
    problem: Annotated[str | None, PROBLEM] = None,
    arch: Arch = None,
    num_cu: NumCu = None,
    solver: Annotated[str | None, Query(pattern=r"^\w+$", max_length=128)] = None,
    after: After = 0,
    before: Annotated[int | None, _BEFORE] = None,
    limit: PageSize = 100,
) -> RowQuery:
    return RowQuery(q, problem, arch, num_cu, solver, after, before, limit)


@router.get("/find-db", response_model=RowPage)
async def list_find_db(farm: TheFarm, query: Annotated[RowQuery, Depends(_row_query)]) -> Response:
    """Each solver's best on each problem and device, with its rank. /v1/imported has the imported rows."""
    return json_reply(await farm.subprocesses.run(Pool.READ, row_page, query, ranked=True, verdict=None))


@router.get("/perf-db", response_model=RowPage)
async def list_perf_db(
    farm: TheFarm, query: Annotated[RowQuery, Depends(_row_query)], verdict: Verdict | None = None
) -> Response:
    """Every candidate that was tried, with its verdict."""
    return json_reply(await farm.subprocesses.run(Pool.READ, row_page, query, ranked=False, verdict=verdict))


@router.get(
    "/objects/{sha256}",
    response_class=Response,
    responses={200: {"content": {"application/octet-stream": BINARY}}, **refusals(404)},
)
def get_code_object(farm: TheFarm, sha256: Annotated[str, Path(pattern="^[0-9a-f]{64}$")]) -> Response:
    """A code object that a job has built."""
    if (code := farm.store.objects.with_digest(sha256)) is None:
        raise ApiError(404, "sha256", "there is no such code object; it may have been pruned, or be damaged")
    return Response(code.binary, media_type="application/octet-stream")


@router.get("/solvers")
async def list_solvers() -> SolverList:
    return SolverList(solvers=catalogue())


@router.get("/targets")
async def list_targets() -> TargetList:
    """The chips that finfarm compiles for."""
    return TargetList(
        targets=[
            TargetInfo.model_validate(vars(t) | {"features": sorted(t.features)}) for t in TARGETS.values()
        ]
    )
